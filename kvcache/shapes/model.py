"""A model as a replica holds it."""

from dataclasses import dataclass
from os import fspath

from kvcache.errors import InputError
from kvcache.shapes.config import Config, load_config
from kvcache.shapes.kv import KvShape, kv_shape


@dataclass(frozen=True)
class ModelShape:
    name: str
    config: Config
    gpus: int
    kv: KvShape


def load_shape(model: str, gpus: int = 1, kv_dtype: str | None = None) -> ModelShape:
    model = fspath(model)
    config = load_config(model)
    try:
        return ModelShape(model, config, gpus, kv_shape(config, gpus, kv_dtype))
    except InputError as error:
        raise InputError(f"can't size {model}: {error}") from None
