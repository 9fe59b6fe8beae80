"""Split a replay's hits by the fields of its requests."""

from collections.abc import Mapping, Sequence

import numpy as np

from kvcache.replay.results import Group, HitRate, Logged
from kvcache.replay.reuse import Counts
from kvcache.replay.sweep import Replay
from kvcache.traces.groups import group_by


def groups_of(replay: Replay, fields: Sequence[str], hits: Mapping[HitRate, Counts]) -> list[Group]:
    """For each field, the groups with the most tokens first."""
    return [group for field in fields for group in _by(replay, field, hits)]


def _by(replay: Replay, field: str, hits: Mapping[HitRate, Counts]) -> list[Group]:
    counted = slice(replay.warmup_requests, None)
    grouping = group_by(replay.trace.requests[counted], field)

    def sums(by_request: Counts) -> list[int]:
        return list(grouping.sums(by_request[counted]).tolist())

    requests, totals = sums(np.ones_like(replay.lengths)), sums(replay.lengths)
    ceilings, hit_tokens = sums(replay.ceiling), {row: sums(each) for row, each in hits.items()}
    groups = [
        Group(
            field,
            value,
            requests[at],
            totals[at],
            ceilings[at] / totals[at],
            [
                HitRate(
                    row.policy,
                    row.budget_bytes,
                    hit[at],
                    totals[at],
                    hit[at] / totals[at],
                    row.budget,
                )
                for row, hit in hit_tokens.items()
            ],
        )
        for at, value in enumerate(grouping.values)
    ]
    return sorted(groups, key=lambda group: -group.total_tokens)


def logged_counts(replay: Replay) -> Logged | None:
    requests = replay.trace.requests
    counted = range(replay.warmup_requests, len(requests))
    known = [index for index in counted if requests[index].logged_cached_tokens is not None]
    if not known:
        return None
    cached = sum(requests[index].logged_cached_tokens or 0 for index in known)
    total = sum(requests[index].logged_length or requests[index].length for index in known)
    ceiling = replay.ceiling[known].sum() / replay.lengths[known].sum()
    return Logged(len(known), cached, total, cached / total, float(ceiling))
