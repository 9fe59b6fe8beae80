"""Which budgets to try, and the least one that reaches a goal."""

from bisect import bisect_left
from collections.abc import Callable, Mapping

_DEFAULT_BUDGETS = 11
_TOP_SHARE = 0.99  # of the ceiling
_STEPS_A_DOUBLING = 16


def powers_of_two(page_bytes: int, working_set_bytes: int) -> list[int]:
    """From the first that holds a page to the first that holds the working set."""
    first, last = ((max(size, page_bytes) - 1).bit_length() for size in (0, working_set_bytes))
    return [2**power for power in range(first, last + 1)]


def where_it_rises(hit_tokens: Mapping[int, int], ceiling_tokens: int) -> list[int]:
    """Of LRU's curve, the few budgets that show most of its rise, up to where it levels off."""
    budgets = sorted(hit_tokens)
    if ceiling_tokens:
        levelled = [each for each in budgets if hit_tokens[each] >= _TOP_SHARE * ceiling_tokens]
        budgets = budgets[: budgets.index(levelled[0]) + 1] if levelled else budgets

    def rise_around(index: int) -> int:
        return hit_tokens[budgets[index + 1]] - hit_tokens[budgets[max(index - 1, 0)]]

    while len(budgets) > _DEFAULT_BUDGETS:
        del budgets[min(range(len(budgets) - 1), key=rise_around)]
    return budgets


def _step_bytes(step: int) -> int:
    doublings, part = divmod(step, _STEPS_A_DOUBLING)
    return -(-((_STEPS_A_DOUBLING + part) << doublings) // _STEPS_A_DOUBLING)


def least_reaching(
    reaches: Callable[[int], bool], tried: Mapping[int, bool], most_bytes: int
) -> int | None:
    """The least budget that reaches a goal, on one ladder of steps 3 to 6% apart for all policies.

    `tried` narrows the search. A policy's curve may dip, so the result is always one that was run.
    """
    steps = range(_STEPS_A_DOUBLING * (most_bytes.bit_length() + 1))
    enough = min((size for size, reached in tried.items() if reached), default=most_bytes)
    short = max((size for size, reached in tried.items() if size < enough), default=0)
    low = bisect_left(steps, short + 1, key=_step_bytes)
    high = bisect_left(steps, enough, key=_step_bytes)
    found = bisect_left(
        steps, True, low, max(low, high), key=lambda step: reaches(_step_bytes(step))
    )
    if found < high:
        return _step_bytes(found)
    return enough if tried.get(enough) or reaches(enough) else None
