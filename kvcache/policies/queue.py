"""Evictable leaves in order of rank."""

from heapq import heapify, heappop, heappush
from itertools import count
from typing import TypeAlias

from kvcache.policies.view import Run

Rank: TypeAlias = float | tuple[float, ...]

_tickets = count(1)  # shared, because a run may move between queues


class LeafQueue:
    """An entry lapses by itself when its run is withdrawn or pushed again, here or elsewhere."""

    def __init__(self) -> None:
        # Plain tuples, since the heap compares them in C.
        self._heap: list[tuple[Rank, int, Run]] = []
        self._sweep_at = 64

    def push(self, rank: Rank, run: Run, keep_others: bool = False) -> None:
        """With `keep_others`, the run also stays in the queue that it was last pushed to."""
        if not keep_others:
            run.ticket = next(_tickets)
        heappush(self._heap, (rank, run.ticket, run))
        if len(self._heap) > self._sweep_at:
            self._sweep()

    def first(self) -> Run | None:
        """The run of the lowest rank. It stays queued until the index withdraws it."""
        heap = self._heap
        while heap:
            _, ticket, run = heap[0]
            if run.ticket == ticket:
                return run
            heappop(heap)
        return None

    def _sweep(self) -> None:
        """Drop lapsed entries, which a cache that never evicts would pile up."""
        self._heap = [
            (rank, ticket, run) for rank, ticket, run in self._heap if run.ticket == ticket
        ]
        heapify(self._heap)
        self._sweep_at = 2 * len(self._heap) + 64
