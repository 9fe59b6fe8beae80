"""Belady's rule over branch ends. It needs the future, so only a replay can run it."""

from bisect import bisect_left
from typing import ClassVar

from kvcache.policies.paged import PagedPolicy, Run


class Optimal(PagedPolicy):
    """Evicts the pages that are needed last, which may be those of the request at hand."""

    newcomers_compete = True
    # For each request: the positions up to which later requests are the next to use its tokens,
    # rising from 0, and the numbers of those requests. A subclass supplies it.
    future: ClassVar[list[tuple[list[int], list[int]]]]

    def rank(self, run: Run) -> float:
        stops, users = self.future[run.last_used]
        step = bisect_left(stops, run.stop)
        # The pages down to here share this rank; those before are needed sooner.
        run.note = stops[step - 1]
        return -users[step] if step < len(users) else -float("inf")

    def victim(self) -> tuple[Run, int]:
        run, start = super().victim()
        return run, max(start, run.note)
