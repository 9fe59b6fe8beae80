"""What `explain` finds. Its JSON has the same fields."""

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from kvcache.serving.results import Range, Saturation

Kind: TypeAlias = Literal[
    "changing-value",
    "tool-order",
    "tool-key-order",
    "tool-set",
    "document-order",
    "question-first",
    "dropped-reasoning",
    "trimmed-history",
    "reserialised-tool-calls",
    "rewritten-history",
    "split-scopes",
]


@dataclass(frozen=True)
class Causes:
    """Prompt tokens. Each is counted once."""

    reused: int
    new: int
    evicted: int  # before it came back
    after_change: int  # sent before, but here it follows a point where the prompt changed
    other_scope: int
    page_rounding: int


@dataclass(frozen=True)
class ReuseGaps:
    """From one use of a token to the next, over all that an unlimited cache would reuse."""

    unit: Literal["seconds", "requests"]
    p50: float
    p90: float
    p99: float


@dataclass(frozen=True)
class GroupCauses:
    field: str
    value: str | None
    requests: int
    total_tokens: int
    hit_rate: float
    tokens: Causes
    reuse_gaps: ReuseGaps | None


@dataclass(frozen=True)
class Example:
    """Two prompts that agree up to the end of `shared`, and then go on differently."""

    shared: str
    earlier: str
    later: str


@dataclass(frozen=True)
class PredictedTtft:
    ttft_p50_s: float
    ttft_p90_s: float
    ttft_p50_range_s: Range
    ttft_p90_range_s: Range
    saturation: Saturation


@dataclass(frozen=True)
class Finding:
    kind: Kind
    where: str
    cause: str
    fix: str
    caution: str | None  # where the fix may change what the model says
    examples: list[Example]
    requests: int
    hit_rate_if_fixed: float  # alone, by replaying the mended log
    # What it adds to all the other fixes. It is measured only where it gains little alone.
    gain_with_other_fixes: float | None
    predicted_if_fixed: PredictedTtft | None
    requests_by_group: dict[str, int]  # by the first --by field

    def without_text(self) -> "Finding":
        """The names of tools, which follow a colon in `where`, are prompt text too."""
        return replace(self, where=self.where.partition(":")[0], examples=[])


@dataclass(frozen=True)
class Explanation:
    trace: str
    format: str
    has_text: bool
    requests: int
    skipped: int
    budget: str | None  # None is unlimited
    total_tokens: int
    hit_rate: float
    tokens: Causes
    reuse_gaps: ReuseGaps | None
    groups: list[GroupCauses]
    findings: list[Finding]  # best first
    hit_rate_if_all_fixed: float  # scopes stay apart
    deployment: str | None
    predicted: PredictedTtft | None
    predicted_if_all_fixed: PredictedTtft | None
    notes: list[str]
