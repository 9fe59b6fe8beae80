"""Hit rate against budget, counted with no arrays."""

from typing import Any

from . import adapter
from .support import (
    PAGED_POLICIES,
    TRACE_FILES,
    measures,
    read_listed,
    skip_unless_known,
    titled,
)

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
        """Over the second half of the requests, at Llama 8B's bytes a token. Work, not time."""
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
        self.count(policy, adapter.named_trace(trace, count=2000), budget_mib * 2**20)


@titled("Trace files")
class Files(_Counted):
    params = (
        _POLICIES,
        TRACE_FILES,
        [16, 64, 128, 256, 1024],
    )
    param_names = ("policy", "trace", "budget_gib")

    def setup(self, policy: str, trace: str, budget_gib: int) -> None:
        self.count(policy, read_listed(trace), budget_gib * 2**30)
