"""A policy of your own: no tenant can push out another that holds less."""

from collections import Counter, defaultdict

from kvcache import PagedPolicy, Run, Victim


class FairShare(PagedPolicy):
    """The scope that holds the most loses its least recently used leaf."""

    newcomers_compete = True  # so that a greedy scope's new prompt can be the one to go

    def __init__(self, budget_bytes: int, stride: int) -> None:
        super().__init__(budget_bytes, stride)
        self.held_bytes: Counter[str] = Counter()
        self.leaves: defaultdict[str, set[Run]] = defaultdict(set)

    def admit(self, run: Run) -> bool:
        self.held_bytes[run.scope] += run.size_bytes
        return True

    def evicted(self, run: Run, start: int) -> None:
        self.held_bytes[run.scope] -= run.bytes_from(start)

    def offer(self, run: Run) -> None:
        self.leaves[run.scope].add(run)

    def withdraw(self, run: Run) -> None:
        self.leaves[run.scope].remove(run)

    def victim(self) -> Victim:
        scope = max(filter(self.leaves.get, self.leaves), key=self.held_bytes.__getitem__)
        run = min(self.leaves[scope], key=lambda run: (run.last_used, run.admitted_at, run.stop))
        return Victim(run, max(run.start, run.stop - self.stride))  # a page at a time
