"""Faster, slower, or no clear difference: a 95% interval for a ratio of paired times.

The benchmarks also use this file on commits that lack it, so it imports nothing of kvcache.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean, variance

# The 97.5th percentile of Student's t, for 1 to 10 degrees of freedom.
_T_975 = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)
_TRIMMED_SHARE = 0.2
# Memory layout alone moves a time by about this share, however many rounds agree on it.
LEAST_DIFFERENCE = 0.02


@dataclass(frozen=True)
class Pair:
    """Two times that were taken in turn."""

    time_ns: float
    baseline_ns: float

    @property
    def ratio(self) -> float:
        return self.time_ns / self.baseline_ns


@dataclass(frozen=True)
class Verdict:
    ratio: float
    low: float
    high: float

    @property
    def word(self) -> str:
        if self.high < 1 and self.ratio <= 1 - LEAST_DIFFERENCE:
            return "faster"
        if self.low > 1 and self.ratio >= 1 + LEAST_DIFFERENCE:
            return "slower"
        return "no clear difference"

    @property
    def interval(self) -> str:
        return "one pair" if math.isinf(self.high) else f"{self.low:.2f} to {self.high:.2f}"

    def __str__(self) -> str:
        return f"{self.ratio:.2f} ({self.interval})"


def judge(ratios: Sequence[float]) -> Verdict:
    """Tukey and McLaughlin's interval for the trimmed mean of the log ratios.

    Trimming keeps one stalled trace from hiding, or faking, a difference.
    """
    logs = sorted(map(math.log, ratios))
    trimmed = int(len(logs) * _TRIMMED_SHARE)
    kept = logs[trimmed : len(logs) - trimmed]
    centre = fmean(kept)
    if len(kept) < 2:
        return Verdict(math.exp(centre), 0.0, math.inf)
    winsorised = [kept[0]] * trimmed + kept + [kept[-1]] * trimmed
    spread = variance(winsorised) * (len(logs) - 1) / (len(kept) * (len(kept) - 1))
    margin = _t_975(len(kept) - 1) * math.sqrt(spread)
    return Verdict(math.exp(centre), math.exp(centre - margin), math.exp(centre + margin))


def typical_pair(pairs: Sequence[Pair]) -> Pair:
    """The geometric means of the pairs that `judge` keeps, so that their ratio is its ratio."""
    trimmed = int(len(pairs) * _TRIMMED_SHARE)
    kept = sorted(pairs, key=lambda pair: pair.ratio)[trimmed : len(pairs) - trimmed]
    return Pair(
        geometric_mean(pair.time_ns for pair in kept),
        geometric_mean(pair.baseline_ns for pair in kept),
    )


def _t_975(freedom: int) -> float:
    if freedom <= len(_T_975):
        return _T_975[freedom - 1]
    return 1.96 + 2.372 / freedom + 2.823 / freedom**2  # Fisher's series, good to 0.002 here
