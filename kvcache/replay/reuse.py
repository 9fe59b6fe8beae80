"""One pass over a trace that says which request reuses which pages of which earlier one.

The ceiling, the LRU curve at every budget and the future that `optimal` sees all follow from it.
"""

import sys
from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from kvcache.models.counting import CountingModel
from kvcache.policies.paged import PagedPolicy, Query, Run
from kvcache.store.store import Store
from kvcache.traces.trace import Trace

Counts = NDArray[np.int64]


def encoded(trace: Trace) -> Iterator[tuple[str, bytes]]:
    """Boundaries lie strictly inside a prompt, so one more id lets a store keep every block."""
    extra = bytes(8 if trace.block_size else 0)
    for request in trace.requests:
        yield request.scope, np.asarray(request.tokens, np.int64).tobytes() + extra


class Reuse:
    """A *link* says that a request used pages `start` to `stop`, last used by an earlier one."""

    def __init__(self, trace: Trace, stride: int, warmup_requests: int) -> None:
        self.stride = stride
        self.page_tokens = trace.block_size or stride
        links: list[tuple[int, int, int, int]] = []

        class Recorder(PagedPolicy):
            def observe(self, query: Query) -> None:
                links.extend(query.links())

            def offer(self, run: Run) -> None:
                """Nothing is ever evicted, so nothing needs a rank."""

        unlimited = Store(sys.maxsize, Recorder, stride)
        unlimited.replay(CountingModel(1), encoded(trace))
        self.working_set_pages = unlimited.resident_bytes // stride
        self._user, self._earlier, start, stop = np.array(links, np.int64).reshape(-1, 4).T
        self._start, self._pages = start // stride, (stop - start) // stride
        self._stored = np.array([(len(key) // 8 - 1) // stride for _, key in encoded(trace)])
        lengths = np.array(trace.lengths)
        self.total_tokens = int(lengths[warmup_requests:].sum())
        # A partial last block takes a whole page, but counts its true tokens.
        self._countable_tokens = (self._user >= warmup_requests) * (
            lengths[self._user] - self._start * self.page_tokens
        )
        self.ceiling_tokens = self._tokens(self._pages)

    def _tokens(self, pages_hit: Counts) -> int:
        return int(np.minimum(pages_hit * self.page_tokens, self._countable_tokens).sum())

    @cached_property
    def _pages_ahead(self) -> Counts:
        """For each link, the pages that LRU ranks above its first: Mattson's stack distance.

        They are the pages of the requests in between, less those that were used again since.
        """
        stored_before = np.concatenate([[0], np.cumsum(self._stored)])
        between = stored_before[self._user] - stored_before[self._earlier + 1]
        ahead: Counts = between - _earlier_sums_above(self._earlier, self._pages)
        return ahead

    def lru_hit_tokens(self, room_pages: int) -> int:
        room_pages = min(room_pages, self.working_set_pages)
        return self._tokens(np.clip(room_pages - self._pages_ahead, 0, self._pages))

    def lru_pages_for(self, hit_tokens: float) -> int:
        """The least room in which LRU reaches this many hit tokens."""
        return bisect_left(range(self.working_set_pages), hit_tokens, key=self.lru_hit_tokens)

    @cached_property
    def pages_needed_at_once(self) -> int:
        """The most pages that wait for a reuse at one time. With this room, `optimal` hits all."""
        changes = np.zeros(len(self._stored), np.int64)
        np.add.at(changes, self._earlier, self._pages)
        np.subtract.at(changes, self._user, self._pages)
        return int(changes.cumsum().max())

    @cached_property
    def future(self) -> list[tuple[list[int], list[int]]]:
        """What `Optimal.future` asks for."""
        future: list[tuple[list[int], list[int]]] = [([0], [0]) for _ in self._stored]
        stops = (self._start + self._pages) * self.stride
        for earlier, stop, user in np.column_stack([self._earlier, stops, self._user]).tolist():
            future[earlier][0].append(stop)
            future[earlier][1].append(user)
        return future


def _earlier_sums_above(keys: Counts, weights: Counts) -> Counts:
    """For each item, the total weight of the items before it that have a greater key.

    It is a stable radix sort from the top bit down. Each such pair is counted at the one bit where
    the two keys first differ.
    """
    sums, order = np.zeros_like(weights), np.arange(len(keys))
    for bit in reversed(range(int(keys.max(initial=0)).bit_length())):
        heads = keys[order] >> bit
        is_set = heads & 1
        counted = weights[order] * is_set
        before = counted.cumsum() - counted
        opens_group = np.diff(heads >> 1, prepend=-1) != 0
        sums[order] += (before - np.maximum.accumulate(before * opens_group)) * (1 - is_set)
        order = order[np.argsort(heads, kind="stable")]
    return sums
