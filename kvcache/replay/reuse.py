"""One pass over a trace that says which request reuses which pages of which earlier one.

The ceiling, and the hits of LRU, FIFO and the optimum at any budget, all follow from it.
"""

import sys
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from kvcache.index.interface import Layout, Prompt
from kvcache.index.node import Node
from kvcache.index.tree import PageTree
from kvcache.policies.paged import PagedPolicy
from kvcache.policies.view import Run
from kvcache.replay.fifo import Fifo

Counts = NDArray[np.int64]


class NeverEvicts(PagedPolicy):
    def offer(self, run: Run) -> None:
        pass


class Reuse:
    """A *link* says that the request `user` used some pages that `earlier` had used last.

    Links are in the order of their users, and each user's are deepest first.
    """

    def __init__(self, prompts: Sequence[Prompt], layout: Layout) -> None:
        stride = layout.stride
        index = PageTree(NeverEvicts(sys.maxsize, stride), sys.maxsize, layout, None)
        links: list[int] = []
        self._stride = stride
        self._tips: list[Node | None] = []
        for number, prompt in enumerate(prompts):
            if prompt.reusable < prompt.storable:  # pages that a reply repeats are refreshed too
                prompt = replace(prompt, reusable=prompt.storable)
            match = index.match(prompt)
            path: list[Node] = match.entries  # type: ignore[assignment]
            stop = match.tokens
            for node in reversed(path):
                if node is path[0] or node.parent.last_used != node.last_used:  # type: ignore[union-attr]
                    links += number, node.last_used, node.start, stop
                    stop = node.start
            lease = index.acquire(prompt, match)
            index.publish(lease, prompt.storable)
            self._tips.append(lease.tip)  # type: ignore[arg-type]
            index.release(lease)
        self.user, self.earlier, start, stop_tokens = np.array(links, np.int64).reshape(-1, 4).T
        self.start, self.pages = start // stride, (stop_tokens - start) // stride
        self.stored = np.array([prompt.storable for prompt in prompts]) // stride
        self.working_set_pages = int(self.stored.sum() - self.pages.sum())
        self._reusable = np.array([prompt.reusable for prompt in prompts]) // stride
        self.hittable = np.clip(self._reusable[self.user] - self.start, 0, self.pages)

    def _by_request(self, pages_hit: Counts) -> Counts:
        pages_hit = np.minimum(pages_hit, self.hittable)
        return np.bincount(self.user, pages_hit, len(self.stored)).astype(np.int64)

    def ceiling_pages(self) -> Counts:
        """For each request, as in the methods below."""
        return self._by_request(self.pages)

    @cached_property
    def _pages_ahead(self) -> Counts:
        """For each link, the pages that LRU ranks above its first: Mattson's stack distance.

        They are the pages of the requests in between, less those that were used again since.
        """
        stored_before = np.concatenate([[0], np.cumsum(self.stored)])
        between = stored_before[self.user] - stored_before[self.earlier + 1]
        ahead: Counts = between - _earlier_sums_above(self.earlier, self.pages)
        return ahead

    def lru_pages(self, room_pages: int) -> Counts:
        room_pages = min(room_pages, self.working_set_pages)
        return self._by_request(np.clip(room_pages - self._pages_ahead, 0, self.pages))

    @cached_property
    def _fifo(self) -> Fifo:
        return Fifo(self._tips, self._stride)

    def fifo_pages(self, room_pages: int) -> Counts:
        return np.array(self._fifo.pages_held(room_pages)).clip(0, self._reusable)

    @cached_property
    def _pages_needed_at_once(self) -> int:
        changes = np.zeros(len(self.stored), np.int64)
        np.add.at(changes, self.earlier, self.hittable)
        np.subtract.at(changes, self.user, self.hittable)
        return int(changes.cumsum().max())

    def optimal_pages(self, room_pages: int) -> Counts:
        """Belady's optimum, as interval scheduling: a hit needs a slot from one use to the next.

        In the order that they end, links take the slots that fell free last before they begin.
        """
        if room_pages >= self._pages_needed_at_once:
            return self.ceiling_pages()
        order = np.lexsort((self.start, self.user))
        columns = (each[order].tolist() for each in (self.user, self.earlier, self.hittable))
        free_since, slots, granted = [-1], [room_pages], []
        for user, earlier, wanted in zip(*columns, strict=True):
            group = bisect_right(free_since, earlier)
            lacking = wanted
            while group and lacking:
                group -= 1
                if slots[group] > lacking:
                    slots[group] -= lacking
                    lacking = 0
                else:
                    lacking -= slots.pop(group)
                    del free_since[group]
            granted.append(wanted - lacking)
            if wanted > lacking:
                free_since.append(user)
                slots.append(wanted - lacking)
        pages_hit = np.empty_like(self.pages)
        pages_hit[order] = granted
        return self._by_request(pages_hit)


def _earlier_sums_above(keys: Counts, weights: Counts) -> Counts:
    """For each item, the total weight of the items before it that have a greater key.

    It is a stable radix sort from the top bit down. Each such pair is counted at the one bit where
    the two keys first differ.
    """
    sums, order = np.zeros_like(weights), np.arange(len(keys))
    for bit in reversed(range(int(keys.max(initial=0)).bit_length())):
        heads = keys[order] >> bit
        is_set = heads & 1
        counted = weights[order] * is_set
        before = counted.cumsum() - counted
        opens_group = np.diff(heads >> 1, prepend=-1) != 0
        sums[order] += (before - np.maximum.accumulate(before * opens_group)) * (1 - is_set)
        order = order[np.argsort(heads, kind="stable")]
    return sums
