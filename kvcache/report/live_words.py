"""A live run in words and rows, for the terminal and the page alike."""

from kvcache.live.results import LiveRun, LiveVerdict, Side
from kvcache.report.sentences import time_with_range
from kvcache.units import format_seconds

NAMES = {"none": "cache defeated", "server": "with the cache"}
HEADINGS = ["", "hit rate", "TTFT p50", "p90", "p99", "total p50", "succeeded"]
_TIMES = ("ttft_p50_s", "ttft_p90_s", "ttft_p99_s", "total_p50_s")
_FAILURES = {
    "error": "got an error",
    "stream_error": "broke off after status 200",
    "timeout": "timed out",
    "short_reply": "got a shorter reply than they asked for",
    "rate_limited": "were turned away with status 429",
}


def _ratio(verdict: LiveVerdict) -> str:
    spread = (
        f"95% interval {verdict.low:.2f} to {verdict.high:.2f}"
        if verdict.low and verdict.high
        else "one round gives no interval"
    )
    return f"{verdict.ratio:.2f} times that without it ({spread}): {verdict.word}"


def headline(run: LiveRun) -> list[str]:
    lines = ["This run was interrupted, so these results are partial."] if run.partial else []
    if run.verdict and run.total_time_verdict:
        lines.append(f"With the cache, mean TTFT is {_ratio(run.verdict)}.")
        lines.append(f"Mean total time is {_ratio(run.total_time_verdict)}.")
    else:
        lines.append(f"There is no verdict, because {', and '.join(run.no_verdict_because)}.")
    defeated, cached = run.results
    if cached.hit_rate is None and cached.requests:
        lines.append(
            "The server reports no cached tokens, so this is unverified: nothing shows that one "
            "side hit and the other missed. SGLang reports them with --enable-cache-report."
        )
    elif run.verified and cached.hit_rate is not None:
        lines.append(
            f"The server reused {cached.hit_rate:.1%} of the prompt tokens, and "
            f"{defeated.hit_rate:.1%} with its cache defeated."
        )
    return lines


def _measured(side: Side) -> list[str]:
    times = [
        format_seconds(time_s) if (time_s := getattr(side, name)) else "none" for name in _TIMES
    ]
    hit_rate = "unknown" if side.hit_rate is None else f"{side.hit_rate:.1%}"
    return [
        f"{NAMES[side.policy]}, measured",
        hit_rate,
        *times,
        f"{side.requests:,} of {side.sent:,}",
    ]


def rows(run: LiveRun) -> list[list[str]]:
    table = []
    for at, side in enumerate(run.results):
        table.append(_measured(side))
        if run.predicted:
            own = run.predicted.results[at]
            times = [time_with_range(own, name) for name in _TIMES]
            table.append([f"{NAMES[side.policy]}, predicted", f"{own.hit_rate:.1%}", *times, ""])
    return table


def checks(run: LiveRun) -> list[str]:
    outputs, client = run.outputs, run.client
    lines = [
        f"Greedy replies differed between a hit and a miss for {outputs.differing} of "
        f"{outputs.compared} prompts."
        if outputs.compared
        else "No greedy reply could be compared between a hit and a miss.",
        f"The client sent requests {format_seconds(client.late_p50_s, 2)} late at the median, "
        f"{format_seconds(client.late_p99_s, 2)} at p99, and "
        f"{format_seconds(client.late_max_s, 2)} at worst.",
    ]
    for side in run.results:
        if side.failures:
            counts = "; ".join(
                f"{count:,} {_FAILURES[fate]}" for fate, count in side.failures.items()
            )
            lines.append(f"These requests were not timed ({NAMES[side.policy]}): {counts}.")
    if (predicted := run.predicted) and predicted.compared:
        lines.append(
            f"Cached tokens differ from the prediction for {predicted.differing:,} of "
            f"{predicted.compared:,} requests."
        )
        lines += [
            f"Request {each.request} had {each.measured:,} cached tokens, and {each.predicted:,} "
            "were predicted."
            for each in predicted.largest[:3]
        ]
    return lines
