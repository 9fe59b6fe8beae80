"""Stream a file's records: JSON Lines, an array, whole documents, or Parquet; plain or gzipped."""

import gzip
import io
import json
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import IO, NoReturn, TypeAlias, cast

from kvcache.errors import InputError, first_line
from kvcache.traces.record import BadRecordError, Json, Record

MAX_FILE_BYTES = 4 * 1024**3
MAX_RECORD_CHARACTERS = 512 * 1024**2
LENGTHS_ONLY = (
    "it has only the lengths of prompts. Lengths can't give a hit rate, which depends on what the "
    "prompts share: the log needs their text, their tokens or their block ids"
)
# Real logs shrink 5 to 60 times. Past this size, more than this ratio is taken for a bomb.
_ANY_RATIO_BYTES, _MAX_RATIO = 32 * 1024**2, 200
_CHUNK_CHARACTERS = 256 * 1024
_PARQUET_BATCH_ROWS = 256
_GAP = re.compile(r"[\s\ufeff]*")  # joined files carry a byte-order mark each
_GAP_IN_ARRAY = re.compile(r"[\s,]*")
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_LENGTH_COLUMN = re.compile(r"(?i)tokens|length|\b[io]sl\b")
_PROMPT_COLUMN = re.compile(r'(?i)(^|[,;\t])"?(prompt|messages|input|text|hash_ids)"?\s*([,;\t]|$)')

# Raises the error, or counts it and returns.
OnBadRecord: TypeAlias = Callable[[BadRecordError], None]


def display_name(path: str) -> str:
    return "standard input" if path == "-" else path


def check_size(path: str) -> None:
    if path != "-" and os.path.isfile(path) and os.path.getsize(path) > MAX_FILE_BYTES:
        raise InputError(
            f"{path} holds more than the limit of 4 GiB. "
            "Split it, or take its start with --requests"
        )


def records_of(path: str, on_bad: OnBadRecord) -> Iterator[Record]:
    name = display_name(path)
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as opened:
            file = cast(io.BufferedReader, opened)
            magic = file.peek(4)[:4]
            if magic == b"PAR1":
                yield from _parquet_records(name, file)
            else:
                yield from _JsonStream(name, file, magic[:2] == b"\x1f\x8b").records(on_bad)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{name} is a truncated or damaged gzip file: {error}") from None
    except OSError as error:
        raise InputError(f"can't read {name}: {error.strerror}") from None


def _parquet_records(name: str, file: IO[bytes]) -> Iterator[Record]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    row = 0
    try:
        table = ParquetFile(file if file.seekable() else io.BytesIO(file.read()))
        for batch in table.iter_batches(_PARQUET_BATCH_ROWS):
            for fields in batch.to_pylist(maps_as_pydicts="lossy"):
                row += 1
                yield Record(f"{name}, row", row, _without_nulls(fields))
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{name} is a damaged Parquet file: {first_line(error)}") from None


def _without_nulls(value: Json) -> Json:
    """A Parquet column gives each object every field that any has, which would reach the prompt."""
    if isinstance(value, dict):
        return {name: _without_nulls(each) for name, each in value.items() if each is not None}
    if isinstance(value, list) and value and isinstance(value[0], (dict, list)):
        return [_without_nulls(each) for each in value]
    return value


class _Counted(io.RawIOBase):
    """Counts the bytes read, since a pipe can't tell its position."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file, self.read_bytes = file, 0

    def read(self, size: int = -1) -> bytes:
        chunk = self._file.read(size)
        self.read_bytes += len(chunk)
        return chunk


class _JsonStream:
    def __init__(self, name: str, file: io.BufferedReader, packed: bool) -> None:
        self._name = name
        self._packed = _Counted(file) if packed else None
        unpacked = gzip.GzipFile(fileobj=self._packed) if self._packed else file
        # Bad bytes are let through, so that they can be blamed on their own line.
        self._reader = io.TextIOWrapper(unpacked, "utf-8-sig", "surrogateescape")
        self._text = ""
        self._offset = self._read_characters = 0
        self._line = 1  # of the offset

    def _read_more(self) -> bool:
        """Double what is in hand, so that a long record is parsed a bounded number of times."""
        rest = self._text[self._offset :]
        if len(rest) > MAX_RECORD_CHARACTERS:
            raise InputError(f"{self._place}: a record is longer than the limit of 512 MiB")
        more = self._reader.read(max(_CHUNK_CHARACTERS, len(rest)))
        self._text, self._offset = rest + more, 0
        self._read_characters += len(more)
        if self._packed and self._read_characters > max(
            _ANY_RATIO_BYTES, _MAX_RATIO * self._packed.read_bytes
        ):
            raise InputError(
                f"{self._name} unpacks to over {_MAX_RATIO} times its size, like a gzip bomb. "
                "If it is a real trace, unpack it first"
            )
        return bool(more)

    @property
    def _place(self) -> str:
        return f"{self._name}, line {self._line}"

    def _move_to(self, offset: int) -> None:
        self._line += self._text.count("\n", self._offset, offset)
        self._offset = offset

    def _next_character(self, gap: re.Pattern[str]) -> str:
        """Skip the gap. At the end of the file, return nothing."""
        while True:
            self._move_to(gap.match(self._text, self._offset).end())  # type: ignore[union-attr]
            if (found := self._text[self._offset : self._offset + 1]) or not self._read_more():
                return found

    def records(self, on_bad: OnBadRecord) -> Iterator[Record]:
        decode, file = json.JSONDecoder().raw_decode, f"{self._name}, line"
        first = self._next_character(_GAP)
        # A log that was cut from a longer one may begin in the middle of a line.
        if first not in "[{" and "\n{" not in self._text:
            self._refuse_other_content()
        in_array = first == "["
        self._offset += in_array
        while found := self._next_character(_GAP_IN_ARRAY if in_array else _GAP):
            if in_array and found == "]":
                self._offset += 1
                if self._next_character(_GAP):
                    raise InputError(f"{self._place}: text follows the array")
                return
            try:
                value, end = decode(self._text, self._offset)
            except (ValueError, RecursionError) as error:
                self._handle(error, in_array, on_bad)
                continue
            line, start = self._line, self._offset
            self._move_to(end)
            try:
                if not self._text.isascii() and _NOT_UTF8.search(self._text, start, end):
                    raise BadRecordError(f"{file} {line}: not UTF-8 text")
                record = Record(file, line, value)
            except BadRecordError as error:
                on_bad(error)
            else:
                yield record
        if in_array:
            raise InputError(f"{self._place}: the array is truncated")

    def _handle(self, error: Exception, in_array: bool, on_bad: OnBadRecord) -> None:
        """Read on if the record is only incomplete. Otherwise report it, and skip its line."""
        problem = "JSON nested too deeply, or a number too long"
        if isinstance(error, json.JSONDecodeError):
            on_last_line = self._text.find("\n", error.pos) < 0
            line = self._line + self._text.count("\n", self._offset, error.pos)
            # A zero byte is never JSON, and a crash can leave gigabytes of them with no line end.
            if on_last_line and not self._text.startswith("\0", error.pos) and self._read_more():
                return
            problem = f"not valid JSON ({error.msg}: line {line}, column {error.colno})"
            problem += "; is the file truncated?" if on_last_line else ""
            if _NOT_UTF8.search(self._text, self._offset, error.pos + 2):
                problem = "not UTF-8 text"
        if in_array or self._text.startswith("{\n", self._offset):  # no line starts a record
            raise InputError(f"{self._place}: {problem}")
        on_bad(BadRecordError(f"{self._place}: {problem}"))
        while (end := self._text.find("\n", self._offset)) < 0:
            self._offset = len(self._text)
            if not self._read_more():
                return
        self._move_to(end)

    def _refuse_other_content(self) -> NoReturn:
        header = self._text[self._offset : self._offset + 1000].partition("\n")[0]
        if _LENGTH_COLUMN.search(header) and not _PROMPT_COLUMN.search(header):
            raise InputError(f"{self._name} is not a trace: {LENGTHS_ONLY}")
        start = header[:24].encode(errors="surrogateescape")
        raise InputError(
            f"{self._name} is not a trace: expected JSON or JSON Lines in UTF-8, or Parquet, "
            f"but it starts with {start!r}"
        )
