"""What `replay` finds. Its JSON has the same fields."""

from dataclasses import dataclass


@dataclass(frozen=True)
class HitRate:
    policy: str
    budget_bytes: int
    hit_tokens: int
    total_tokens: int
    hit_rate: float
    budget: str  # in the unit that it was given in


@dataclass(frozen=True)
class Group:
    """The requests that have one value of one `--by` field. They share the cache with the rest."""

    field: str
    value: str | None  # None for the requests that lack the field
    requests: int
    total_tokens: int
    ceiling: float
    results: list[HitRate]


@dataclass(frozen=True)
class Logged:
    """The server's own counts, over the requests that have one."""

    requests: int
    cached_tokens: int
    total_tokens: int
    hit_rate: float
    ceiling: float  # ours, over the same requests


@dataclass(frozen=True)
class SessionsBudget:
    sessions: int  # conversations open at once
    budget_bytes: int | None  # in which `paged-lru` reaches 90% of the ceiling
    budget: str | None


@dataclass(frozen=True)
class ReplayResult:
    trace: str
    format: str
    notes: list[str]
    requests: int
    warmup_requests: int
    skipped: int
    skipped_by_reason: dict[str, int]
    scopes: int
    block_size: int  # tokens in a page
    bytes_per_token: int
    bytes_per_token_from: str
    checkpoint_bytes: int
    replies_cached: bool
    working_set_bytes: int
    ceiling: float
    ceiling_if_replies_repeat: float | None  # for block traces
    logged: Logged | None
    budget_bytes_for_90_percent_of_ceiling: dict[str, int | None]
    budget_for_90_percent_of_ceiling: dict[str, str | None]
    sessions_spread: list[SessionsBudget]  # where the log does not say how many were open
    results: list[HitRate]
    groups: list[Group]

    @property
    def curves(self) -> dict[str, list[tuple[int, float]]]:
        """For each policy, its budgets in bytes with their hit rates."""
        curves: dict[str, list[tuple[int, float]]] = {}
        for row in self.results:
            curves.setdefault(row.policy, []).append((row.budget_bytes, row.hit_rate))
        return curves
