"""Logs of block ids with one request a record: Mooncake's, Qwen-Bailian's and Dynamo's."""

import hashlib
import struct
from array import array
from operator import countOf

import numpy as np

from kvcache.errors import InputError
from kvcache.tokens import INT64, TokenIds, pack
from kvcache.traces.context import Context
from kvcache.traces.envelope import Envelope
from kvcache.traces.record import BadRecordError, NoPromptError, Record
from kvcache.traces.source import OnBadRecord
from kvcache.traces.trace import Request

_USUAL_BLOCK_SIZES = [2**power for power in range(13)]
_BAILIAN_BLOCK_SIZE = 16
AIPERF = "this looks like an AIPerf file that lists only each turn's new input"


def block_ids(record: Record, field: str) -> TokenIds:
    """An id that is text, or wider than 63 bits, is replaced by its hash."""
    ids = record.items(field)
    try:
        if countOf(map(type, ids), int) == len(ids):
            return np.frombuffer(pack(ids), INT64)
    except struct.error:
        pass
    return np.array([_narrow(record, field, *each) for each in enumerate(ids)], INT64)


def _narrow(record: Record, field: str, index: int, block_id: object) -> int:
    if type(block_id) is float and block_id.is_integer() and abs(block_id) < 2**53:
        return int(block_id)  # as data frames write them
    if type(block_id) is int and -(2**63) <= block_id < 2**63:
        return block_id
    if type(block_id) not in (int, str):
        record.fail(f"{field}[{index}]", "expected an integer or a string")
    return int.from_bytes(
        hashlib.blake2b(ascii(block_id).encode(), digest_size=8).digest(), signed=True
    )


class BlockSize:
    """The one size that a log declares, if any."""

    def __init__(self, given: int | None) -> None:
        self.tokens = given

    def declare(self, record: Record, field: str) -> int:
        size = record.count(field, 1)
        if self.tokens not in (None, size):
            record.refuse_log(field, f"{size} contradicts the size {self.tokens}")
        self.tokens = size
        return size


class BlockReader:
    def __init__(self, context: Context, size: BlockSize) -> None:
        self.format = "Mooncake"
        self._context, self._size = context, size
        self._files: list[str] = []
        self._lines = array("q")
        self._sessions_by_chat: dict[str, str] = {}
        self._last_turns: dict[str, Request] = {}
        self._later_turns = self._fresh_starts = 0
        self._first_fresh_start: Record | None = None

    def request(self, envelope: Envelope) -> Request:
        record, field = envelope.body, envelope.prompt_field
        fields = record.fields
        _refuse_look_alikes(record)
        for name in ("block_size", "trace_block_size"):
            if fields.get(name) is not None:
                self._size.declare(record, name)
        holder = record if "input_length" in fields else envelope.holder("input_length") or record
        ids, length = block_ids(record, field), holder.count("input_length")
        if not length and not len(ids):
            raise NoPromptError("an empty prompt")
        bailian = "parent_chat_id" in fields
        request = self._context.request(envelope, "s" if bailian else "ms")
        request.tokens, request.length = ids, length
        if bailian:
            self.format = "Qwen-Bailian"
            request.session = request.session or self._chat_session(record)
        elif field == "input_sequence_hashes":
            self.format = "Dynamo"
        elif request.session is not None:
            self._follow_session(record, request, request.session)
        self._files.append(record.file)
        self._lines.append(record.line)
        return request

    def _chat_session(self, record: Record) -> str | None:
        if record.fields.get("chat_id") is None:
            return None
        chat = record.label("chat_id")
        session = self._sessions_by_chat.get(record.label("parent_chat_id"), chat)
        self._sessions_by_chat[chat] = session
        return session

    def _follow_session(self, record: Record, request: Request, session: str) -> None:
        if (earlier := self._last_turns.get(session)) and len(earlier.tokens) * len(request.tokens):
            self._later_turns += 1
            # The id of a lone, partial block changes when the prompt grows.
            grew_from_one_block = len(earlier.tokens) == 1 and request.length > earlier.length
            if request.tokens[0] != earlier.tokens[0] and not grew_from_one_block:
                self._fresh_starts += 1
                self._first_fresh_start = self._first_fresh_start or record
        self._last_turns[session] = request

    def misfits(self, requests: list[Request], notes: list[str], on_bad: OnBadRecord) -> list[int]:
        """Settle the block size. Return the requests that contradict it, if they may be skipped."""
        if self._first_fresh_start and 2 * self._fresh_starts > self._later_turns:
            self._first_fresh_start.refuse_log(
                "session_id",
                f"{AIPERF}: later turns don't begin as the turn before did. "
                "If each row is a whole prompt, give --field session=none",
            )
        lengths = np.array([request.length for request in requests])
        counts = np.array([len(request.tokens) for request in requests])
        usual = [_BAILIAN_BLOCK_SIZE] if self.format == "Qwen-Bailian" else _USUAL_BLOCK_SIZES
        sizes = [self._size.tokens] if self._size.tokens else usual

        def contradicting(size: int) -> list[int]:
            wrong = -(-lengths // size) != counts
            if self.format == "Dynamo":  # some releases leave a partial last block out
                wrong &= lengths // size != counts
            return list(np.flatnonzero(wrong).tolist())

        fitting_rows = {size: int((-(-lengths // size) == counts).sum()) for size in sizes}
        size = self._size.tokens = max(sizes, key=fitting_rows.__getitem__)
        if len(sizes) > 1:
            name = self._files[0].rpartition(",")[0]
            if 2 * fitting_rows[size] < len(requests):
                raise InputError(
                    f"{name} does not give its block size, and no power of two matches its "
                    "requests' lengths and numbers of ids. Give the size with --block-size"
                )
            if len(tied := [each for each in sizes if fitting_rows[each] == len(requests)]) > 1:
                choices = ", ".join(map(str, tied))
                raise InputError(
                    f"{name} does not give its block size, and {choices} all match its requests. "
                    "Give the right one with --block-size"
                )
            notes.append(
                f"The log does not give its block size. It is taken as {size} tokens, the only "
                "power of two that matches each request's length and number of ids."
            )
        misfits = contradicting(size)
        for index in misfits:
            on_bad(
                BadRecordError(
                    f"{self._files[index]} {self._lines[index]}, field hash_ids: {counts[index]} "
                    f"ids contradict a block size of {size}, at which an input_length of "
                    f"{lengths[index]} needs {-(-lengths[index] // size)}"
                )
            )
        return misfits


def _refuse_look_alikes(record: Record) -> None:
    fields = record.fields
    if type(fields.get("hash_ids")) is dict:
        record.refuse_log(
            "hash_ids", "this looks like RAGPulse, whose chunks are not prefix blocks"
        )
    if "delay" in fields and "session_id" in fields and "timestamp" not in fields:
        record.refuse_log("delay", f"{AIPERF}, timed from the turn before")
    if "block_tokens" in fields:
        record.refuse_log(
            "block_tokens", "blocks of varying size, as in kvcache-simulator, can't be read"
        )
