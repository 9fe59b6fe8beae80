"""kv-cache-tester's format: one JSON document for each conversation."""

from collections.abc import Iterator

from kvcache.traces.readers.reader import Options, Reader, Row
from kvcache.traces.readers.source import Record

_MAX_DEPTH = 16


class KvCacheTester(Reader):
    format = "kv-cache-tester"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._block_size = options.block_size
        self._conversations = 0
        self.notes += [
            "Conversations share no clock: all start at time 0, and interleave by their own times.",
            "Each model is a scope, and so is each conversation whose ids are local.",
        ]

    def rows(self, record: Record) -> Iterator[Row]:
        size = record.count("block_size", 1)
        if self._block_size not in (None, size):
            record.fail("block_size", f"{size} contradicts the size {self._block_size}")
        self._block_size = size
        id_scope = record.text("hash_id_scope").lower()
        if id_scope not in ("local", "global"):
            record.reject("hash_id_scope", '"local" or "global"')
        self._conversations += 1
        owner = f"conversation-{self._conversations}/" if id_scope == "local" else ""
        return self._requests(record, owner, size, 0.0, 0)

    def _requests(
        self, parent: Record, owner: str, size: int, started_s: float, depth: int
    ) -> Iterator[Row]:
        if depth > _MAX_DEPTH:
            parent.fail("requests", f"subagents nest deeper than the limit of {_MAX_DEPTH}")
        for entry in parent.records("requests"):
            time_s = started_s + entry.time("t")
            if entry.text("type", "").lower() == "subagent":
                yield from self._requests(entry, owner, size, time_s, depth + 1)
                continue
            ids, length = self.block_ids(entry), entry.count("in", 0)
            if len(ids) - 1 != length // size:
                entry.fail(
                    "hash_ids",
                    f"{len(ids) - 1} ids contradict a block size of {size}, "
                    f"at which an input of {length} needs {length // size}",
                )
            yield Row(time_s, owner + entry.text("model"), ids, length)

    def finish(self, files: dict[str, list[Row]]) -> int | None:
        return self._block_size
