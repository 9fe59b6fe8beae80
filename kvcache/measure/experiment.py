"""One model, trace, policy and budget: what an asv benchmark measures."""

from dataclasses import dataclass

from kvcache.measure.check import Recomputed
from kvcache.measure.loop import serve
from kvcache.models.model import Model
from kvcache.policies.registry import PolicyReference
from kvcache.store.info import Totals
from kvcache.store.store import Store
from kvcache.traces.trace import Request


@dataclass(frozen=True)
class Experiment:
    """Every measurement starts from an empty store."""

    model: Model
    requests: list[Request]
    policy: PolicyReference
    budget_bytes: int
    stride: int

    def new_store(self) -> Store:
        return Store(self.budget_bytes, self.policy, self.stride)

    def elapsed_ns(self) -> int:
        return sum(each.elapsed_ns for each in serve(self.new_store(), self.model, self.requests))

    def totals(self) -> Totals:
        store = self.new_store()
        for _ in serve(store, self.model, self.requests):
            pass
        return store.totals()

    def checked_error(self, tolerance: float) -> float:
        """The largest error against recomputation. Above the tolerance, raise instead."""
        served = zip(self.requests, serve(self.new_store(), self.model, self.requests), strict=True)
        return max(
            Recomputed.of(self.model, request.tokens)
            .deviation(states, info)
            .require_within(tolerance, f"{self.policy}: request {index}")
            for index, (request, (states, info, _)) in enumerate(served)
        )
