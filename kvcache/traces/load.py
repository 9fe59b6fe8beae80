"""The trace that a command names: a workload to make, or a log to read."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import TypeAlias

from kvcache.errors import InputError, whole_number
from kvcache.traces.named import TRACE_NAMES, named_trace
from kvcache.traces.options import Reading
from kvcache.traces.read import read_trace
from kvcache.traces.trace import Trace

Logs: TypeAlias = str | PathLike[str] | Sequence[str | PathLike[str]]
_SAMPLE = "sample"  # a made-up gateway log that ships with the package


def is_generated(name: str) -> bool:
    """A known name wins over a file of that name, which ./name still reaches."""
    return name in TRACE_NAMES


def load_trace(logs: Logs, reading: Reading, default_count: int = 2000) -> Trace:
    names = [fspath(logs)] if isinstance(logs, (str, PathLike)) else [fspath(each) for each in logs]
    if reading.requests is not None:
        whole_number("requests", reading.requests, 1)
    if len(names) == 1 and is_generated(names[0]):
        if reading.sessions or reading.fields or set(reading.by) - {"scope", "session"}:
            raise InputError(
                f"{names[0]} is a generated workload: it takes neither --sessions nor --field, "
                "and --by takes only scope or session"
            )
        return named_trace(names[0], reading.seed, reading.requests or default_count)
    if names == [_SAMPLE] and not Path(_SAMPLE).exists():
        sample = Path(__file__).with_name("sample.jsonl")
        return replace(read_trace([str(sample)], reading), name="the sample log")
    for name in names:
        if name != "-" and not Path(name).exists():
            raise InputError(
                f"{name} is no file or folder. In place of files, you can name one of these: "
                f"{', '.join([*TRACE_NAMES, _SAMPLE])}"
            )
    return read_trace(names, reading)
