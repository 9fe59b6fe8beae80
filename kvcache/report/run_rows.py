"""Pool a run's traces into one row for each trace, budget and policy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from statistics import fmean, median
from typing import TypeVar

import numpy as np

from kvcache.archive.read import Archive
from kvcache.archive.schema import Configuration, RequestRecord, TraceRecord
from kvcache.report.summary import WRONG, Summary
from kvcache.stats import judge

Record = TypeVar("Record", bound=Configuration)


@dataclass(frozen=True)
class Row(Summary):
    """What only a verified run knows. `held_bytes` is the most at any time."""

    flipped_tokens: int
    working_set_bytes: float
    requests: int
    evictions: float
    rows_saved: float
    fastest_ns: float
    slowest_ns: float
    request_p50_ns: float
    request_p95_ns: float
    phases_ns: dict[str, float]


def summarise(archive: Archive) -> list[Row]:
    protocol = archive.manifest.protocol
    return [
        _row(archive, *name)
        for name in product(protocol.traces, protocol.budgets, protocol.policies)
    ]


def _row(archive: Archive, trace: str, budget_bytes: int, policy: str) -> Row:
    def of(records: Sequence[Record], policy: str) -> list[Record]:
        wanted = (trace, budget_bytes, policy)
        return [each for each in records if (each.trace, each.budget, each.policy) == wanted]

    # In the same order, so that each trace pairs with `none`'s of its seed and round.
    own, baseline = (
        sorted(of(archive.results.traces, name), key=lambda each: (each.seed, each.round))
        for name in (policy, "none")
    )
    described = of(archive.results.configurations, policy)
    records = [record for each in own for record in each.requests]
    error = float(np.max([record.worst_error for record in records]))
    wrong = not error <= archive.manifest.protocol.tolerance
    times_ns, baseline_ns = (_sums(each, lambda record: record.time_ns) for each in (own, baseline))
    rows, baseline_rows = (
        fmean(_sums(each, lambda record: record.projected_rows)) for each in (own, baseline)
    )
    p50_ns, p95_ns = np.percentile([record.time_ns for record in records], [50, 95])
    return Row(
        trace,
        budget_bytes,
        policy,
        fault=WRONG if wrong else None,
        error=error,
        held_bytes=max(record.resident_bytes for record in records),
        hits=sum(record.reused_tokens > 0 for record in records) / len(own),
        rows_saved_share=1 - rows / baseline_rows,
        time_ns=None if wrong else median(times_ns),
        verdict=None
        if wrong or policy == "none"
        else judge(np.divide(times_ns, baseline_ns).tolist()),
        flipped_tokens=sum(record.same_next_token is False for record in records),
        working_set_bytes=fmean(each.working_set_bytes for each in described),
        requests=len(own[0].requests),
        evictions=fmean(_sums(own, lambda record: record.evictions)),
        rows_saved=baseline_rows - rows,
        fastest_ns=min(times_ns),
        slowest_ns=max(times_ns),
        request_p50_ns=p50_ns,
        request_p95_ns=p95_ns,
        phases_ns={
            phase: median(each.phases_ns[phase] for each in described)
            for phase in described[0].phases_ns
        },
    )


def _sums(traces: list[TraceRecord], counter: Callable[[RequestRecord], int]) -> list[int]:
    return [sum(map(counter, trace.requests)) for trace in traces]
