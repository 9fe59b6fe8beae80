"""Bytes to JSON records: plain or gzipped, one a line, in an array, or as one document."""

import gzip
import io
import json
import math
import re
import reprlib
import sys
import zlib
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, BinaryIO, NoReturn

from kvcache.errors import InputError

MAX_BYTES = 4 * 1024**3
# Real logs shrink 5 to 60 times. Past this size, more than this ratio is taken for a bomb.
_ANY_RATIO_BYTES, _MAX_RATIO = 32 * 1024**2, 200
_CHUNK_BYTES = 1024**2
_SPACE = re.compile(r"[\s\ufeff]*")  # joined files carry a byte-order mark each


class Record:
    """A JSON object that knows its place, so that a bad field can name it."""

    __slots__ = ("fields", "offset", "path", "source")

    def __init__(self, source: "Source", offset: int, value: object, path: str = "") -> None:
        self.source, self.offset, self.path = source, offset, path
        if not isinstance(value, dict):
            self.fail("", f"expected an object, not {reprlib.repr(value)}")
        self.fields: dict[str, Any] = value
        if not "".join(value).islower():
            self.fields = {name.lower(): field for name, field in value.items()}
            if len(self.fields) < len(value):
                self.fail("", "two fields have the same name but for letter case")

    def fail(self, field: str, problem: str) -> NoReturn:
        name = f"{self.path}.{field}".strip(".")
        place = self.source.place(self.offset)
        raise InputError(f"{place}, field {name}: {problem}" if name else f"{place}: {problem}")

    def reject(self, field: str, expected: str) -> NoReturn:
        if field not in self.fields:
            self.fail(field, f"missing; expected {expected}")
        self.fail(field, f"expected {expected}, not {reprlib.repr(self.fields[field])}")

    def count(self, field: str, minimum: int) -> int:
        value = self.fields.get(field)
        if type(value) is float and value.is_integer():  # as data frames write them
            value = int(value)
        if type(value) is not int or not minimum <= value < 2**40:
            self.reject(field, f"a whole number from {minimum} to 2^40")
        return value

    def time(self, field: str) -> float:
        value = self.fields.get(field)
        if not (type(value) is int or (type(value) is float and math.isfinite(value))):
            self.reject(field, "a number")
        return value

    def text(self, field: str, default: str | None = None) -> str:
        value = self.fields.get(field, default)
        if not isinstance(value, str) or not (value or default == ""):
            self.reject(field, "text")
        return value

    def items(self, field: str) -> list[Any]:
        value = self.fields.get(field)
        if not isinstance(value, list):
            self.reject(field, "a list")
        return value

    def nested(self, field: str, value: object) -> "Record":
        return Record(self.source, self.offset, value, f"{self.path}.{field}".strip("."))

    def records(self, field: str) -> Iterator["Record"]:
        for index, item in enumerate(self.items(field)):
            yield self.nested(f"{field}[{index}]", item)


class Source:
    """The text of one file, or of standard input for "-"."""

    def __init__(self, path: str) -> None:
        self.name = "standard input" if path == "-" else path
        try:
            with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
                content = self._read(file)
            if content.startswith(b"\x1f\x8b"):
                with io.BytesIO(content) as packed, gzip.open(packed) as unpacked:
                    content = self._read(unpacked, packed)
            self.text = content.decode("utf-8-sig")
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{self.name} is a truncated or damaged gzip file: {error}") from None
        except OSError as error:
            raise InputError(f"can't read {self.name}: {error.strerror}") from None
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise InputError(f"{self.name}, line {line}: not UTF-8 text") from None

    def _read(self, file: BinaryIO | gzip.GzipFile, packed: BinaryIO | None = None) -> bytearray:
        content = bytearray(file.read(_CHUNK_BYTES))
        if not re.match(rb"\x1f\x8b|(\xef\xbb\xbf)?\s*([\[{]|$)", content):
            raise InputError(
                f"{self.name} is not a trace: expected JSON or JSON Lines in UTF-8, "
                f"but it starts with {bytes(content[:24])!r}"
            )
        while chunk := file.read(_CHUNK_BYTES):
            content += chunk
            if len(content) > MAX_BYTES:
                raise InputError(f"{self.name} holds more than the limit of 4 GiB")
            if packed and len(content) > max(_ANY_RATIO_BYTES, _MAX_RATIO * packed.tell()):
                raise InputError(
                    f"{self.name} unpacks to over {_MAX_RATIO} times its size, like a gzip bomb. "
                    "If it is a real trace, unpack it first"
                )
        return content

    def place(self, offset: int) -> str:
        line = max(self.text.count(end, 0, offset) for end in "\n\r") + 1
        return f"{self.name}, line {line}"

    def _skip_space(self, offset: int) -> int:
        return _SPACE.match(self.text, offset).end()  # type: ignore[union-attr]  # always matches

    def records(self) -> Iterator[Record]:
        text, decode = self.text, json.JSONDecoder().raw_decode
        offset = self._skip_space(0)
        in_array = text.startswith("[", offset)
        offset = self._skip_space(offset + in_array)
        while offset < len(text) and not (in_array and text[offset] == "]"):
            try:
                value, end = decode(text, offset)
            except json.JSONDecodeError as error:
                self._fail_to_parse(offset, error)
            except (RecursionError, ValueError):
                problem = "JSON nested too deeply, or a number too long"
                raise InputError(f"{self.place(offset)}: {problem}") from None
            yield Record(self, offset, value)
            offset = self._skip_space(end)
            if in_array and text.startswith(",", offset):
                offset = self._skip_space(offset + 1)
        if in_array and text[offset:].rstrip() != "]":
            raise InputError(f"{self.place(offset)}: the array is truncated, or text follows it")

    def _fail_to_parse(self, offset: int, error: json.JSONDecodeError) -> NoReturn:
        at_the_end = "\n" not in self.text[error.pos :].rstrip()
        hint = "; is the file truncated?" if at_the_end else ""
        raise InputError(
            f"{self.place(offset)}: not valid JSON "
            f"({error.msg}: line {error.lineno}, column {error.colno}){hint}"
        ) from None
