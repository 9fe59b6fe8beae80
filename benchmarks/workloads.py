"""Generated traffic of six kinds, 150 requests each."""

from . import grid
from .support import PAGED_POLICIES, measures, titled


@titled("Workloads")
class Workloads(grid.Grid):
    params = (
        ["none", "longest", *PAGED_POLICIES],
        ["chat", "system-prompts", "retrieval", "agent", "loop", "no-reuse"],
        [512 * 1024, 2048 * 1024],
        [7],
    )
    rounds, number, warmup_time = 3, 1, 0

    @measures("Tokens recomputed", "tokens")
    def track_computed_tokens(self, *_: object) -> int:
        """Prompt tokens that the cache did not have."""
        return int(self.totals().computed_tokens)
