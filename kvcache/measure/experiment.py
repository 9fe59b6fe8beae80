"""One model, trace, policy and budget: what an asv benchmark measures."""

from dataclasses import dataclass, replace

from kvcache.measure.interleave import time_ratio
from kvcache.measure.loop import serve
from kvcache.models.compare import error_between
from kvcache.models.model import Model
from kvcache.store.info import Totals
from kvcache.store.store import Store
from kvcache.traces.trace import Request


@dataclass(frozen=True)
class Experiment:
    """Every measurement starts from an empty store."""

    model: Model
    requests: list[Request]
    policy: str | type
    budget_bytes: int
    stride: int

    def new_store(self) -> Store:
        return Store(self.budget_bytes, self.policy, self.stride)

    def elapsed_ns(self) -> int:
        return sum(time_ns for _, _, time_ns in serve(self.new_store(), self.model, self.requests))

    def ratio_to_none(self) -> float:
        return time_ratio(self.elapsed_ns, replace(self, policy="none").elapsed_ns)

    def totals(self) -> Totals:
        store = self.new_store()
        for _ in serve(store, self.model, self.requests):
            pass
        return store.totals()

    def checked_error(self, tolerance: float) -> float:
        """The largest error against recomputation. Above the tolerance, raise instead."""
        worst = 0.0
        for index, (states, info, _) in enumerate(
            serve(self.new_store(), self.model, self.requests)
        ):
            recomputed, _ = self.model.full(self.requests[index].tokens)
            worst = max(worst, error_between(states, recomputed[info.reused_tokens :]))
            if worst > tolerance:
                raise AssertionError(
                    f"{self.policy}: request {index} is off by {worst:.3g}, above {tolerance:.3g}"
                )
        return worst
