"""The trace files that a study names."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from . import adapter
from .support import need

# asv runs each benchmark in a scratch folder, so a relative path starts at the checkout.
CHECKOUT = Path(os.environ.get("KVCACHE_CHECKOUT", adapter.ROOT))
# Results are stored under these names, so they are parameters whether or not the files are here.
PUBLIC = ["conversation_trace.jsonl", "synthetic_trace.jsonl", "agent-sessions"]


def _listed() -> dict[str, Path]:
    """KVCACHE_TRACES, by file name: a whole path would tie the results to one machine."""
    paths = list(filter(None, os.environ.get("KVCACHE_TRACES", "").split(os.pathsep)))
    by_name = {Path(path).name: CHECKOUT / path for path in paths}
    if len(by_name) < len(paths):
        raise ValueError(f"KVCACHE_TRACES lists two paths with the same last part: {paths}")
    return by_name


TRACE_FILES = list(dict.fromkeys([*PUBLIC, *_listed()]))


def is_file(name: str) -> bool:
    """A plain word is taken for a generated trace, which an older commit may lack."""
    if adapter.is_generated(name):
        return False
    return name in TRACE_FILES or Path(name).stem != name or (CHECKOUT / name).exists()


def read(name: str, **reading: object) -> Any:
    """`name` is the last part of a path in KVCACHE_TRACES, or a path from the checkout."""
    path = _listed().get(name, CHECKOUT / Path(name).expanduser())
    if not path.exists():
        if name in PUBLIC and name not in _listed():
            raise NotImplementedError("KVCACHE_TRACES does not list this file")
        raise FileNotFoundError(f"the study names the trace {name!r}, but there is no {path}")
    if reading.get("tokenizer"):
        need("transformers", "jinja2")
    if path.suffix.lower() == ".parquet":
        need("pyarrow")
    try:
        return adapter.read_trace(str(path), **reading)
    except ValueError as error:
        error.add_note('A grid study takes such flags as `reading = {"tokenizer": "NAME"}`.')
        raise


def trace(name: str, count: int) -> Any:
    """A whole file, or `count` requests of a generated trace."""
    return read(name) if is_file(name) else adapter.named_trace(name, count=count)


def renumbered(requests: list[Any]) -> list[Any]:
    """The same prompts with ids from 0 up and no gaps, so that a decoder's table stays small."""
    ids = np.unique(np.concatenate([each.tokens for each in requests]))
    make = adapter.request_maker()
    return [make(each.scope, ids.searchsorted(each.tokens)) for each in requests]
