"""The reference experiment: twelve requests from an empty store."""

from functools import cache

from kvcache import Decoder

from . import adapter
from .support import PAGED_POLICIES, measures, skip_unless_known, titled


@titled("Grid")
class Grid:
    params: tuple[list[str], list[str], list[int], list[int]] = (
        ["none", "all", "longest", *PAGED_POLICIES],
        ["hot-prefix", "alternating-branches", "three-scopes"],
        [8192, 12288, 16384],
        [7, 11, 23],
    )
    param_names = ("policy", "trace", "budget", "seed")
    dim, layers, vocab, stride = 16, 2, 32, 4
    tolerance = 1e-12

    version = "1"
    # Many processes with one sample each see the machine's noise; many samples in one don't.
    rounds, repeat, warmup_time = 10, 1, 0.005

    def setup(self, policy: str, trace: str, budget: int, seed: int) -> None:
        skip_unless_known(policy)
        model = Decoder(seed, self.dim, self.layers, self.vocab)
        requests = adapter.named_trace(trace, seed).requests
        self.experiment = adapter.experiment(model, requests, policy, budget, self.stride)
        self.max_error = self.experiment.checked_error(self.tolerance)
        self.totals = cache(self.experiment.totals)

    @measures("Time for the trace")
    def time_trace(self, *_: object) -> None:
        """Every request of the trace, from an empty store."""
        self.experiment.elapsed_ns()

    @measures("Time against recomputation", "ratio")
    def track_time_vs_none(self, *_: object) -> float:
        """This policy and `none`, timed in turn in one process. Below 1, the cache wins."""
        return float(self.experiment.ratio_to_none())

    @measures("Rows projected", "rows")
    def track_projected_rows(self, *_: object) -> int:
        """Rows of Q, K and V computed. This is work, not time."""
        return int(self.totals().projected_rows)

    @measures("Hits (more is better)", "requests")
    def track_hits(self, *_: object) -> int:
        """Requests that reused at least one token."""
        return int(self.totals().hits)

    @measures("Misses", "requests")
    def track_misses(self, *_: object) -> int:
        """Requests that reused nothing."""
        return int(self.totals().misses)

    @measures("Evictions", "entries")
    def track_evictions(self, *_: object) -> int:
        """Checkpoints or pages evicted."""
        return int(self.totals().evictions)

    @measures("Bytes copied", "bytes")
    def track_copy_bytes(self, *_: object) -> int:
        """Copied out on hits, plus copied in on admissions."""
        return int(self.totals().copy_bytes)

    @measures("Bytes held", "bytes")
    def track_resident_bytes(self, *_: object) -> int:
        """Array bytes in the store after the last request."""
        return int(self.totals().resident_bytes)

    @measures("Largest error", "difference")
    def track_max_error(self, *_: object) -> float:
        """Against full recomputation. Above the tolerance, every benchmark here fails."""
        return float(self.max_error)
