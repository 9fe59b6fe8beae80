"""What a policy would hold after a trace, with no budget to keep."""

import sys

from kvcache.measure.experiment import Experiment
from kvcache.models.counting import CountingModel
from kvcache.policies.copies import CopyPolicy
from kvcache.policies.registry import find_policy
from kvcache.traces.trace import Request


def working_set_tokens(requests: list[Request], policy: str, stride: int) -> int:
    kind = find_policy(policy).kind
    if issubclass(kind, CopyPolicy):
        return _checkpoint_tokens(requests, kind(), stride)
    return (
        Experiment(CountingModel(1), requests, policy, sys.maxsize, stride).totals().resident_bytes
    )


def _checkpoint_tokens(requests: list[Request], policy: CopyPolicy, stride: int) -> int:
    """An unlimited store would keep a key for each checkpoint, quadratic in a prompt's length."""
    numbers: dict[tuple[object, ...], int] = {}
    held: dict[object, int] = {}
    for request in requests:
        scope, tokens = request.scope, request.tokens
        last = (len(tokens) - 1) // stride * stride
        prefixes: list[object] = [scope]
        for start in range(0, last, stride):
            name = (prefixes[-1], *tokens[start : start + stride])
            prefixes.append(numbers.setdefault(name, len(numbers)))
        reused = max((held[prefix] for prefix in prefixes if prefix in held), default=0)
        if reused < last:
            for stop in policy.boundaries(reused, last, stride):
                held[prefixes[stop // stride]] = stop
    return sum(held.values())
