"""Mooncake's format, and Qwen-Bailian's, which adds fields to it."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from kvcache.errors import InputError
from kvcache.traces.readers.reader import ONE_SCOPE, Options, Reader, Row
from kvcache.traces.readers.source import Record, Source

_USUAL_BLOCK_SIZES = [2**power for power in range(13)]
_AIPERF = "this looks like an AIPerf file that lists only each turn's new input"


class Mooncake(Reader):
    format = "Mooncake"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._declared_size = options.block_size
        self._places: list[tuple[Source, int]] = []
        self._last_turns: dict[str, Row] = {}
        self._later_turns = 0
        self._fresh_starts: list[Record] = []

    def rows(self, record: Record) -> Iterator[Row]:
        fields = record.fields
        if isinstance(fields.get("hash_ids"), dict):
            record.fail("hash_ids", "this looks like RAGPulse, whose chunks are not prefix blocks")
        if "hash_ids" not in fields and "session_id" in fields:
            record.fail("hash_ids", f"missing: {_AIPERF}")
        if "delay" in fields and "session_id" in fields and "timestamp" not in fields:
            record.fail("delay", f"{_AIPERF}, timed from the turn before")
        if "block_tokens" in fields:
            record.fail(
                "block_tokens", "blocks of varying size, as in kvcache-simulator, won't fit"
            )
        if "block_size" in fields:
            size = record.count("block_size", 1)
            if self._declared_size not in (None, size):
                record.fail("block_size", f"{size} contradicts the size {self._declared_size}")
            self._declared_size = size
        scope = record.text("scope", ONE_SCOPE)
        length = record.count("input_length", 0)
        row = Row(self.timestamp(record), scope, self.block_ids(record), length)
        if fields.get("session_id") is not None:
            self._follow_session(record, row)
        self._places.append((record.source, record.offset))
        yield row

    def _follow_session(self, record: Record, row: Row) -> None:
        session = str(record.fields["session_id"])
        if earlier := self._last_turns.get(session):
            self._later_turns += 1
            # The id of a lone, partial block changes when the prompt grows.
            grew_from_one_block = len(earlier.tokens) <= 2 and row.length > earlier.length
            if row.tokens[0] != earlier.tokens[0] and not grew_from_one_block:
                self._fresh_starts.append(record)
        self._last_turns[session] = row

    def finish(self, files: dict[str, list[Row]]) -> int:
        if 2 * len(self._fresh_starts) > self._later_turns:
            self._fresh_starts[0].fail(
                "session_id",
                f"{_AIPERF}: later turns don't begin as the turn before did. "
                "If each row is a whole prompt, remove session_id",
            )
        size = self._block_size([row for rows in files.values() for row in rows])
        self._scope_files(files)
        return size

    def _block_size(self, rows: list[Row]) -> int:
        lengths = np.array([row.length for row in rows])
        counts = np.array([len(row.tokens) - 1 for row in rows])
        sizes = [self._declared_size] if self._declared_size else _USUAL_BLOCK_SIZES
        misfits = {size: np.flatnonzero(-(-lengths // size) != counts) for size in sizes}
        fitting = [size for size in sizes if not len(misfits[size])]
        if len(fitting) == 1:
            if len(sizes) > 1:
                self.notes.append(f"Only blocks of {fitting[0]} tokens fit the lengths.")
            return fitting[0]
        name = self._places[0][0].name
        if fitting:
            choices = ", ".join(map(str, fitting))
            raise InputError(f"{name}: the block sizes {choices} all fit; give --block-size")
        best = min(sizes, key=lambda size: len(misfits[size]))
        if len(sizes) > 1 and 2 * len(misfits[best]) > len(rows):
            raise InputError(f"{name}: no usual block size fits the lengths; give --block-size")
        index = misfits[best][0]
        source, offset = self._places[index]
        raise InputError(
            f"{source.place(offset)}, field hash_ids: {counts[index]} ids contradict a block size "
            f"of {best}, at which an input_length of {lengths[index]} "
            f"needs {-(-lengths[index] // best)}"
        )

    def _scope_files(self, files: dict[str, list[Row]]) -> None:
        """Separate recordings number their blocks from 0 alike, and would hit on each other."""
        if len(files) < 2:
            return
        times = [[row.time or 0 for row in rows] for rows in files.values()]
        spans = sorted((min(each), max(each)) for each in times)
        if any(later[0] < earlier[1] for earlier, later in pairwise(spans)):
            self.notes.append(
                "The files overlap in time, so each is a scope of its own. "
                "If they share ids, join them into one file."
            )
            for name, rows in files.items():
                rows[:] = [row._replace(scope=f"{name}:{row.scope}") for row in rows]
        else:
            self.notes.append("The files follow one another, so they are one log and share ids.")


class Bailian(Mooncake):
    """Ids hash a block's content alone. The store matches whole sequences, so that is enough."""

    format = "Qwen-Bailian"

    def _block_size(self, rows: list[Row]) -> int:
        self._declared_size = self._declared_size or 16
        return super()._block_size(rows)
