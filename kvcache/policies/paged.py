"""The interface of a paged policy, and the metadata that it sees."""

from heapq import heapify, heappop, heappush
from itertools import count
from typing import Any, NamedTuple

from kvcache.tokens import TOKEN_BYTES

_tickets = count(1)  # shared, because a run may move between queues


class Run:
    """Consecutive pages that the same requests have used: tokens `start` to `stop` of a prefix.

    Time is the number of a request. A policy may write `note`, and reads the rest. When a request
    leaves a run midway, the store splits it, and both parts keep the same times, hits and note.
    """

    __slots__ = (
        "admitted_at",
        "bytes_per_token",
        "children",
        "hits",
        "key",
        "last_used",
        "note",
        "parent",
        "pieces",
        "space",
        "start",
        "stop",
        "ticket",
    )

    def __init__(
        self,
        space: tuple[str, str],
        parent: "Run | None",
        key: bytes,
        start: int,
        stop: int,
        bytes_per_token: int,
        now: int,
    ) -> None:
        self.space = space  # the scope, and the model's identity
        self.parent = parent
        self.key = key  # the encoded tokens from `start`; may go on past `stop`
        self.start = start
        self.stop = stop
        self.bytes_per_token = bytes_per_token
        self.admitted_at = self.last_used = now
        self.hits = 0
        self.note: Any = None
        self.children: dict[bytes, Run] | None = None  # by first page
        self.pieces: Any = None  # the store's
        self.ticket = 0  # the run's live entry in a LeafQueue, or 0

    @property
    def scope(self) -> str:
        return self.space[0]

    @property
    def size_bytes(self) -> int:
        return (self.stop - self.start) * self.bytes_per_token

    def page(self, start: int, stride: int) -> bytes:
        """The encoded tokens of the page that begins at `start`."""
        offset = (start - self.start) * TOKEN_BYTES
        return self.key[offset : offset + stride * TOKEN_BYTES]


class Query(NamedTuple):
    """A request as a policy sees it."""

    now: int
    space: tuple[str, str]
    key: bytes  # the prompt, as int64
    last: int  # its last boundary: this many tokens can be stored
    bytes_per_token: int
    reused: list[Run]  # from the prompt's start; their times and hits are not yet updated

    def links(self) -> list[tuple[int, int, int, int]]:
        """(now, earlier, start, stop) for each range last used by one request, deepest first."""
        links = []
        stop = 0
        for run in reversed(self.reused):
            stop = stop or run.stop
            if run.parent is None or run.parent.last_used != run.last_used:
                links.append((self.now, run.last_used, run.start, stop))
                stop = 0
        return links


class LeafQueue:
    """Branch ends by rank. An entry lapses when its run is queued again, extended or dropped."""

    def __init__(self) -> None:
        self._heap: list[tuple[Any, int, Run]] = []
        self._sweep_at = 64

    def push(self, rank: Any, run: Run, also: "LeafQueue | None" = None) -> None:
        """Queue the run here, and in a second queue if one is given."""
        run.ticket = ticket = next(_tickets)
        entry = (rank, ticket, run)
        heappush(self._heap, entry)
        if len(self._heap) > self._sweep_at:
            self._sweep()
        if also:
            heappush(also._heap, entry)
            if len(also._heap) > also._sweep_at:
                also._sweep()

    def first(self) -> Run | None:
        """The run of the lowest rank. It stays queued until the store evicts from it."""
        heap = self._heap
        while heap:
            _, ticket, run = heap[0]
            if run.ticket == ticket:
                return run
            heappop(heap)
        return None

    def _sweep(self) -> None:
        """Drop lapsed entries, which a store that never evicts would pile up."""
        self._heap = [entry for entry in self._heap if entry[2].ticket == entry[1]]
        heapify(self._heap)
        self._sweep_at = 2 * len(self._heap) + 64


class PagedPolicy:
    """Chooses which branch ends lose their pages. Most policies override only `rank`.

    The store calls every method with its lock held.
    """

    # If true, a new run is offered before room is made for it, and may be the victim itself.
    newcomers_compete = False

    def __init__(self, budget_bytes: int, stride: int) -> None:
        self.budget_bytes = budget_bytes
        self.stride = stride
        self.queue = LeafQueue()

    def rank(self, run: Run) -> Any:
        """The branch end with the lowest rank goes first. Asked whenever the run is offered."""
        return run.last_used

    def observe(self, query: Query) -> None:
        """Called first, for every request that has a boundary."""

    def admit(self, run: Run) -> bool:
        """Whether to store a new run."""
        return True

    def offer(self, run: Run) -> None:
        """The run has become a branch end, or is one and was used or shortened."""
        self.queue.push(self.rank(run), run)

    def victim(self) -> tuple[Run, int]:
        """A branch end, and the position below which this eviction must not cut it."""
        run = self.queue.first()
        assert run, "the store asks only while it holds a run that it has offered"
        return run, run.start

    def evicted(self, run: Run, start: int) -> None:
        """The run is about to lose its tokens from `start` on, by eviction or a scope's clear."""

    def forget(self, scope: str) -> None:
        """The scope was cleared: drop its history. Clearing every scope makes a new policy."""
