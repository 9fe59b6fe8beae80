"""Read a trace from files, folders or standard input, and recognise its format from the content."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from pathlib import Path

from kvcache.errors import InputError
from kvcache.traces.readers.mooncake import Bailian, Mooncake
from kvcache.traces.readers.reader import Options, Reader, Row, Tokenizer
from kvcache.traces.readers.source import Record, Source
from kvcache.traces.readers.tester import KvCacheTester
from kvcache.traces.readers.text import OpenAi, PromptLines, ShareGpt
from kvcache.traces.readers.token_lines import TokenLines
from kvcache.traces.trace import Request, Trace

# The first field that a file's first record has decides its format.
_READERS: dict[str, type[Reader]] = {
    "parent_chat_id": Bailian,
    "hash_ids": Mooncake,
    "requests": KvCacheTester,
    "messages": OpenAi,
    "body": OpenAi,
    "conversations": ShareGpt,
    "prompt": PromptLines,
    "tokens": TokenLines,
    "input_length": Mooncake,
}
_SUFFIXES = (".json", ".jsonl", ".ndjson", ".gz")


def read_trace(
    paths: Sequence[str],
    block_size: int | None = None,
    load_tokenizer: Callable[[], Tokenizer] | None = None,
) -> Trace:
    """All the paths make one trace. "-" is standard input."""
    names, notes = _list_files(paths)
    reader: Reader | None = None
    files: dict[str, list[Row]] = {}
    for name in names:
        source = Source(name)
        rows: list[Row] = []
        for index, record in enumerate(source.records()):
            if index == 0:
                kind = _recognise(record)
                reader = reader or kind(Options(block_size, load_tokenizer))
                if type(reader) is not kind:
                    record.fail("", f"this is {kind.format}, but {names[0]} is {reader.format}")
            assert reader
            rows += reader.rows(record)
        if not rows:
            raise InputError(f"{source.name} holds no requests")
        files[source.name] = rows
    assert reader, "there is at least one file, and it has rows"
    size = reader.finish(files)
    if block_size and not size:
        raise InputError(f"--block-size is for block ids, but {names[0]} is {reader.format}")
    rows = [row for each in files.values() for row in each]
    times = [row.time for row in rows if row.time is not None]
    if times != sorted(times):
        rows.sort(key=itemgetter(0))
        notes.append("Requests were sorted by time; ties keep their order.")
    return Trace(
        ", ".join(paths),
        [Request(row.scope, row.tokens[:-1] if size else row.tokens, row.length) for row in rows],
        reader.format,
        (*reader.notes, *notes),
        size,
    )


def _recognise(record: Record) -> type[Reader]:
    for field, kind in _READERS.items():
        if field in record.fields:
            return kind
    formats = ", ".join(dict.fromkeys(kind.format for kind in _READERS.values()))
    record.fail("", f"the fields {list(record.fields)[:8]} match no trace format ({formats})")


def _list_files(paths: Sequence[str]) -> tuple[list[str], list[str]]:
    names, notes = [], []
    for path in paths:
        if path == "-" or not Path(path).is_dir():
            names.append(path)
            continue
        found = sorted(each for each in Path(path).rglob("*") if each.is_file())
        taken = {each: None for each in found if _is_trace_name(each.relative_to(path))}
        if not taken:
            raise InputError(f"{path} holds no file that ends in {', '.join(_SUFFIXES)}")
        names += map(str, taken)
        if left := [each.name for each in found if each not in taken]:
            more = f" and {len(left) - 5} more" if len(left) > 5 else ""
            notes.append(
                f"Left out, as hidden or not named like JSON: {', '.join(left[:5])}{more}."
            )
    if not names:
        raise InputError("name at least one trace")
    if len({Path(name).resolve() for name in names}) < len(names):
        raise InputError(f"a file is named twice in {', '.join(paths)}")
    return names, notes


def _is_trace_name(relative: Path) -> bool:
    hidden = any(part.startswith(".") for part in relative.parts)
    return relative.suffix.lower() in _SUFFIXES and not hidden
