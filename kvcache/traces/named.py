"""Traces that are made, not read."""

from kvcache.errors import InputError
from kvcache.traces.reference import REFERENCE_TRACES, reference_trace
from kvcache.traces.trace import Trace

TRACE_NAMES = (*REFERENCE_TRACES,)


def named_trace(name: str, seed: int = 7) -> Trace:
    if name not in TRACE_NAMES:
        raise InputError(f"unknown trace {name!r}; the known ones are {', '.join(TRACE_NAMES)}")
    return reference_trace(name)
