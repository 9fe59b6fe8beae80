"""Find the trace that a command names."""

from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from kvcache.errors import InputError
from kvcache.traces.named import TRACE_NAMES, named_trace
from kvcache.traces.read import read_trace
from kvcache.traces.readers.reader import Tokenizer
from kvcache.traces.shorten import first_requests
from kvcache.traces.trace import Trace


def is_generated(name: str) -> bool:
    """A known name wins over a file of that name, which ./name still reaches."""
    return name in TRACE_NAMES


def _tokenizer(model: str) -> Tokenizer:
    from kvcache.pretrained.tokenizer import ChatTokenizer

    return ChatTokenizer(model)


def find_trace(names: Sequence[str], arguments: Namespace, seed: int, default_count: int) -> Trace:
    if len(names) == 1 and is_generated(names[0]):
        trace = named_trace(names[0], seed, arguments.requests or default_count)
    else:
        for name in names:
            if name != "-" and not Path(name).exists():
                raise InputError(
                    f"{name} is no file or folder, nor, on its own, one of {', '.join(TRACE_NAMES)}"
                )
        load_tokenizer = partial(_tokenizer, arguments.model) if arguments.model else None
        trace = read_trace(names, arguments.block_size, load_tokenizer)
    return first_requests(trace, arguments.requests)
