"""`kvcache size`: the KV that a model keeps."""

from dataclasses import dataclass

from kvcache.serving.datasheet import default_limits, pool_bytes
from kvcache.serving.gpus import find_gpu
from kvcache.shapes.model import load_shape
from kvcache.shapes.weights import weights_of


@dataclass(frozen=True)
class ModelSize:
    """Bytes are summed over the `tp` GPUs of one replica."""

    model: str
    family: str
    tp: int
    bytes_per_token: int
    bytes_per_token_from: str
    checkpoint_bytes: int
    checkpoint_bytes_from: str
    page_tokens: int
    weights_bytes: int | None  # these three need a GPU
    gpu: str | None
    kv_tokens: int | None  # that fit beside the weights


def size_model(
    model: str, *, tp: int = 1, kv_dtype: str | None = None, gpu: str | None = None
) -> ModelSize:
    """`model` is a name on the Hugging Face hub, a folder or a config.json."""
    shape = load_shape(model, tp, kv_dtype)
    kv, sheet = shape.kv, find_gpu(gpu) if gpu else None
    return ModelSize(
        shape.name,
        shape.config.family_name,
        tp,
        kv.bytes_per_token,
        kv.token_derivation,
        kv.checkpoint_bytes,
        kv.checkpoint_derivation,
        kv.page_tokens,
        round(weights_of(shape.config).total_bytes) if sheet else None,
        sheet.name if sheet else None,
        pool_bytes(shape, sheet, default_limits(sheet)) // kv.bytes_per_budget_token
        if sheet
        else None,
    )
