"""The four measures and the verdict of one configuration, from a run or from asv's results."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvcache.stats import LEAST_DIFFERENCE, Pair, Verdict

WRONG, SAME = "wrong states", "about the same"


@dataclass(frozen=True)
class Summary:
    """Pooled over seeds, for one pass of the trace. A measure that was not taken is None."""

    trace: str
    budget_bytes: int
    policy: str
    fault: str | None  # why there is no time to report
    error: float | None
    held_bytes: float | None
    hits: float | None
    rows_saved_share: float | None
    times: Pair | None  # those that the ratio to `none` came from
    verdict: Verdict | None  # None for the baseline too

    @property
    def word(self) -> str:
        if self.fault:
            return self.fault
        return (
            self.verdict.word
            if self.verdict
            else "baseline"
            if self.policy == "none"
            else "not timed"
        )


def headline(summaries: Sequence[Summary]) -> str:
    """One sentence from the verdicts of the cached configurations."""
    words = [each.word for each in summaries if each.policy != "none"]
    if not words:
        return "Only plain recomputation ran, so there is nothing to compare."
    sentence = (
        f"Against recomputation, the cache is faster in {words.count('faster')} of {len(words)} "
        f"configurations, slower in {words.count('slower')}, "
        f"and shows no clear difference in {words.count('no clear difference')}."
    )
    wrong = words.count(WRONG)
    return f"{sentence} In {wrong} its states are WRONG." if wrong else sentence


def change(ratio: float, less: str = "shorter", more: str = "longer") -> str:
    """What a time is, against the one that it was divided by."""
    if abs(ratio - 1) < LEAST_DIFFERENCE:
        return SAME
    times, word = max(ratio, 1 / ratio), less if ratio < 1 else more
    if times < 1.5:
        return f"{abs(ratio - 1):.0%} {word}"
    return f"{times:,.{1 if times < 10 else 0}f} times {word}"
