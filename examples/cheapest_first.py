"""A policy of your own: evict what is cheapest to compute again, unless it was used lately."""

from kvcache import PagedPolicy, Run


class CheapestFirst(PagedPolicy):
    """GreedyDual: a run's credit is its cost to recompute, on top of a floor that keeps rising."""

    def __init__(self, budget_bytes: int, stride: int) -> None:
        super().__init__(budget_bytes, stride)
        self.floor = 0

    def rank(self, run: Run) -> int:
        # A late token attends to more tokens, so a deep run costs more to compute again.
        run.note = self.floor + run.stop
        return int(run.note)

    def evicted(self, run: Run, start: int) -> None:
        # Raising the floor ages every run that is not used again.
        self.floor = max(self.floor, run.note or 0)
