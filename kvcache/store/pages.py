"""A radix tree over runs of pages. A request costs a step for each branch, not for each page."""

from collections.abc import Iterator
from typing import Any

from kvcache.models.model import Model
from kvcache.policies.paged import PagedPolicy, Query, Run
from kvcache.store.index import Match, Space
from kvcache.store.info import Log
from kvcache.store.pieces import Pieces, cut_pieces
from kvcache.tokens import TOKEN_BYTES, equal_pages


class PageTree:
    def __init__(self, policy: type[PagedPolicy], budget_bytes: int, stride: int) -> None:
        self.resident_bytes = self.repacked_bytes = 0
        self._policy = policy(budget_bytes, stride)
        self._observes = policy.observe is not PagedPolicy.observe
        self._budget_bytes = budget_bytes
        self._stride = stride
        self._page_key_bytes = stride * TOKEN_BYTES
        self._roots: dict[Space, dict[bytes, Run]] = {}
        self._changes = 0

    def lookup(self, space: Space, key: bytes, last: int) -> Match:
        path: list[Run] = []
        arrays: list[Any] = []
        matched = origin = 0
        children = self._roots.get(space)
        while children and matched < last:
            offset = matched * TOKEN_BYTES
            run = children.get(key[offset : offset + self._page_key_bytes])
            if run is None:
                break
            path.append(run)
            origin = run.admitted_at
            matched = run.stop if run.stop < last else last
            if not key.startswith(run.key, offset):
                pages = (matched - run.start) // self._stride
                pages = equal_pages(run.key, key, offset, pages, self._page_key_bytes)
                matched = run.start + pages * self._stride
            if matched < run.stop:
                if run.pieces:
                    arrays += run.pieces.up_to(matched)
                break
            if run.pieces:
                arrays += run.pieces.arrays
            children = run.children
        return matched, arrays, origin, (path, self._changes)

    def commit(
        self,
        space: Space,
        key: bytes,
        last: int,
        match: Match,
        model: Model,
        workspace: Any,
        now: int,
        log: Log,
    ) -> tuple[int, int]:
        if not last:
            return 0, 0
        matched, _, _, (path, changes) = match
        if changes != self._changes:
            matched, _, _, (path, _) = self.lookup(space, key, last)
        self._changes += 1
        policy, bytes_per_token = self._policy, model.bytes_per_token
        tip = None
        if path:
            tip = path[-1]
            if matched < tip.stop:
                tip = path[-1] = self._split(tip, matched)
        if self._observes:
            policy.observe(Query(now, space, key, last, bytes_per_token, path))
        for run in path:
            run.last_used = now
            run.hits += 1

        # A prompt too large for the budget keeps its head.
        stop = self._budget_bytes // bytes_per_token
        stop = last if last <= stop else stop - stop % self._stride
        evictions, stored = 0, matched
        run = None
        if stop > matched:
            run_key = key[matched * TOKEN_BYTES : stop * TOKEN_BYTES]
            run = Run(space, tip, run_key, matched, stop, bytes_per_token, now)
        if run and policy.admit(run):
            evictions = self._insert(run, log)
            stored = run.stop
            if stored > matched:
                # Copied last, so that the arrays fit the budget at every moment.
                if trim := model.trim:
                    arrays = cut_pieces(model.cut, workspace, matched, stored)
                    run.pieces = Pieces(arrays, matched, stored, trim)
                size_bytes = (stored - matched) * bytes_per_token
                log.append(("admit", space[0], now, matched, stored, size_bytes))
        elif tip and not tip.children:
            policy.offer(tip)
        if stored < last:
            log.append(("skip", space[0], now, stored, last, (last - stored) * bytes_per_token))
        return evictions, stored - matched

    def _siblings(self, run: Run) -> dict[bytes, Run]:
        parent = run.parent
        if parent is None:
            return self._roots.setdefault(run.space, {})
        if parent.children is None:
            parent.children = {}
        return parent.children

    def _split(self, tail: Run, position: int) -> Run:
        """Give the tokens before `position` a run of their own. The tail stays queued as it is."""
        start, page_bytes = tail.start, self._page_key_bytes
        offset = (position - start) * TOKEN_BYTES
        head = Run(
            tail.space,
            tail.parent,
            tail.key[:offset],
            start,
            position,
            tail.bytes_per_token,
            tail.admitted_at,
        )
        head.last_used, head.hits, head.note = tail.last_used, tail.hits, tail.note
        if tail.pieces:
            head.pieces = self._repack(tail, start, position)
            tail.pieces = self._repack(tail, position, tail.stop)
        self._siblings(head)[head.key[:page_bytes]] = head
        tail.key = tail.key[offset : (tail.stop - start) * TOKEN_BYTES]
        tail.parent, tail.start = head, position
        head.children = {tail.key[:page_bytes]: tail}
        return head

    def _repack(self, run: Run, start: int, stop: int) -> Any:
        pieces, copied_tokens = run.pieces.part(start, stop)
        self.repacked_bytes += copied_tokens * run.bytes_per_token
        return pieces

    def _insert(self, run: Run, log: Log) -> int:
        """Attach a run that has no arrays yet, and make room for it. It may come out shorter."""
        self._siblings(run)[run.key[: self._page_key_bytes]] = run
        if run.parent:
            run.parent.ticket = 0
        self.resident_bytes += (run.stop - run.start) * run.bytes_per_token
        competes = self._policy.newcomers_compete
        if competes:
            self._policy.offer(run)
        evictions = self.evict(run, log) if self.resident_bytes > self._budget_bytes else 0
        if not competes:
            self._policy.offer(run)
        return evictions

    def evict(self, newcomer: Run, log: Log) -> int:
        policy, stride = self._policy, self._stride
        evictions = 0
        while (excess_bytes := self.resident_bytes - self._budget_bytes) > 0:
            run, floor = policy.victim()
            stop = run.stop
            if run.children or not run.start <= floor < stop or floor % stride:
                raise ValueError(
                    f"{type(policy).__name__}.victim must return a branch end and a boundary in it"
                )
            # Floor division of a negative number rounds the pages needed up.
            start = stop + -excess_bytes // (stride * run.bytes_per_token) * stride
            if start < floor:
                start = floor
            size_bytes = (stop - start) * run.bytes_per_token
            if run is not newcomer:
                evictions += (stop - start) // stride
                log.append(("evict", run.space[0], run.admitted_at, start, stop, size_bytes))
            policy.evicted(run, start)
            self.resident_bytes -= size_bytes
            if start > run.start:
                self._shorten(run, start)
            else:
                self._remove(run)
        return evictions

    def _shorten(self, run: Run, stop: int) -> None:
        if run.pieces:
            run.pieces = self._repack(run, run.start, stop)
        run.stop = stop
        # Cutting the key at every eviction would cost the run's length each time.
        if len(run.key) > 2 * (key_bytes := (stop - run.start) * TOKEN_BYTES):
            run.key = run.key[:key_bytes]
        self._policy.offer(run)

    def _remove(self, run: Run) -> None:
        parent, siblings = run.parent, self._siblings(run)
        del siblings[run.key[: self._page_key_bytes]]
        _release(run)
        if siblings:
            return
        if parent:
            parent.children = None
            self._policy.offer(parent)
        else:
            del self._roots[run.space]

    def _runs(self, space: Space) -> Iterator[Run]:
        pending = list(self._roots[space].values())
        while pending:
            run = pending.pop()
            if run.children:
                pending += run.children.values()
            yield run

    def clear(self, scope: str | None) -> None:
        self._changes += 1
        for space in [space for space in self._roots if scope in (None, space[0])]:
            for run in self._runs(space):
                if scope:
                    self._policy.evicted(run, run.start)
                self.resident_bytes -= run.size_bytes
                _release(run)
            del self._roots[space]
        if scope:
            self._policy.forget(scope)
        else:
            self.resident_bytes = 0
            self._policy = type(self._policy)(self._budget_bytes, self._stride)

    def bytes_in(self, scope: str) -> int:
        spaces = [space for space in self._roots if space[0] == scope]
        return sum(run.size_bytes for space in spaces for run in self._runs(space))


def _release(run: Run) -> None:
    """Free what a run holds now, though a queue may keep the empty run for a while."""
    run.parent = run.children = run.pieces = None
    run.key, run.stop, run.ticket = b"", run.start, 0
