"""transformers' causal language models behind the store. Needs the extra kvcache[pretrained]."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from kvcache.errors import InputError

if TYPE_CHECKING:
    from kvcache.pretrained.model import PretrainedModel

__all__ = ["PretrainedModel"]


class MissingExtraError(InputError, ImportError):
    """A package of the extra is not installed."""


def require(*packages: str) -> None:
    for package in packages:
        if find_spec(package) is None:
            raise MissingExtraError(
                f'{package} is missing: in a checkout of kvcache, pip install ".[pretrained]"'
            )


def __getattr__(name: str) -> Any:
    # On first use, so that tokenizing a trace needs no torch.
    if name != "PretrainedModel":
        raise AttributeError(f"module 'kvcache.pretrained' has no attribute {name!r}")
    require("torch", "transformers")
    from kvcache.pretrained.model import PretrainedModel

    return PretrainedModel
