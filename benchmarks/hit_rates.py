"""Hit rate against budget, counted with no arrays."""

import os
from pathlib import Path
from typing import Any

from kvcache.traces.named import named_trace

from .support import PAGED_POLICIES, measures, module, skip_unless_known, titled

_LLAMA_8B_BYTES_PER_TOKEN = 131_072
_POLICIES = [*PAGED_POLICIES, "optimal"]


def _listed_traces() -> dict[str, str]:
    """KVCACHE_TRACES, by file name: a whole path would tie the results to one machine."""
    paths = list(filter(None, os.environ.get("KVCACHE_TRACES", "").split(os.pathsep)))
    names = [Path(path).name for path in paths]
    if len(set(names)) < len(names):
        raise ValueError(f"KVCACHE_TRACES lists two paths with the same last part: {paths}")
    # asv runs each benchmark in a scratch folder, so a relative path starts at the checkout.
    root = Path(__file__).resolve().parent.parent
    return {name: str(root / path) for name, path in zip(names, paths, strict=True)}


class _Counted:
    version = "1"
    timeout = 600

    def count(self, policy: str, trace: Any, budget_bytes: int) -> None:
        replay = module("measure.replay").Replay(trace, _LLAMA_8B_BYTES_PER_TOKEN, warmup=0.5)
        if policy != "optimal":
            skip_unless_known(policy)
        [self.hit_tokens] = replay.hit_tokens([(policy, budget_bytes)]).values()
        self.reuse = replay.reuse

    @measures("Token hit rate (more is better)", "share")
    def track_hit_rate(self, *_: object) -> float:
        """Over the second half of the requests, at Llama 8B's bytes a token. Work, not time."""
        return float(self.hit_tokens / self.reuse.total_tokens)

    @measures("Tokens recomputed", "tokens")
    def track_computed_tokens(self, *_: object) -> int:
        """The tokens that were not hit, over the second half of the requests."""
        return int(self.reuse.total_tokens - self.hit_tokens)


@titled("Generated traces")
class Generated(_Counted):
    params = (
        _POLICIES,
        ["chat", "system-prompts", "retrieval", "agent", "loop"],
        [32, 64, 128, 256, 512, 1024, 2048],
    )
    param_names = ("policy", "trace", "budget_mib")

    def setup(self, policy: str, trace: str, budget_mib: int) -> None:
        module("measure.replay")
        self.count(policy, named_trace(trace, count=2000), budget_mib * 2**20)


@titled("Trace files")
class Files(_Counted):
    params = (
        _POLICIES,
        list(_listed_traces()) or ["(KVCACHE_TRACES is not set)"],
        [16, 64, 128, 256, 1024],
    )
    param_names = ("policy", "trace", "budget_gib")

    def setup(self, policy: str, trace: str, budget_gib: int) -> None:
        if trace not in _listed_traces():
            raise NotImplementedError(trace)
        requests = module("traces.read").read_trace([_listed_traces()[trace]])
        self.count(policy, requests, budget_gib * 2**30)
