"""Where a query's time goes."""

from time import perf_counter_ns

from kvcache import Decoder

from . import adapter
from .support import measures, skip_unless_known


class Phases:
    params = (
        ["none", "all", "longest", "paged-lru"],
        ["hot-prefix", "three-scopes"],
        ["identity", "lookup", "copying", "forward", "admission", "eviction"],
    )
    param_names = ("policy", "trace", "phase")
    version = "1"

    def setup(self, policy: str, trace: str, phase: str) -> None:
        skip_unless_known(policy)
        self.phases_ns = adapter.phase_timer()
        self.experiment = adapter.experiment(
            Decoder(), adapter.named_trace(trace).requests, policy, 8192, 4
        )
        self.experiment.checked_error(1e-12)

    @measures("Time in one phase", "µs")
    def track_phase_time(self, policy: str, trace: str, phase: str) -> float:
        """For the whole trace at 8 KiB: the median of 51 passes with a timer around each step."""
        passes = sorted(self.phases_ns(self.experiment)[phase] for _ in range(51))
        return float(passes[25] / 1000)


class Rehash:
    params = ([16, 64, 256],)
    param_names = ("width",)
    version = "1"

    def setup(self, width: int) -> None:
        self.model = Decoder(dim=width)
        self.none = adapter.experiment(
            self.model, adapter.named_trace("hot-prefix").requests[:1], "none", 0, 4
        )

    def _rehash_ns(self) -> int:
        started_ns = perf_counter_ns()
        self.model.digest()
        return perf_counter_ns() - started_ns

    @measures("Re-hashing the weights, against recomputation", "ratio")
    def track_rehash_vs_none(self, width: int) -> float:
        """What each 12-token query would pay on top, if identity were not fixed at load."""
        return adapter.ratio_in_turns(self._rehash_ns, self.none.elapsed_ns)
