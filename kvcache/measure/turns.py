"""Compare two timings on a machine whose speed drifts."""

from collections.abc import Callable
from statistics import median
from time import perf_counter


def time_ratio(
    measured: Callable[[], float], baseline: Callable[[], float], duration_s: float = 0.03
) -> float:
    """The median ratio of the times that two functions return, called in turn.

    They take turns to go first, for at least five pairs and `duration_s`, after one warm-up pair.
    """
    measured()
    baseline()
    ratios: list[float] = []
    deadline_s = perf_counter() + duration_s
    while len(ratios) < 5 or perf_counter() < deadline_s:
        if len(ratios) % 2:
            baseline_time = baseline()
            ratios.append(measured() / baseline_time)
        else:
            ratios.append(measured() / baseline())
    return median(ratios)
