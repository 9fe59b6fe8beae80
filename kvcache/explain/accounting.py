"""Give every prompt token one cause."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from kvcache.explain.repeats import SeenBlocks, SeenText
from kvcache.explain.results import Causes, GroupCauses, ReuseGaps
from kvcache.index.interface import Layout, Prompt
from kvcache.index.tree import PageTree
from kvcache.replay.reuse import Counts, NeverEvicts
from kvcache.replay.sweep import Replay
from kvcache.tokens import INT64
from kvcache.traces.groups import group_by
from kvcache.traces.trace import Request

_MOST_GROUPS = 100


@dataclass(frozen=True)
class Accounts:
    """For each request, the fields of `Causes`."""

    reused: Counts
    new: Counts
    evicted: Counts
    after_change: Counts
    other_scope: Counts
    page_rounding: Counts

    def total(self, chosen: NDArray[np.bool_] | slice = slice(None)) -> Causes:
        return Causes(**{name: int(each[chosen].sum()) for name, each in vars(self).items()})


def _ids(request: Request, blocks: bool) -> NDArray[np.int64]:
    """All that the request leaves behind. A reply's last token is never fed back."""
    tokens = np.asarray(request.tokens, INT64)
    if blocks or request.reply is None:
        return tokens
    return np.concatenate([tokens, np.asarray(request.reply, INT64)[:-1]])


def _common_prefixes(requests: Sequence[Request], blocks: bool, scoped: bool) -> Counts:
    """For each request, how many of its ids open an earlier one too: pages of one id each."""
    narrow = not blocks and all(_ids(each, blocks).max(initial=0) < 2**32 for each in requests)
    dtype = np.dtype(np.uint32) if narrow else INT64
    index = PageTree(NeverEvicts(sys.maxsize, 1), sys.maxsize, Layout(1, dtype.itemsize), None)
    common = []
    for request in requests:
        ids = _ids(request, blocks).astype(dtype)
        scope = request.scope if scoped else ""
        lease = index.acquire(Prompt(scope, "", ids.tobytes(), len(ids), len(ids), 1))
        index.publish(lease, len(ids))
        index.release(lease)
        common.append(min(lease.reused_tokens, len(request.tokens)))
    return np.array(common, INT64)


def account(replay: Replay, reused: Counts) -> Accounts:
    requests, lengths = replay.trace.requests, replay.lengths
    blocks, id_tokens = bool(replay.trace.block_size), replay.trace.block_size or 1
    in_scope = anywhere = _common_prefixes(requests, blocks, scoped=True)
    if len({each.scope for each in requests}) > 1:
        anywhere = _common_prefixes(requests, blocks, scoped=False)
    tails = sum(len(each.tokens) + (each.reply_length or 0) for each in requests) - in_scope.sum()
    seen = SeenBlocks() if blocks else SeenText(int(tails))
    repeated = np.zeros_like(lengths)
    for number, request in enumerate(requests):
        start, first, count = in_scope[number], anywhere[number], len(request.tokens)
        known = seen.mark(_ids(request, blocks), start, crc32(request.scope.encode()))
        known = known[first - start : count - start]
        repeated[number] = np.count_nonzero(known) * id_tokens
        if len(known) and known[-1]:  # a last block may be partial
            repeated[number] -= max(0, count * id_tokens - request.length)
    ceiling = replay.ceiling
    in_scope, anywhere = (
        np.clip(each * id_tokens, ceiling, lengths) for each in (in_scope, anywhere)
    )
    repeated = repeated.clip(0, lengths - anywhere)
    return Accounts(
        reused=reused,
        new=lengths - anywhere - repeated,
        evicted=ceiling - reused,
        after_change=repeated,
        other_scope=anywhere - in_scope,
        page_rounding=in_scope - ceiling,
    )


def reuse_gaps(replay: Replay, chosen: NDArray[np.bool_] | None = None) -> ReuseGaps | None:
    reuse, requests = replay.reuse, replay.trace.requests
    timed = requests[0].arrival_s is not None
    clock = np.array([each.arrival_s for each in requests]) if timed else np.arange(len(requests))
    pages = reuse.hittable if chosen is None else reuse.hittable * chosen[reuse.user]
    if not pages.any():
        return None
    gaps = (clock[reuse.user] - clock[reuse.earlier])[pages > 0]
    found = np.percentile(gaps, [50, 90, 99], weights=pages[pages > 0], method="inverted_cdf")
    return ReuseGaps("seconds" if timed else "requests", *map(float, found))


def by_group(replay: Replay, accounts: Accounts, field: str) -> list[GroupCauses]:
    """Those with the most tokens, in that order."""
    grouping = group_by(replay.trace.requests, field)
    totals, groups = grouping.sums(replay.lengths), []
    for number in np.argsort(-totals, kind="stable")[:_MOST_GROUPS]:
        own = grouping.numbers == number
        causes, total = accounts.total(own), int(totals[number])
        groups.append(
            GroupCauses(
                field,
                grouping.values[number],
                int(own.sum()),
                total,
                causes.reused / total,
                causes,
                reuse_gaps(replay, own),
            )
        )
    return groups
