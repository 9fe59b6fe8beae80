"""The one schema of a run's files, for what is written and what is read. This is format 1."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Positive = Annotated[int, Meta(gt=0)]
Count = Annotated[int, Meta(ge=0)]
NotEmpty = Meta(min_length=1)


class Protocol(Struct):
    seeds: Annotated[list[int], NotEmpty]
    budgets: Annotated[list[Count], NotEmpty]
    traces: Annotated[list[str], NotEmpty]
    policies: Annotated[list[str], NotEmpty]
    repeats: Positive
    stride: Positive
    tolerance: float


class ModelFacts(Struct, omit_defaults=True):
    name: str
    rows_per_token: int
    padded_lengths: list[int]
    bytes_per_token: Positive
    identity: str | None = None


class PolicyFacts(Struct, omit_defaults=True):
    stores: Literal["nothing", "checkpoints", "pages"]  # "checkpoints" are whole prefixes
    sha256: str | None = None  # of a user's file


class PromptsFacts(Struct):
    seed: int
    trace: str
    format: str
    notes: list[str]
    requests: int
    sha256: str


class Provenance(Struct):
    started: str
    commit: str | None
    dirty: bool | None
    python: str
    numpy: str
    blas: str
    threads: dict[str, int]
    system: str
    timer_resolution_s: float
    sources: dict[str, str]  # hashes, by path


class Manifest(Provenance):
    format_version: int
    protocol: Protocol
    model: ModelFacts
    policies: dict[str, PolicyFacts]
    prompts: list[PromptsFacts]
    files: dict[str, str]  # hashes, by name


class Asked(Struct):
    scope: str
    tokens: Annotated[list[int], NotEmpty]


class Prompts(Struct):
    seed: int
    trace: str
    requests: Annotated[list[Asked], NotEmpty]


class EventRecord(Struct):
    kind: Literal["hit", "evict", "admit", "skip"]
    scope: str
    origin: int
    start: int
    stop: int
    size_bytes: int


class RequestRecord(Struct, omit_defaults=True):
    scope: str
    time_ns: int
    reused_tokens: Count
    computed_tokens: Count
    projected_rows: Positive
    evictions: Count
    copy_bytes: Count
    resident_bytes: Count
    events: list[EventRecord]
    error: float
    logit_error: float | None = None
    same_next_token: bool | None = None
    kept_error: float | None = None  # of the rows that the first round kept

    @property
    def worst_error(self) -> float:
        return (
            self.error
            if self.logit_error is None or self.logit_error <= self.error
            else self.logit_error
        )


class Configuration(Struct, frozen=True):
    seed: int
    budget: int
    trace: str
    policy: str


class TraceRecord(Configuration, frozen=True):
    round: int
    requests: list[RequestRecord]


class ConfigurationRecord(Configuration, frozen=True):
    working_set_bytes: Count
    phases_ns: dict[str, float]


class Results(Struct):
    prompts: list[Prompts]
    traces: list[TraceRecord]
    configurations: list[ConfigurationRecord]
