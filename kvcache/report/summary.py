"""The four measures and the verdict of one configuration, from a run or from asv's results."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvcache.stats import Pair, Verdict

WRONG = "wrong states"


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
