"""The work that `make check` times. Each kind leans on one part, so a slowdown there stands out."""

from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np

from kvcache import Decoder

from . import adapter, simulated
from .support import measures, skip_unless_known


def _request(tokens: Any) -> Any:
    return adapter.request_maker()("a", tokens)


def _forward(policy: str, dim: int, length: int, requests: int) -> Any:
    tokens = np.random.default_rng(7).integers(0, 32, length)
    return adapter.experiment(Decoder(dim=dim), [_request(tokens)] * requests, policy, 2**30, 4)


def _counted(policy: str, requests: list[Any], budget_tokens: int) -> Any:
    skip_unless_known(policy)
    return adapter.experiment(adapter.counting_model(), requests, policy, budget_tokens, 4)


def _deep_branch() -> list[Any]:
    """A context that grows a page at a time, and is then asked for again and again."""
    tokens = np.arange(401)
    return [_request(tokens[: min(end, 401)]) for end in range(5, 1200, 4)]


def _chat() -> list[Any]:
    return list(islice(adapter.endless_chat(), 400))


class _Simulating:
    model = None

    def __init__(self) -> None:
        adapter.module("serving.scenario")
        self._trace = adapter.named_trace("chat", count=150)

    def elapsed_ns(self) -> None:
        simulated.serve(self._trace, 2048, policy="paged-lru")


_WORK: dict[str, Callable[[], Any]] = {
    "forward, short": lambda: _forward("none", 16, 12, 200),
    "forward, long": lambda: _forward("none", 64, 512, 2),
    "hits": lambda: _forward("longest", 16, 12, 200),
    "thrashing": lambda: adapter.experiment(
        Decoder(), adapter.named_trace("three-scopes").requests * 16, "all", 8192, 4
    ),
    "lookup, checkpoints": lambda: _counted("longest", _chat(), 2**20),
    "lookup, pages": lambda: _counted("paged-lru", _deep_branch(), 2**20),
    "eviction, pages": lambda: _counted("paged-lru", _chat(), 2048),
    "eviction, adaptive": lambda: _counted("adaptive", _chat(), 2048),
    "simulating": _Simulating,
}


class Gate:
    params = (list(_WORK),)
    param_names = ("work",)
    version = "1"
    rounds, repeat, warmup_time = 10, 1, 0.005

    def setup(self, work: str) -> None:
        self.experiment = _WORK[work]()
        if isinstance(self.experiment.model, Decoder):
            self.experiment.checked_error(1e-12)

    @measures("Work that the gate times")
    def time_work(self, work: str) -> None:
        """A few milliseconds of one kind of work, from an empty store."""
        self.experiment.elapsed_ns()
