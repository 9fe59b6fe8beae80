"""What the store asks of an index."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from kvcache.models.model import Model
from kvcache.store.info import Log

# A scope and a model's identity. Nothing is shared between spaces.
Space: TypeAlias = tuple[str, str]
# Tokens found, the pieces that hold them (the last may go on further), the request that stored
# the last of them, and a note from `lookup` to `commit`.
Match: TypeAlias = tuple[int, Sequence[Any], int, Any]

NO_MATCH: Match = (0, (), 0, None)


class Index(Protocol):
    """`key` is the encoded prompt, and `last` its last boundary. The store holds the lock."""

    resident_bytes: int
    repacked_bytes: int

    def lookup(self, space: Space, key: bytes, last: int) -> Match:
        """Find the longest stored prefix of at most `last` tokens. Change nothing."""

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
        """Refresh, evict and admit. Return the evictions and the tokens copied in.

        Other threads may have changed the index since `lookup`.
        """

    @property
    def evict(self) -> Callable[[Any, Log], int]:
        """The part of `commit` that makes room, named so that it can be timed apart."""

    def clear(self, scope: str | None) -> None: ...

    def bytes_in(self, scope: str) -> int: ...
