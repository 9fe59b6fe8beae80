"""The KV arrays behind an index, and the record of what one query did to them."""

from collections.abc import Sequence
from typing import Any

from kvcache.index.interface import Entry, Lease
from kvcache.models.model import Model
from kvcache.store.info import EventLog
from kvcache.store.pieces import PIECE_TOKENS, Copy, Pieces, covering, cut_pieces, narrow


class Contents:
    """Listens to the index. No entry refers to its arrays, so they go the moment that this does."""

    def __init__(self) -> None:
        self._pieces: dict[Entry, Pieces] = {}
        self._trims: dict[str, Copy] = {}  # by the model's identity
        self.repacked_bytes = 0
        # The store sets these for the query at hand.
        self.log: EventLog = []
        self.model: Model | None = None
        self.workspace: Any = None
        self.admitted_bytes = 0

    def drop_all(self) -> None:
        self._pieces, self._trims, self.model, self.workspace = {}, {}, None, None

    def pieces(self, entries: Sequence[Entry], stop: int) -> Pieces:
        """Those that hold the entries' tokens before `stop`. The last may go on further."""
        found: Pieces = []
        for entry in entries:
            if pieces := self._pieces.get(entry):
                if entry.stop > stop:
                    held = range(entry.start, entry.stop)
                    pieces = covering(pieces, held, range(entry.start, stop))
                found += pieces
        return found

    def admitted(self, entry: Entry) -> None:
        model, space, start, stop = self.model, entry.space, entry.start, entry.stop
        # Room has been made by now, so the arrays fit the budget at every moment.
        if model and (trim := model.trim):
            self._pieces[entry] = (
                [model.cut(self.workspace, start, stop)]
                if stop <= PIECE_TOKENS
                else cut_pieces(model.cut, self.workspace, start, stop)
            )
            self._trims[space.model] = trim
        self.admitted_bytes += entry.size_bytes
        self.log.append(("admit", space.scope, entry.admitted_at, start, stop, entry.size_bytes))

    def split(self, head: Entry, tail: Entry) -> None:
        if whole := self._pieces.get(tail):
            for part in (head, tail):
                self._keep(part, whole, range(head.start, tail.stop), part.stop)

    def evicted(self, entry: Entry, start: int, size_bytes: int) -> None:
        scope = entry.space.scope
        self.log.append(("evict", scope, entry.admitted_at, start, entry.stop, size_bytes))
        if (whole := self._pieces.pop(entry, None)) and start > entry.start:
            self._keep(entry, whole, range(entry.start, entry.stop), start)

    def _keep(self, entry: Entry, whole: Pieces, held: range, stop: int) -> None:
        trim = self._trims[entry.space.model]
        self._pieces[entry], copied_tokens = narrow(whole, held, range(entry.start, stop), trim)
        self.repacked_bytes += copied_tokens * entry.size_bytes // (entry.stop - entry.start)

    def skipped(self, lease: Lease, start: int, stop: int) -> None:
        size_bytes = (stop - start) * lease.prompt.bytes_per_token
        self.log.append(("skip", lease.prompt.scope, lease.number, start, stop, size_bytes))
