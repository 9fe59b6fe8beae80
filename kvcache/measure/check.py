"""The one check of a served request against plain recomputation."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from kvcache.models.compare import as_array, error_between
from kvcache.models.model import Model
from kvcache.store.info import Info
from kvcache.store.store import Store
from kvcache.tokens import Tokens


@dataclass(frozen=True)
class Deviation:
    error: float
    logit_error: float | None
    same_next_token: bool | None

    def require_within(self, tolerance: float, what: str) -> float:
        worst = max(self.error, self.logit_error or 0)
        if worst > tolerance:
            raise AssertionError(f"{what} is off by {worst:.3g}, above {tolerance:.3g}")
        return self.error


@dataclass(frozen=True)
class Recomputed:
    states: NDArray[Any]
    logits: NDArray[Any] | None

    @staticmethod
    def of(model: Model, tokens: Tokens) -> "Recomputed":
        states, info = Store(0, "none").query("check", model, tokens)
        return Recomputed(as_array(states), None if info.logits is None else as_array(info.logits))

    def deviation(self, states: Any, info: Info) -> Deviation:
        error = error_between(states, self.states[info.reused_tokens :])
        if self.logits is None:
            return Deviation(error, None, None)
        logits = as_array(info.logits)
        same = bool(logits.argmax() == self.logits.argmax())
        return Deviation(error, error_between(logits, self.logits), same)
