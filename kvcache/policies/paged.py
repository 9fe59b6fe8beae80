"""The interface of a paged policy."""

from kvcache.policies.queue import LeafQueue, Rank
from kvcache.policies.view import Query, Run, Victim


class PagedPolicy:
    """Chooses which leaves lose their pages. Most policies override only `rank`.

    A subclass takes its settings as further keyword arguments of `__init__`.
    """

    # If true, a new run is offered before room is made for it, and may be the victim itself.
    # That never happens in an engine, where a running request needs its pages.
    newcomers_compete = False

    def __init__(self, budget_bytes: int, stride: int) -> None:
        self.budget_bytes = budget_bytes
        self.stride = stride
        self.queue = LeafQueue()

    def rank(self, run: Run) -> Rank:
        """The leaf with the lowest rank goes first. Asked whenever the run is offered."""
        return run.last_used

    def expired(self, now_s: float) -> Run | None:
        """An offered run to drop even if there is room. Asked until None as the clock moves."""
        return None

    def observe(self, query: Query) -> None:
        """Called first, for every request that has a page to store."""

    def admit(self, run: Run) -> bool:
        """Whether to store a new run."""
        return True

    def offer(self, run: Run) -> None:
        """The run can be evicted from now on: it is a leaf, and no request has it pinned."""
        self.queue.push(self.rank(run), run)

    def withdraw(self, run: Run) -> None:
        """An offered run is being pinned, shortened or dropped. It may be offered again."""

    def victim(self) -> Victim:
        """An offered run, and the position below which this eviction must not cut it."""
        run = self.queue.first()
        assert run, "the index asks only while it holds a run that it has offered"
        return Victim(run, run.start)

    def evicted(self, run: Run, start: int) -> None:
        """The run is about to lose its tokens from `start` on, for whatever reason."""

    def forget(self, scope: str) -> None:
        """The scope was cleared: drop its history. Clearing every scope makes a new policy."""
