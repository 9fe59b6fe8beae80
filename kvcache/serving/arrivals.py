"""When each request is sent: by the log's clock, or by a fixed number of clients."""

from collections.abc import Sequence
from heapq import heapify, heappop, heappush
from math import inf

from kvcache.traces.trace import Request


class Arrivals:
    """A session's turn is never sent before the reply to its previous one has ended."""

    def __init__(self, requests: Sequence[Request], speed: float, concurrency: int | None) -> None:
        """With `concurrency`, the log's times are ignored, and its order is kept."""
        self.late_turns = 0  # sent after their logged time
        self._closed = concurrency is not None
        self._due_s = [0.0 if self._closed else (each.arrival_s or 0) / speed for each in requests]
        self._clients_free_s = [0.0] * min(concurrency or 0, len(requests))  # a heap
        self._next_turns: dict[int, int] = {}
        self._ready: list[tuple[float, int]] = []  # a heap of (when due, number)
        last_turns: dict[str, int] = {}
        for number, request in enumerate(requests):
            if request.session in last_turns:
                self._next_turns[last_turns[request.session]] = number
            else:
                self._ready.append((self._due_s[number], number))
            if request.session is not None:
                last_turns[request.session] = number
        heapify(self._ready)
        self.depend_on_replies = self._closed or bool(self._next_turns)

    def next_s(self) -> float:
        """When the next one is sent, unless a reply that ends before then brings one sooner."""
        if not self._ready:
            return inf
        if self._closed:
            return self._clients_free_s[0] if self._clients_free_s else inf
        return self._ready[0][0]

    def take(self) -> tuple[int, float]:
        """The next request's number, and when it is sent."""
        _, number = heappop(self._ready)
        client_s = heappop(self._clients_free_s) if self._closed else 0.0
        return number, max(client_s, self._due_s[number])

    def ended(self, number: int, end_s: float) -> None:
        if self._closed:
            heappush(self._clients_free_s, end_s)
        if (turn := self._next_turns.get(number)) is not None:
            self.late_turns += end_s > self._due_s[turn] and not self._closed
            self._due_s[turn] = max(end_s, self._due_s[turn])
            heappush(self._ready, (0.0 if self._closed else self._due_s[turn], turn))
