"""Decide what counts as worse."""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from asvtools.gate.commits import Built
from asvtools.hooks.migration import present_name
from kvcache.measure.turns import time_ratio
from kvcache.stats import judge

# +1 where more is better. The states' error is not here: above its tolerance a benchmark breaks.
COUNTERS = {
    "track_hits": +1,
    "track_hit_rate": +1,
    "track_misses": -1,
    "track_projected_rows": -1,
    "track_computed_tokens": -1,
    "track_evictions": -1,
    "track_copy_bytes": -1,
    "track_resident_bytes": -1,
    "track_predicted_ttft_p50": -1,
    "track_predicted_ttft_p90": -1,
    "track_prediction_error": -1,
    "track_max_error": 0,
}
_PRICE_OF_REUSE = ("track_copy_bytes", "track_resident_bytes")
_SIGNS_OF_REUSE = ("track_hits", "track_projected_rows")
# Two processes with the same code differ by a few percent, from memory layout alone.
SLOWER_BEYOND = 1.06
_PROCESS_PAIRS, _TURNS = 10, 7


class Finding(NamedTuple):
    failed: bool
    what: str
    change: str
    verdict: str


Rows = list[dict[str, Any]]


def check_counters(base: Built, head: Built) -> list[Finding]:
    def count(built: Built) -> Rows:
        with built.worker() as worker:
            return list(worker.ask("count", built.suite, list(COUNTERS)))

    with ThreadPoolExecutor(2) as pool:
        return list(compare_counters(*pool.map(count, (base, head))))


def compare_counters(base_rows: Rows, head_rows: Rows) -> Iterator[Finding]:
    base, head = (
        {
            (present_name(row["name"], row["params"].partition(",")[0]), row["params"]): row
            for row in rows
        }
        for rows in (base_rows, head_rows)
    )

    def gain(name: str, params: str) -> float:
        values: list[Any] = [side.get((name, params), {}).get("value") for side in (base, head)]
        if not all(isinstance(value, (int, float)) for value in values):
            return 0
        return float(COUNTERS.get(name.rpartition(".")[2], 0) * (values[1] - values[0]))

    names_now, unchanged = {name for name, _ in head}, 0
    for name, params in base | head:
        what = f"{name}({params})"
        owner, _, method = name.rpartition(".")
        old, new = (side.get((name, params), {"value": "absent"}) for side in (base, head))
        ran_before = not isinstance(old["value"], str)
        if new["value"] == "absent" and name in names_now and method not in COUNTERS:
            continue  # it runs once, and its first parameters changed
        if isinstance(new["value"], str):
            if ran_before or new["value"].startswith("broke"):
                yield Finding(True, what, new["value"], "does not run")
        elif ran_before and old["version"] != new["version"]:
            yield Finding(False, name, "a new version", "not compared")
        elif not gain(name, params):
            unchanged += ran_before and method in COUNTERS
        else:
            change = f"{old['value']:.10g} to {new['value']:.10g}"
            if gain(name, params) > 0:
                yield Finding(False, what, change, "better")
            elif method in _PRICE_OF_REUSE and any(
                gain(f"{owner}.{sign}", params) > 0 for sign in _SIGNS_OF_REUSE
            ):
                yield Finding(False, what, change, "comes with more reuse")
            else:
                yield Finding(True, what, change, "worse")
    yield Finding(False, f"{unchanged:,} counters", "", "unchanged")


def check_times(base: Built, head: Built) -> list[Finding]:
    """Both commits run at once and take turns, so that noise meets both alike.

    The times are the commits' own, not ratios to `none`, so a slower forward pass shows.
    """
    ratios = defaultdict(list)
    for _ in range(_PROCESS_PAIRS):
        with base.worker() as old, head.worker() as new:
            # The same benchmark code on both sides.
            known, still_known = old.ask("prepare", head.suite), new.ask("prepare", head.suite)
            for work in (each for each in known if each in still_known):
                time_new, time_old = (partial(worker.ask, "time", work) for worker in (new, old))
                ratios[work].append(time_ratio(time_new, time_old, duration_s=0, rounds=_TURNS))
    lost = [work for work in known if work not in still_known]
    findings = [Finding(True, f"time: {work}", "skipped", "does not run") for work in lost]
    for work, each in ratios.items():
        verdict = judge(each)
        slower = verdict.low > SLOWER_BEYOND
        word = (
            "slower" if slower else "faster" if verdict.high < 1 / SLOWER_BEYOND else "within noise"
        )
        findings.append(Finding(slower, f"time: {work}", f"× {verdict}", word))
    return findings
