"""The index that a policy and a model need."""

from kvcache.errors import InputError
from kvcache.index.copies import PrefixCopies
from kvcache.index.hybrid import HybridTree
from kvcache.index.interface import Index, Layout, Listener
from kvcache.index.null import NullIndex
from kvcache.index.tree import PageTree
from kvcache.policies.registry import Policy
from kvcache.shapes.kv import KvShape


def build_index(
    policy: Policy,
    budget_bytes: int,
    layout: Layout,
    listener: Listener | None = None,
    shape: KvShape | None = None,
) -> Index:
    hybrid = shape if shape and shape.checkpoint_bytes else None
    if policy.stores == "nothing":
        return NullIndex(budget_bytes, layout, listener, hybrid)
    if policy.stores == "checkpoints":
        if hybrid:
            raise InputError(
                "`all` and `longest` copy whole prefixes, which a model with sliding windows or "
                "recurrent layers does not keep. Use a paged policy"
            )
        return PrefixCopies(policy.kind(), budget_bytes, layout, listener)
    paged = policy.kind(budget_bytes, layout.stride, **policy.settings)
    if hybrid:
        return HybridTree(paged, budget_bytes, layout, hybrid)
    return PageTree(paged, budget_bytes, layout, listener)
