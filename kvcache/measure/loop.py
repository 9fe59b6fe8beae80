"""The one request loop."""

from collections.abc import Iterable, Iterator
from time import perf_counter_ns
from typing import Any, NamedTuple

from kvcache.models.model import Model
from kvcache.store.info import Info
from kvcache.store.store import Store
from kvcache.traces.trace import Request


class Served(NamedTuple):
    states: Any
    info: Info
    elapsed_ns: int  # inside `store.query`


def serve(store: Store, model: Model, requests: Iterable[Request]) -> Iterator[Served]:
    query, wait = store.query, model.wait
    for request in requests:
        scope, tokens = request.scope, request.tokens
        started_ns = perf_counter_ns()
        states, info = query(scope, model, tokens)
        wait()
        yield Served(states, info, perf_counter_ns() - started_ns)
