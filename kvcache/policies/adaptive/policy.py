"""Evict the branch end that promises the fewest hits for the time that it would be held."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from heapq import heapify, heappop, heappush, heapreplace

from kvcache.policies.adaptive.history import History, Visit
from kvcache.policies.adaptive.survival import AGE_EDGES, learn_values, since_last_change
from kvcache.policies.paged import LeafQueue, PagedPolicy, Query, Run

_FADE = 1 - 1 / 150  # the race against LRU looks back about 150 requests
_LEAD_GAIN = 6  # a sixth fewer hits than LRU takes all trust away, and a sixth more doubles it
_LEAST_LRU_SHARE = 0.02  # of the possible hits, so that a lead over nearly nothing stays finite
_MOST_REQUESTS_A_REVIEW = 16
_MOST_REQUESTS_A_LESSON = 1024


class Adaptive(PagedPolicy):
    """LRU's victim goes, unless another is worth clearly less. A run's note is its last Visit.

    Each class queues its branch ends by age, and only the oldest of each is weighed.
    """

    newcomers_compete = True

    def __init__(self, budget_bytes: int, stride: int) -> None:
        super().__init__(budget_bytes, stride)
        self._history = History(budget_bytes, stride)
        self._visit = Visit()
        self._newcomer: Run | None = None
        self._possible_bytes = self._lru_bytes = self._own_bytes = self._trust = 0.0
        self._now = self._learn_at = self._review_at = self._since = 0
        self._values: dict[int, list[float]] = {}  # by class and age bucket
        self._queues: defaultdict[int, LeafQueue] = defaultdict(LeafQueue)
        # A heap of (value when last weighed, class), and the classes in it.
        self._cheapest: list[tuple[float, int]] = []
        self._listed: set[int] = set()

    def observe(self, query: Query) -> None:
        self._visit = visit = self._history.remember(query)
        self._now, self._newcomer = query.now, None
        own_tokens = 0
        for run in query.reused:
            run.note, own_tokens = visit, run.stop
        self._possible_bytes = self._possible_bytes * _FADE + visit.known * visit.page_bytes
        self._lru_bytes = self._lru_bytes * _FADE + self._history.lru_hit_bytes
        self._own_bytes = self._own_bytes * _FADE + own_tokens * query.bytes_per_token

    def admit(self, run: Run) -> bool:
        run.note, self._newcomer = self._visit, run
        return True

    def offer(self, run: Run) -> None:
        visit = run.note
        kind = visit.kinds[bisect_left(visit.stops, run.stop) - 1]
        self.queue.push(run.last_used, run, self._queues[kind])
        if kind not in self._listed:
            self._listed.add(kind)
            heappush(self._cheapest, (-1.0, kind))

    def _value(self, run: Run) -> float:
        """Of the run's last page."""
        visit = run.note
        row: list[float] = self._values[visit.kinds[bisect_left(visit.stops, run.stop) - 1]]
        return row[bisect_right(AGE_EDGES, self._now - run.last_used)]

    def victim(self) -> tuple[Run, int]:
        if self._now >= self._review_at:
            self._review()
        run = self.queue.first()
        assert run, "the store asks only while it holds a run that it has offered"
        if self._trust:
            bar = self._trust * self._value(run)
            heap = self._cheapest
            while heap[0][0] < bar:
                weighed, kind = heap[0]
                if not (oldest := self._queues[kind].first()):
                    self._listed.remove(heappop(heap)[1])
                    continue
                value = self._values[kind][bisect_right(AGE_EDGES, self._now - oldest.last_used)]
                if value < bar:
                    run, bar = oldest, value
                if value <= weighed:
                    break
                heapreplace(heap, (value, kind))
            # Value can rise with age, as in a loop. Then the newest run is the one to refuse.
            newcomer = self._newcomer
            if newcomer is not run and newcomer and newcomer.ticket and self._value(newcomer) < bar:
                run = newcomer
        stops = run.note.stops
        floor = stops[bisect_left(stops, run.stop) - 1]
        return run, floor if floor > run.start else run.start

    def _earned_trust(self) -> float:
        """From 0, which is LRU, to 1. High where LRU misses much, and where it is being beaten."""
        possible_bytes, lru_bytes = self._possible_bytes, self._lru_bytes
        if possible_bytes < 1:
            return 0.0
        missed = 1 - lru_bytes / possible_bytes
        lead = (self._own_bytes - lru_bytes) / (lru_bytes + _LEAST_LRU_SHARE * possible_bytes)
        # The second term takes over only where LRU has almost nothing to lose, as in a loop.
        at_a_tie = max(missed**2 / 2, missed**16)
        return min(1.0, max(0.0, at_a_tie * (1 + _LEAD_GAIN * lead)))

    def _review(self) -> None:
        now = self._now
        self._review_at = now + min(_MOST_REQUESTS_A_REVIEW, 1 + now // 4)
        self._trust = self._earned_trust()
        if not self._trust:
            return
        if now >= self._learn_at:
            self._learn(now)
        # Values also change with age alone, so every class is weighed again.
        oldest = {kind: run for kind in self._listed if (run := self._queues[kind].first())}
        self._cheapest = [(self._value(run), kind) for kind, run in oldest.items()]
        self._listed = set(oldest)
        heapify(self._cheapest)

    def _learn(self, now: int) -> None:
        history = self._history
        spells = history.spells()
        spells = since_last_change(spells[spells[:, 0].searchsorted(self._since) :], now)
        self._since = int(spells[0, 0])
        self._values = learn_values(spells, history.family_of, now, history.longest_age)
        self._learn_at = now + min(_MOST_REQUESTS_A_LESSON, 4 + (now - self._since) // 8)

    def forget(self, scope: str) -> None:
        self._history.forget(scope)
