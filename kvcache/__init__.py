"""A prefix KV cache, and the means to measure whether it makes requests wait less."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvcache.errors import InputError
    from kvcache.models.counting import CountingModel
    from kvcache.models.decoder import Decoder
    from kvcache.policies.paged import PagedPolicy, Query, Run
    from kvcache.policies.registry import POLICIES
    from kvcache.store.store import Store

__all__ = [
    "POLICIES",
    "CountingModel",
    "Decoder",
    "InputError",
    "PagedPolicy",
    "Query",
    "Run",
    "Store",
]

# Names load on first use, so that the audit runs without the code that it checks.
_HOMES = {
    "POLICIES": "policies.registry",
    "Decoder": "models.decoder",
    "InputError": "errors",
    "CountingModel": "models.counting",
    "PagedPolicy": "policies.paged",
    "Query": "policies.paged",
    "Run": "policies.paged",
    "Store": "store.store",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'kvcache' has no attribute {name!r}")
    return getattr(import_module(f"kvcache.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
