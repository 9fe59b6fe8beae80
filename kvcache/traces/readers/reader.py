"""What the readers share: their interface, the order of requests, and block ids."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import countOf
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from kvcache.tokens import INT64, TokenIds, Tokens, pack
from kvcache.traces.readers.source import Record

ONE_SCOPE = "all"
# Ids from here up stand for those that are negative, wider than 62 bits, or strings.
_FIRST_ALIAS = 2**62


class Tokenizer(Protocol):
    notes: list[str]

    def prompt(self, text: str) -> list[int]: ...

    def chat(self, messages: list[dict[str, Any]], tools: list[Any]) -> list[int]: ...


@dataclass(frozen=True)
class Options:
    block_size: int | None = None
    load_tokenizer: Callable[[], Tokenizer] | None = None


class Row(NamedTuple):
    time: float | None
    scope: str
    tokens: Tokens
    length: int


class Reader(ABC):
    """Reads every record of one trace, which may span files."""

    format: ClassVar[str]

    def __init__(self, options: Options) -> None:
        self.options = options
        self.notes: list[str] = []
        self._timed: bool | None = None
        self._aliases: dict[int | str, int] = {}

    @abstractmethod
    def rows(self, record: Record) -> Iterator[Row]: ...

    def finish(self, files: dict[str, list[Row]]) -> int | None:
        """Check the whole trace. Return its block size, or None if it lists tokens."""
        return None

    def timestamp(self, record: Record) -> float | None:
        timed = "timestamp" in record.fields
        if self._timed is None:
            self._timed = timed
        if timed != self._timed:
            record.fail("timestamp", "some rows have one and some don't, so the order is unclear")
        return record.time("timestamp") if timed else None

    def block_ids(self, record: Record) -> TokenIds:
        """The record's ids, and the extra one that `Blocks` explains."""
        ids = record.items("hash_ids")
        plain = countOf(map(type, ids), int) == len(ids)
        if ids and not (plain and min(ids) >= 0 and max(ids) < _FIRST_ALIAS):
            ids = [self._alias(record, index, each) for index, each in enumerate(ids)]
        return np.frombuffer(pack([*ids, 0]), INT64)

    def _alias(self, record: Record, index: int, block_id: object) -> int:
        if isinstance(block_id, bool) or not isinstance(block_id, (int, str)):
            record.fail(f"hash_ids[{index}]", "expected an integer or a string")
        if isinstance(block_id, int) and 0 <= block_id < _FIRST_ALIAS:
            return block_id
        return self._aliases.setdefault(block_id, _FIRST_ALIAS + len(self._aliases))
