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
    query, wait = store.query, model.wait
    for scope, tokens in requests:
        started_ns = perf_counter_ns()
        states, info = query(scope, model, tokens)
        wait()
        yield states, info, perf_counter_ns() - started_ns


def as_array(values: Any) -> NDArray[Any]:
    """A NumPy array as it is, or a torch tensor as float32 on the host."""
    array: NDArray[Any] = values if isinstance(values, np.ndarray) else values.float().cpu().numpy()
    return array


def error_between(served: Any, recomputed: Any) -> float:
    """The largest difference, relative to the largest recomputed value where that is above 1."""
    served, recomputed = as_array(served), as_array(recomputed)
    if served.shape != recomputed.shape:
        return float("inf")
    error = float(np.abs(served - recomputed).max()) / max(1.0, float(np.abs(recomputed).max()))
    # NaN would slip through every later `max` and `>`.
    return error if np.isfinite(error) else float("inf")
