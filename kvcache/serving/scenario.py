"""One deployment under one load."""

from dataclasses import dataclass, replace

from kvcache.index.build import build_index
from kvcache.index.interface import Index
from kvcache.index.pager import Pager
from kvcache.policies.registry import find_policy
from kvcache.serving.arrivals import Arrivals
from kvcache.serving.engine import Engine, Limits
from kvcache.serving.fleet import Fleet, Outcome
from kvcache.serving.profile import Profile
from kvcache.serving.routers import DEFAULT_ROUTER, find_router
from kvcache.serving.tiers import DISK_LINK, HOST_LINK, Link, Tiers
from kvcache.shapes.kv import KvShape
from kvcache.traces.trace import Trace


@dataclass(frozen=True)
class Scenario:
    """Every field is an axis of a sweep. Sizes are for each replica."""

    policy: str
    replicas: int = 1
    router: str = DEFAULT_ROUTER
    host_cache_bytes: int = 0
    disk_cache_bytes: int = 0
    kv_dtype: str = "auto"
    speed: float = 1.0
    concurrency: int | None = None

    def without_cache(self) -> "Scenario":
        return replace(self, policy="none", host_cache_bytes=0, disk_cache_bytes=0)


@dataclass(frozen=True)
class Deployment:
    """What one replica is, for one KV dtype."""

    profile: Profile
    shape: KvShape
    pool_bytes: int
    limits: Limits
    host_link: Link = HOST_LINK
    disk_link: Link = DISK_LINK
    host_policy: str = "paged-lru"
    disk_policy: str = "paged-lru"

    @property
    def kv_tokens(self) -> int:
        return self.pool_bytes // self.shape.bytes_per_budget_token


def serve(trace: Trace, deployment: Deployment, scenario: Scenario, slowdown: float = 1) -> Outcome:
    """`slowdown` multiplies every cost of the profile."""
    shape, profile = deployment.shape, deployment.profile.scaled(slowdown)
    pager = Pager(shape.page_tokens, shape.bytes_per_token, trace.block_size, cache_replies=True)

    def new_index(policy: str, budget_bytes: int) -> Index:
        return build_index(find_policy(policy), budget_bytes, pager.layout, shape=shape)

    def new_engine() -> Engine:
        host = (
            new_index(deployment.host_policy, scenario.host_cache_bytes)
            if scenario.host_cache_bytes
            else None
        )
        disk = (
            new_index(deployment.disk_policy, scenario.disk_cache_bytes)
            if scenario.disk_cache_bytes
            else None
        )
        tiers = (
            Tiers(host, disk, deployment.host_link, deployment.disk_link, shape)
            if host or disk
            else None
        )
        pool = new_index(scenario.policy, deployment.pool_bytes)
        return Engine(pool, profile, deployment.limits, shape.bytes_per_token, tiers)

    engines = [new_engine() for _ in range(scenario.replicas)]
    router = find_router(scenario.router)
    fleet = Fleet(
        engines, router.kind(**router.settings), pager, profile, shape.bytes_per_budget_token
    )
    return fleet.serve(
        trace.requests, Arrivals(trace.requests, scenario.speed, scenario.concurrency)
    )
