"""The index of `none`: running requests take room, and nothing is kept."""

from kvcache.index.interface import Entry, Index, Lease, Match, Prompt

NO_MATCH = Match(0, (), 0, -1)


class NullIndex(Index):
    def match(self, prompt: Prompt) -> Match:
        return NO_MATCH

    def acquire(self, prompt: Prompt, match: Match | None = None) -> Lease:
        self.requests += 1
        return Lease(prompt, self.requests - 1, 0, 0, None)

    def publish(self, lease: Lease, stop: int) -> None:
        pass

    def release(self, lease: Lease) -> None:
        self.give_back(lease, lease.reserved_bytes)

    def evict(self) -> None:
        pass

    def entries_of(self, scope: str) -> list[Entry]:
        return []

    def clear(self, scope: str) -> None:
        pass
