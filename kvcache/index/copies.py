"""An index of whole prefixes, each with its own copy of the KV, evicted least recently used."""

from collections import OrderedDict

from kvcache.index.interface import Entry, Index, Layout, Lease, Listener, Match, Prompt
from kvcache.index.null import NO_MATCH
from kvcache.policies.copies import CopyPolicy
from kvcache.policies.view import Space


class _Copy(Entry):
    __slots__ = ("name",)

    name: tuple[str, bytes]  # the model, and the prefix
    pins = 0


class PrefixCopies(Index):
    """A request copies out what it reuses, so it pins nothing, and reserves its whole length."""

    def __init__(
        self, policy: CopyPolicy, budget_bytes: int, layout: Layout, listener: Listener | None
    ) -> None:
        super().__init__(budget_bytes, layout, listener)
        self._policy = policy
        self._shelves: dict[str, dict[tuple[str, bytes], _Copy]] = {}  # by scope, model, prefix
        self._oldest_first: OrderedDict[Entry, _Copy] = OrderedDict()
        # A lookup hashes only prefixes of a stored length, not one for every boundary.
        self._count_by_length: dict[int, int] = {}

    def match(self, prompt: Prompt) -> Match:
        shelf, stop = self._shelves.get(prompt.scope), prompt.reusable
        while shelf and stop:
            if self._count_by_length.get(stop):
                prefix = prompt.key[: stop // self.stride * self._page_key_bytes]
                if copy := shelf.get((prompt.model, prefix)):
                    return Match(stop, (copy,), stop, 0)
            stop -= self.stride
        return NO_MATCH

    def acquire(self, prompt: Prompt, match: Match | None = None) -> Lease:
        match = match or self.match(prompt)
        for copy in match.entries:
            if copy in self._oldest_first:  # it may have gone since the match
                self._oldest_first.move_to_end(copy)
        self.requests += 1
        return Lease(prompt, self.requests - 1, match.tokens, 0, None)

    def refresh(self, prompt: Prompt, match: Match) -> bool:
        if match.tokens < prompt.storable or not match.entries:
            return False
        if (copy := match.entries[0]) not in self._oldest_first:
            return False
        self._oldest_first.move_to_end(copy)
        self.requests += 1
        return True

    def publish(self, lease: Lease, stop: int) -> None:
        if stop <= lease.reused_tokens:
            return
        prompt, listener, counts = lease.prompt, self._listener, self._count_by_length
        space = Space(prompt.scope, prompt.model)
        for length in self._policy.boundaries(lease.reused_tokens, stop, self.stride):
            size_bytes = length * prompt.bytes_per_token
            if size_bytes > self.budget_bytes - self.reserved_bytes:
                if listener:
                    listener.skipped(lease, 0, length)
                break  # the rest are longer still
            name = (space.model, prompt.key[: length // self.stride * self._page_key_bytes])
            if name in self._shelves.get(space.scope, ()):  # another request stored it meanwhile
                continue
            self.free_bytes -= size_bytes
            if self.free_bytes < 0:
                self.evict()
            copy = _Copy()
            copy.space, copy.name, copy.admitted_at = space, name, lease.number
            copy.start, copy.stop, copy.size_bytes = 0, length, size_bytes
            self._shelves.setdefault(space.scope, {})[name] = self._oldest_first[copy] = copy
            counts[length] = counts.get(length, 0) + 1
            if listener:
                listener.admitted(copy)

    def release(self, lease: Lease) -> None:
        if lease.reserved_bytes:
            self.give_back(lease, lease.reserved_bytes)

    def evict(self) -> None:
        while self.free_bytes < 0:
            self.evictions += 1
            self._drop(self._oldest_first.popitem(last=False)[1])

    def _drop(self, copy: _Copy) -> None:
        if self._listener:
            self._listener.evicted(copy, 0, copy.size_bytes)
        scope = copy.space.scope
        shelf = self._shelves[scope]
        del shelf[copy.name]
        if not shelf:
            del self._shelves[scope]
        self._count_by_length[copy.stop] -= 1
        self.free_bytes += copy.size_bytes

    def entries_of(self, scope: str) -> list[Entry]:
        return list(self._shelves.get(scope, {}).values())

    def clear(self, scope: str) -> None:
        for copy in self.entries_of(scope):
            self._drop(self._oldest_first.pop(copy))
