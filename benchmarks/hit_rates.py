"""Hit rate against budget, counted with no arrays."""

from typing import Any

from . import adapter, logs
from .support import PAGED_POLICIES, measures, skip_unless_known, titled

_LLAMA_8B_BYTES_PER_TOKEN = 131_072
_POLICIES = [*PAGED_POLICIES, "optimal"]


class _Counted:
    version = "1"
    timeout = 600

    def count(self, policy: str, trace: Any, budget_bytes: int) -> None:
        if policy != "optimal":
            skip_unless_known(policy)
        self.hit_tokens, self.total_tokens = adapter.hit_and_total_tokens(
            trace, policy, _LLAMA_8B_BYTES_PER_TOKEN, budget_bytes
        )

    @measures("Token hit rate (more is better)", "share")
    def track_hit_rate(self, *_: object) -> float:
        """Over the second half of the requests, for a model of Llama 8B's size. Work, not time."""
        return float(self.hit_tokens / self.total_tokens)

    @measures("Tokens recomputed", "tokens")
    def track_computed_tokens(self, *_: object) -> int:
        """The tokens that were not hit, over the second half of the requests."""
        return int(self.total_tokens - self.hit_tokens)


@titled("Generated traces")
class Generated(_Counted):
    params = (
        _POLICIES,
        ["chat", "system-prompts", "retrieval", "agent", "loop"],
        [32, 64, 128, 256, 512, 1024, 2048],
    )
    param_names = ("policy", "trace", "budget_mib")

    def setup(self, policy: str, trace: str, budget_mib: int) -> None:
        self.count(policy, logs.trace(trace, 2000), budget_mib * 2**20)


@titled("Trace files")
class Files(_Counted):
    params = (
        _POLICIES,
        logs.TRACE_FILES,
        [16, 64, 128, 256, 1024],
    )
    param_names = ("policy", "trace", "budget_gib")

    def setup(self, policy: str, trace: str, budget_gib: int) -> None:
        self.count(policy, logs.read(trace), budget_gib * 2**30)


@titled("Replies and checkpoints")
class AsEnginesCache(_Counted):
    """Replies are cached, and a hybrid model hits only at checkpoints."""

    params = (
        ["paged-lru", "adaptive"],
        ["chat", "system-prompts"],
        ["full", "window", "recurrent"],
        [256, 1024],
    )
    param_names = ("policy", "trace", "layers", "budget_mib")

    def setup(self, policy: str, trace: str, layers: str, budget_mib: int) -> None:
        shape = adapter.module("shapes.kv").KvShape(
            **{
                "full": {"bytes_per_token": 2**17},
                "window": {
                    "bytes_per_token": 2**16,
                    "window_bytes_per_token": 2**16,
                    "window_tokens": 64,
                },
                "recurrent": {"bytes_per_token": 2**15, "state_bytes": 2**22},
            }[layers]
        )
        requests = logs.trace(trace, 2000)
        replay = adapter.module("replay.sweep").Replay(requests, shape, warmup=0.5)
        self.hit_tokens = replay.counted(replay.serve(policy, budget_mib * 2**20))
        self.total_tokens = replay.total_tokens
