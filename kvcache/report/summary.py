"""Pool a run's traces into one row for each trace, budget and policy."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import product
from statistics import fmean, median
from typing import Any

import numpy as np

from kvcache.stats import Verdict, judge


@dataclass(frozen=True)
class Row:
    """Counters are means over seeds, for one pass of the trace."""

    trace: str
    budget_bytes: int
    policy: str
    error: float
    wrong: bool
    flipped_tokens: int | None
    working_set_bytes: float
    held_bytes: int  # the most at any time
    requests: int
    hits: float
    evictions: float
    rows_saved: float
    rows_saved_share: float
    times_ns: tuple[float, float, float]  # median, minimum, maximum
    request_times_ns: tuple[float, float]  # p50, p95
    phases_ns: dict[str, float]
    verdict: Verdict | None  # None for the baseline, and for wrong states

    @property
    def word(self) -> str:
        return self.verdict.word if self.verdict else "wrong states" if self.wrong else "baseline"


def summarise(protocol: dict[str, Any], results: dict[str, Any]) -> list[Row]:
    traces, described = _grouped(results["traces"]), _grouped(results["configurations"])
    rows = []
    for name in product(protocol["traces"], protocol["budgets"], protocol["policies"]):
        own, baseline = traces[name], traces[(*name[:2], "none")]
        records = [record for trace in own for record in trace["requests"]]
        error = max(max(record["error"], record.get("logit_error", 0)) for record in records)
        wrong = not error <= protocol["tolerance"]
        flips = [not record["same_next_token"] for record in records if "logit_error" in record]
        times_ns, baseline_ns = _sums(own, "time_ns"), _sums(baseline, "time_ns")
        ratios = [time_ns / baseline_ns[pair] for pair, time_ns in times_ns.items()]
        baseline_rows = fmean(_sums(baseline, "projected_rows").values())
        rows_saved = baseline_rows - fmean(_sums(own, "projected_rows").values())
        p50_ns, p95_ns = np.percentile([record["time_ns"] for record in records], [50, 95])
        rows.append(
            Row(
                *name,
                error=error,
                wrong=wrong,
                flipped_tokens=sum(flips) if flips else None,
                working_set_bytes=fmean(each["working_set_bytes"] for each in described[name]),
                held_bytes=max(record["resident_bytes"] for record in records),
                requests=len(own[0]["requests"]),
                hits=sum(record["reused_tokens"] > 0 for record in records) / len(own),
                evictions=fmean(_sums(own, "evictions").values()),
                rows_saved=rows_saved,
                rows_saved_share=rows_saved / baseline_rows,
                times_ns=(
                    median(times_ns.values()),
                    min(times_ns.values()),
                    max(times_ns.values()),
                ),
                request_times_ns=(p50_ns, p95_ns),
                phases_ns={
                    phase: median(each["phases_ns"][phase] for each in described[name])
                    for phase in described[name][0]["phases_ns"]
                },
                verdict=None if wrong or name[2] == "none" else judge(ratios),
            )
        )
    return rows


def _grouped(items: list[dict[str, Any]]) -> dict[tuple[str, int, str], list[dict[str, Any]]]:
    groups = defaultdict(list)
    for item in items:
        groups[item["trace"], item["budget"], item["policy"]].append(item)
    return dict(groups)


def _sums(traces: list[dict[str, Any]], counter: str) -> dict[tuple[int, int], int]:
    """A counter's total in each trace, by the seed and round that pair it with `none`."""
    return {
        (trace["seed"], trace["round"]): sum(record[counter] for record in trace["requests"])
        for trace in traces
    }


def headline(words: list[str]) -> str:
    """One sentence from the verdicts of the cached configurations."""
    if not words:
        return "Only plain recomputation ran, so there is nothing to compare."
    sentence = (
        f"Against recomputation, the cache is faster in {words.count('faster')} of {len(words)} "
        f"configurations, slower in {words.count('slower')}, "
        f"and shows no clear difference in {words.count('no clear difference')}."
    )
    wrong = words.count("wrong states")
    return f"{sentence} In {wrong} its states are WRONG." if wrong else sentence
