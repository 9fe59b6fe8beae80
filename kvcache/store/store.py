"""The store: one query path for every policy and every model."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import astuple
from threading import Lock
from typing import Any

import numpy as np

from kvcache.errors import InputError, whole_number
from kvcache.models.counting import CountingModel
from kvcache.models.model import Model
from kvcache.policies.checkpoints import CheckpointPolicy
from kvcache.policies.paged import PagedPolicy
from kvcache.policies.registry import DEFAULT_POLICY, find_policy
from kvcache.store.checkpoints import Checkpoints
from kvcache.store.index import Index
from kvcache.store.info import Info, Log, Totals
from kvcache.store.pages import PageTree
from kvcache.tokens import INT64, TOKEN_BYTES, Tokens, encode


class Store:
    """A prefix KV cache of at most `budget` array bytes, for any number of threads and models."""

    def __init__(self, budget: int, policy: str | type = DEFAULT_POLICY, stride: int = 4) -> None:
        self._budget_bytes = whole_number("budget", budget, 0)
        self._stride = whole_number("stride", stride, 1)
        self._index = self._new_index(find_policy(policy))
        self._lock = Lock()
        self._clock = 0
        self._totals: defaultdict[str, Totals] = defaultdict(Totals)

    def _new_index(self, kind: type) -> Index | None:
        if issubclass(kind, CheckpointPolicy):
            return Checkpoints(kind(), self._budget_bytes, self._stride)
        if issubclass(kind, PagedPolicy):
            return PageTree(kind, self._budget_bytes, self._stride)
        return None

    @property
    def budget(self) -> int:
        return self._budget_bytes

    @property
    def stride(self) -> int:
        return self._stride

    @property
    def resident_bytes(self) -> int:
        with self._lock:
            return self._index.resident_bytes if self._index else 0

    @property
    def repacked_bytes(self) -> int:
        """Bytes copied inside the store, to split a run or to free the end of one."""
        with self._lock:
            return self._index.repacked_bytes if self._index else 0

    def query(
        self, scope: str, model: Model, tokens: Tokens, keep_kv: bool = False
    ) -> tuple[Any, Info]:
        """Serve a prompt. Return the states of the tokens computed, and what happened.

        With `keep_kv`, `info.kv` is a copy of the whole prompt's KV, to go on generating from.
        """
        if not isinstance(scope, str) or not scope:
            raise _bad_scope(scope)
        key = encode(tokens, model.vocab)
        length = len(key) // TOKEN_BYTES
        index = self._index
        reused = evictions = copy_bytes = resident_bytes = 0
        pieces: Any = ()
        if index:
            space = (scope, model.identity)
            # Strictly inside the prompt, so that at least one token is computed.
            last = (length - 1) // self._stride * self._stride
            with self._lock:
                reused, pieces, origin, _ = match = index.lookup(space, key, last)

        # Pieces never change, so the slow part needs no lock. If it fails, nothing has changed.
        workspace = model.join(pieces, reused, length)
        suffix = np.frombuffer(key, INT64, -1, reused * TOKEN_BYTES)
        states, rows, logits = model.forward(suffix, workspace, reused)
        kv = model.cut(workspace, 0, length) if keep_kv else None

        log: Log = []
        with self._lock:
            totals = self._totals[scope]
            if index:
                if reused:
                    copy_bytes = reused * model.bytes_per_token
                    log.append(("hit", scope, origin, 0, reused, copy_bytes))
                # Let go of the pieces first, so that an eviction frees them at once.
                pieces, match = (), (reused, (), origin, match[3])
                try:
                    evictions, copied_tokens = index.commit(
                        space, key, last, match, model, workspace, self._clock, log
                    )
                except BaseException:
                    # Out of memory, or a policy's bug: an empty index is right, half a one is not.
                    index.clear(None)
                    raise
                copy_bytes += copied_tokens * model.bytes_per_token
                resident_bytes = index.resident_bytes
                totals.evictions += evictions
                totals.copy_bytes += copy_bytes
                if reused:
                    totals.hits += 1
                    totals.reused_tokens += reused
            self._clock += 1
            totals.requests += 1
            totals.computed_tokens += length - reused
            totals.projected_rows += rows
        return states, Info(
            reused, length - reused, rows, evictions, copy_bytes, resident_bytes, log, logits, kv
        )

    def replay(self, model: CountingModel, prompts: Iterable[tuple[str, bytes]]) -> list[int]:
        """The tokens that each scope and encoded prompt reuses, and nothing else.

        A sweep serves the same prompts many times, so it checks them once and keeps no totals.
        """
        index, identity, stride = self._index, model.identity, self._stride
        if not index:
            return [0 for _ in prompts]
        reused_tokens = []
        with self._lock:
            for scope, key in prompts:
                space, last = (scope, identity), (len(key) // TOKEN_BYTES - 1) // stride * stride
                match = index.lookup(space, key, last)
                index.commit(space, key, last, match, model, None, self._clock, [])
                self._clock += 1
                reused_tokens.append(match[0])
        return reused_tokens

    def instrument(self, timed: Callable[[str, Any], Any]) -> None:
        """Replace the steps of this one store with `timed(phase, step)`."""
        if index := self._index:
            steps = {"lookup": "lookup", "commit": "admission", "evict": "eviction"}
            vars(index).update(
                {step: timed(phase, getattr(index, step)) for step, phase in steps.items()}
            )
        # What is left of a query checks the tokens, names the scope and the model, and counts.
        vars(self)["query"] = timed("identity", self.query)

    def clear(self, scope: str | None = None) -> None:
        """Drop what one scope, or every scope, has stored. The totals keep counting."""
        if scope is not None and (not isinstance(scope, str) or not scope):
            raise _bad_scope(scope)
        with self._lock:
            if self._index:
                self._index.clear(scope)

    def totals(self, scope: str | None = None) -> Totals:
        """Counters since the store was made, for one scope or for all."""
        with self._lock:
            chosen = self._totals.values() if scope is None else [self._totals.get(scope, Totals())]
            totals = Totals(*map(sum, zip(*map(astuple, chosen), strict=True)))
            if index := self._index:
                totals.resident_bytes = (
                    index.resident_bytes if scope is None else index.bytes_in(scope)
                )
        return totals

    @property
    def scopes(self) -> list[str]:
        """Every scope that has made a request."""
        with self._lock:
            return list(self._totals)


def _bad_scope(scope: object) -> InputError:
    return InputError(f"scope must be a string that is not empty, not {scope!r}")
