"""The one way to compare timings on a machine whose speed drifts: in turns.

The benchmarks also use this file on commits that lack it, so it imports nothing of kvcache.
"""

from collections.abc import Callable, Iterable, Mapping
from operator import truediv
from random import Random
from statistics import median
from time import perf_counter
from typing import TypeVar

Name = TypeVar("Name")


def turn_order(names: Iterable[Name], round_index: int) -> list[Name]:
    """A seeded shuffle, reversed in the next round, so that none goes first more often."""
    order = list(names)
    Random(round_index // 2).shuffle(order)
    return order[::-1] if round_index % 2 else order


def in_turns(
    timers: Mapping[Name, Callable[[], float]], rounds: int, duration_s: float = 0, warmups: int = 1
) -> dict[Name, list[float]]:
    """What each timer returns in each round, for at least `rounds` rounds and `duration_s`."""
    for _ in range(warmups):
        for timer in timers.values():
            timer()
    times: dict[Name, list[float]] = {name: [] for name in timers}
    # Made beforehand, since seeding a shuffle would cool the caches between two short timings.
    orders = [turn_order(timers, index) for index in range(max(rounds + rounds % 2, 16))]
    deadline_s, done = perf_counter() + duration_s, 0
    while done < rounds or perf_counter() < deadline_s:
        for name in orders[done % len(orders)]:
            times[name].append(timers[name]())
        done += 1
    return times


def time_ratio(
    measured: Callable[[], float],
    baseline: Callable[[], float],
    duration_s: float = 0.03,
    rounds: int = 5,
) -> float:
    """The median ratio of the times that two functions return."""
    times = in_turns({"measured": measured, "baseline": baseline}, rounds, duration_s)
    return float(median(map(truediv, times["measured"], times["baseline"])))
