"""Predicted waits under load, for one replica and for a fleet, and what predicting them costs."""

from functools import cache
from time import perf_counter
from typing import Any

import numpy as np

from . import adapter
from .support import PAGED_POLICIES, measures, skip_unless_known, titled

_REQUESTS = 1000
# A small, slow GPU, so that the workloads' short prompts load it. It is fixed, so that these
# figures follow the engine and the policies, and not a new fit of the data sheets.
_PROFILE = {"floor_s": 0.01, "token_s": 5e-4, "context_s": 1e-6, "pair_s": 2e-8}


@cache
def _trace(name: str, count: int = _REQUESTS) -> Any:
    return adapter.named_trace(name, count=count)


def serve(trace: Any, kv_tokens: int, **axes: object) -> Any:
    scenarios = adapter.module("serving.scenario")
    profile = adapter.module("serving.profile").Profile(**_PROFILE)
    shape = adapter.module("shapes.kv").KvShape(2**17)
    limits = adapter.module("serving.engine").Limits(2048, 256)
    deployment = scenarios.Deployment(profile, shape, kv_tokens * 2**17, limits)
    return scenarios.serve(trace, deployment, scenarios.Scenario(**axes)).served


class _Predicted:
    version = "1"

    def predict(self, trace: Any, kv_tokens: int, **axes: object) -> None:
        self.served, self.total_tokens = serve(trace, kv_tokens, **axes), sum(trace.lengths)

    @measures("Predicted median TTFT", "ms")
    def track_predicted_ttft_p50(self, *_: object) -> float:
        """From `kvcache simulate`'s engine, with a fixed profile. It is predicted, not measured."""
        return round(1000 * float(np.median(self.served.ttft_s)), 3)

    @measures("Predicted p90 TTFT", "ms")
    def track_predicted_ttft_p90(self, *_: object) -> float:
        """Nine in ten requests are predicted to wait no longer."""
        return round(1000 * float(np.percentile(self.served.ttft_s, 90)), 3)

    @measures("Token hit rate (more is better)", "share")
    def track_hit_rate(self, *_: object) -> float:
        """With running requests and replies in the same pool."""
        return float(self.served.cached_tokens.sum() / self.total_tokens)


@titled("Under load")
class OneReplica(_Predicted):
    params = (
        ["none", *PAGED_POLICIES],
        ["chat", "system-prompts", "retrieval", "agent", "loop"],
        [2048, 4096, 8192],
    )
    param_names = ("policy", "trace", "kv_tokens")

    def setup(self, policy: str, trace: str, kv_tokens: int) -> None:
        skip_unless_known(policy)
        self.predict(_trace(trace), kv_tokens, policy=policy)


@titled("Four replicas")
class Fleet(_Predicted):
    params = (
        ["round-robin", "least-load", "session", "kv-aware", "prefix-score"],
        ["chat", "system-prompts", "retrieval"],
        [0, 2],
    )
    param_names = ("router", "trace", "host_cache_gib")

    def setup(self, router: str, trace: str, host_cache_gib: int) -> None:
        axes = {"replicas": 4, "router": router, "host_cache_bytes": host_cache_gib * 2**30}
        self.predict(_trace(trace), 2048, policy="paged-lru", speed=4, **axes)


class Speed:
    params = (["none", "paged-lru", "adaptive"], [1, 64], [2000, 20_000])
    param_names = ("policy", "replicas", "requests")
    timeout = 300
    version = "1"

    def setup(self, policy: str, replicas: int, requests: int) -> None:
        adapter.module("serving.scenario")
        self.trace = _trace("retrieval", requests)

    @measures("Simulating one request", "µs")
    def track_request_time(self, policy: str, replicas: int, requests: int) -> float:
        """The simulator's own speed, for one scenario under round robin."""
        started_s = perf_counter()
        serve(self.trace, 4096, policy=policy, replicas=replicas, speed=replicas)
        return (perf_counter() - started_s) / requests * 1e6
