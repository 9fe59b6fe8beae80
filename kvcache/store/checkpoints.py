"""An index of whole prefixes, each with its own copy of the KV, evicted least recently used."""

from collections import OrderedDict
from typing import Any

from kvcache.models.model import Model
from kvcache.policies.checkpoints import CheckpointPolicy
from kvcache.store.index import NO_MATCH, Match, Space
from kvcache.store.info import Log
from kvcache.tokens import TOKEN_BYTES


class Checkpoints:
    def __init__(self, policy: CheckpointPolicy, budget_bytes: int, stride: int) -> None:
        self.resident_bytes = self.repacked_bytes = 0
        self._policy = policy
        self._budget_bytes = budget_bytes
        self._stride = stride
        # (space, prefix) -> (piece, origin, tokens, bytes), oldest first
        self._entries: OrderedDict[tuple[Space, bytes], tuple[Any, int, int, int]] = OrderedDict()
        # A lookup hashes only prefixes of a stored length, not one for every boundary.
        self._count_by_length: dict[int, int] = {}

    def lookup(self, space: Space, key: bytes, last: int) -> Match:
        while last:
            if self._count_by_length.get(last):
                name = (space, key[: last * TOKEN_BYTES])
                entry = self._entries.get(name)
                if entry:
                    return last, entry[:1], entry[1], name
            last -= self._stride
        return NO_MATCH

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
        entries = self._entries
        reused, _, _, found = match
        if reused and found in entries:
            entries.move_to_end(found)
        if reused == last:
            return 0, 0
        evictions = copied_tokens = 0
        counts = self._count_by_length
        for stop in self._policy.boundaries(reused, last, self._stride):
            size_bytes = stop * model.bytes_per_token
            allowed_bytes = self._budget_bytes - size_bytes
            if allowed_bytes < 0:
                log.append(("skip", space[0], now, 0, stop, size_bytes))
                break  # the rest are longer still
            name = (space, key[: stop * TOKEN_BYTES])
            if name in entries:  # another thread stored it during the forward pass
                continue
            if self.resident_bytes > allowed_bytes:
                evictions += self.evict(allowed_bytes, log)
            entries[name] = (model.cut(workspace, 0, stop), now, stop, size_bytes)
            counts[stop] = counts.get(stop, 0) + 1
            self.resident_bytes += size_bytes
            copied_tokens += stop
            log.append(("admit", space[0], now, 0, stop, size_bytes))
        return evictions, copied_tokens

    def evict(self, allowed_bytes: int, log: Log) -> int:
        evictions = 0
        while self.resident_bytes > allowed_bytes:
            name, (_, origin, length, size_bytes) = self._entries.popitem(False)
            self._count_by_length[length] -= 1
            self.resident_bytes -= size_bytes
            evictions += 1
            log.append(("evict", name[0][0], origin, 0, length, size_bytes))
        return evictions

    def clear(self, scope: str | None) -> None:
        for name in [name for name in self._entries if scope in (None, name[0][0])]:
            _, _, length, size_bytes = self._entries.pop(name)
            self._count_by_length[length] -= 1
            self.resident_bytes -= size_bytes

    def bytes_in(self, scope: str) -> int:
        return sum(entry[3] for name, entry in self._entries.items() if name[0][0] == scope)
