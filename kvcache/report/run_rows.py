"""Pool a run's traces into one row for each trace, budget and policy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, product
from statistics import fmean, median
from typing import TypeVar

import numpy as np

from kvcache.archive.read import Archive
from kvcache.archive.schema import Asked, Configuration, RequestRecord, TraceRecord
from kvcache.report.summary import WRONG, Summary
from kvcache.stats import Pair, judge, typical_pair

Record = TypeVar("Record", bound=Configuration)


@dataclass(frozen=True)
class Row(Summary):
    """What only a verified run knows. `held_bytes` is the most at any time."""

    flipped_tokens: int
    working_set_bytes: float
    is_short_of_memory: bool  # not just full: the budget cost it reuse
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
    pairs = list(map(Pair, times_ns, baseline_ns))
    times = Pair(median(times_ns), median(times_ns)) if policy == "none" else typical_pair(pairs)
    working_set_bytes = fmean(each.working_set_bytes for each in described)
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
        times=None if wrong else times,
        verdict=None if wrong or policy == "none" else judge([pair.ratio for pair in pairs]),
        flipped_tokens=sum(record.same_next_token is False for record in records),
        working_set_bytes=working_set_bytes,
        is_short_of_memory=working_set_bytes > budget_bytes and _lost_reuse(archive, own[0]),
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


def prompts_of(archive: Archive, seed: int, trace: str) -> list[Asked]:
    listed = archive.results.prompts
    return next(each.requests for each in listed if (each.seed, each.trace) == (seed, trace))


def _lost_reuse(archive: Archive, trace: TraceRecord) -> bool:
    """Whether a request recomputed a prefix that the policy had once wanted to store."""
    stride = archive.manifest.protocol.stride
    in_pages = archive.manifest.policies[trace.policy].stores == "pages"
    prompts = prompts_of(archive, trace.seed, trace.trace)
    wanted: set[int] = set()
    for record, prompt in zip(trace.requests, prompts, strict=True):
        starts = range(0, len(prompt.tokens) - stride + 1, stride)
        pages = (hash(tuple(prompt.tokens[start : start + stride])) for start in starts)
        # Item n names the first n pages.
        names = list(accumulate(pages, lambda *both: hash(both), initial=hash(prompt.scope)))
        usable = (len(prompt.tokens) - 1) // stride
        if wanted.intersection(names[record.reused_tokens // stride + 1 : usable + 1]):
            return True
        for event in record.events:
            if event.kind in ("admit", "skip"):
                last = event.stop // stride
                wanted.update(names[event.start // stride + 1 if in_pages else last : last + 1])
    return False


def _sums(traces: list[TraceRecord], counter: Callable[[RequestRecord], int]) -> list[int]:
    return [sum(map(counter, trace.requests)) for trace in traces]
