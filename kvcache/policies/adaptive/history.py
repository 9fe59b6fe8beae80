"""What was asked lately, stored or not. It sorts each request's pages into classes."""

from array import array
from collections import deque

import numpy as np
from numpy.typing import NDArray

from kvcache.policies.adaptive.survival import WINDOW_REQUESTS, Floats
from kvcache.policies.paged import Query
from kvcache.tokens import INT64, equal_pages

HISTORY_BUDGETS = 16
_PRINT_BYTES = 8
_MOST_SEEN = 4  # seen once, 2 to 3 times, 4 to 7, or more
_MOST_TURNS = 3  # the first turn, the second, the next two, or a later one
_COLUMNS = 4  # of a spell, as `learn_values` takes them


class Visit:
    """One request. Its pages form a spell for each class, from the most seen to the new ones."""

    __slots__ = (
        "cell", "kinds", "known", "lru_bytes", "marks", "now", "page_bytes", "scope", "stops",
        "tip", "turn",
    )  # fmt: skip

    now: int
    scope: str
    turn: int
    page_bytes: int
    known: int  # pages that had been seen before
    stops: list[int]  # in tokens, from 0: spell i lies between stops i and i + 1
    kinds: list[int]
    marks: list[int]  # for each open spell, last first: the page whose reuse ends it
    cell: int  # where the age of the first open spell is to be written
    lru_bytes: int  # what LRU would still hold on this request's account
    tip: "_Ghost | None"


class _Ghost:
    """A run of page fingerprints. A collision can misjudge a page, but never serve one."""

    __slots__ = ("children", "name", "parent", "prints", "seen", "visit")

    def __init__(
        self, parent: "_Ghost | None", name: object, prints: bytes, seen: int, visit: Visit
    ) -> None:
        self.parent, self.name, self.prints, self.seen, self.visit = (
            parent,
            name,
            prints,
            seen,
            visit,
        )
        self.children: dict[object, _Ghost] = {}


class History:
    def __init__(self, budget_bytes: int, stride: int) -> None:
        self.family_of: list[int] = []  # by class
        self.longest_age = WINDOW_REQUESTS
        self.lru_hit_bytes = 0  # for the latest request
        self._budget_bytes = budget_bytes
        self._stride = stride
        self._multipliers: NDArray[np.int64] | None = None
        self._roots: dict[object, _Ghost] = {}
        self._visits: deque[Visit] = deque()
        self._lru: deque[Visit] = deque()
        self._remembered_bytes = self._lru_bytes = 0
        self._classes: dict[tuple[int, int, int], int] = {}
        self._spells = array("d")
        self._first_cells: deque[int] = deque(maxlen=WINDOW_REQUESTS)  # of each request's spells
        self._dropped_cells = 0

    def spells(self) -> Floats:
        return np.array(self._spells).reshape(-1, _COLUMNS)

    def _fingerprints(self, key: bytes, pages: int) -> bytes:
        if self._stride == 1:
            return key[: pages * _PRINT_BYTES]
        if self._multipliers is None:
            self._multipliers = np.full(self._stride, 0x1E3779B97F4A7C15).cumprod()
        return bytes(np.ndarray((pages, self._stride), INT64, key).dot(self._multipliers))

    def remember(self, query: Query) -> Visit:
        now, space, key, last, bytes_per_token, _ = query
        pages = last // self._stride
        prints = self._fingerprints(key, pages)
        visit = Visit()
        visit.now, visit.scope = now, space[0]
        visit.page_bytes = page_bytes = self._stride * bytes_per_token
        visit.lru_bytes = pages * page_bytes

        known = lru_hit_bytes = 0
        tip = before = None
        layers: dict[int, int] = {}  # how often seen -> the page where that ends
        siblings = self._roots
        name: object = (space, prints[:_PRINT_BYTES])
        while ghost := siblings.get(name):
            offset, equal = known * _PRINT_BYTES, len(ghost.prints) // _PRINT_BYTES
            if not prints.startswith(ghost.prints, offset):
                most = equal if equal < pages - known else pages - known
                equal = equal_pages(ghost.prints, prints, offset, most, _PRINT_BYTES)
                ghost = siblings[name] = _split(ghost, equal * _PRINT_BYTES)
            known += equal
            tip, before, ghost.visit = ghost, ghost.visit, visit
            if before.lru_bytes:
                held_bytes = min(equal * page_bytes, before.lru_bytes)
                before.lru_bytes -= held_bytes
                lru_hit_bytes += held_bytes
            marks = before.marks
            while marks and marks[-1] <= known:
                marks.pop()
                self._spells[before.cell - self._dropped_cells] = now - before.now
                before.cell += _COLUMNS
            seen = ghost.seen.bit_length()
            layers[seen if seen < _MOST_SEEN else _MOST_SEEN] = known
            ghost.seen += 1
            siblings = ghost.children
            name = prints[known * _PRINT_BYTES : (known + 1) * _PRINT_BYTES]

        # A request that takes up what an earlier one added is that one's next turn.
        visit.turn = before.turn + 1 if before and known > before.known else 0
        visit.known = known
        if pages > known:
            layers[0] = pages
            tip = siblings[name] = _Ghost(tip, name, prints[known * _PRINT_BYTES :], 1, visit)
            self._remembered_bytes += (pages - known) * page_bytes
        visit.tip = tip
        self._begin_spells(visit, layers, pages - known)
        self.lru_hit_bytes = lru_hit_bytes
        self._follow_lru(visit)
        self._expire(visit)
        return visit

    def _begin_spells(self, visit: Visit, layers: dict[int, int], new_pages: int) -> None:
        turns = visit.turn.bit_length()
        if turns > _MOST_TURNS:
            turns = _MOST_TURNS
        growth = (new_pages.bit_length() + 1) // 2
        visit.cell = self._dropped_cells + len(self._spells) + _COLUMNS - 1
        visit.stops, visit.kinds = stops, kinds = [0], []
        start = 0
        for seen, stop in layers.items():
            # The more often pages were seen, the less the request at hand says about them.
            name = (seen, turns if seen < _MOST_SEEN else 0, growth if seen < 2 else 0)
            kind = self._classes.get(name)
            if kind is None:
                kind = self._classes[name] = len(self.family_of)
                self.family_of.append(seen)
            self._spells.fromlist([visit.now, kind, (stop - start) * visit.page_bytes, 0])
            kinds.append(kind)
            stops.append(stop * self._stride)
            start = stop
        visit.marks = [*reversed(layers.values())]
        # The next turn often rewrites the last few pages, so new pages are judged by their middle.
        visit.marks[0] -= new_pages // 2

    def _follow_lru(self, visit: Visit) -> None:
        """LRU holds the latest requests' pages, so following it takes one number for each."""
        lru = self._lru
        lru.append(visit)
        excess_bytes = self._lru_bytes + visit.lru_bytes - self.lru_hit_bytes - self._budget_bytes
        while excess_bytes > 0 or len(lru) > WINDOW_REQUESTS:
            oldest = lru[0]
            if 0 < excess_bytes < oldest.lru_bytes:
                oldest.lru_bytes -= excess_bytes
                excess_bytes = 0
            else:
                excess_bytes -= lru.popleft().lru_bytes
                oldest.lru_bytes = 0
        self._lru_bytes = self._budget_bytes + excess_bytes

    def _expire(self, latest: Visit) -> None:
        visits = self._visits
        while visits and (
            self._remembered_bytes > HISTORY_BUDGETS * self._budget_bytes
            or len(visits) >= WINDOW_REQUESTS
        ):
            oldest = visits.popleft()
            self.longest_age = latest.now - oldest.now
            self._drop(oldest)
        visits.append(latest)
        self._first_cells.append(latest.cell - _COLUMNS + 1)
        # The oldest spells go in batches, since that moves all the others.
        stale_cells = self._first_cells[0] - self._dropped_cells
        if stale_cells > 1024 * _COLUMNS:
            del self._spells[:stale_cells]
            self._dropped_cells += stale_cells

    def _drop(self, visit: Visit) -> None:
        """Drop the pages that no later request has used. They are the end of a branch."""
        ghost, visit.tip = visit.tip, None
        while ghost and ghost.visit is visit:
            del (ghost.parent.children if ghost.parent else self._roots)[ghost.name]
            self._remembered_bytes -= len(ghost.prints) // _PRINT_BYTES * visit.page_bytes
            ghost = ghost.parent

    def forget(self, scope: str) -> None:
        for visit in self._visits:
            if visit.scope == scope:
                self._drop(visit)


def _split(tail: _Ghost, offset: int) -> _Ghost:
    """A ghost for the first `offset` bytes, with the rest as its child."""
    head = _Ghost(tail.parent, tail.name, tail.prints[:offset], tail.seen, tail.visit)
    tail.parent, tail.prints = head, tail.prints[offset:]
    tail.name = tail.prints[:_PRINT_BYTES]
    head.children[tail.name] = tail
    return head
