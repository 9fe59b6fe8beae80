"""The one request loop, and the one comparison with plain recomputation."""

from collections.abc import Iterable, Iterator
from time import perf_counter_ns
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvcache.models.model import Model
from kvcache.store.info import Info
from kvcache.store.store import Store
from kvcache.traces.trace import Request


def serve(
    store: Store, model: Model, requests: Iterable[Request]
) -> Iterator[tuple[Any, Info, int]]:
    """Yield each request's states, its info, and the nanoseconds that `store.query` took."""
    query = store.query
    for scope, tokens in requests:
        started_ns = perf_counter_ns()
        states, info = query(scope, model, tokens)
        yield states, info, perf_counter_ns() - started_ns


def error_between(served: NDArray[Any], recomputed: NDArray[Any]) -> float:
    """The largest difference, relative to the largest recomputed value where that is above 1."""
    if served.shape != recomputed.shape:
        return float("inf")
    error = float(np.abs(served - recomputed).max()) / max(1.0, float(np.abs(recomputed).max()))
    # NaN would slip through every later `max` and `>`.
    return error if np.isfinite(error) else float("inf")
