"""`kvcache size`: the KV that a model keeps."""

from dataclasses import dataclass

from kvcache.shapes.model import load_shape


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


def size_model(model: str, *, tp: int = 1, kv_dtype: str | None = None) -> ModelSize:
    """`model` is a name on the Hugging Face hub, a folder or a config.json."""
    shape = load_shape(model, tp, kv_dtype)
    kv = shape.kv
    return ModelSize(
        shape.name,
        shape.config.family_name,
        tp,
        kv.bytes_per_token,
        kv.token_derivation,
        kv.checkpoint_bytes,
        kv.checkpoint_derivation,
        kv.page_tokens,
    )
