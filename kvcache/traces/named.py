"""Traces that are made, not read."""

from itertools import islice

import numpy as np

from kvcache.errors import InputError
from kvcache.traces.reference import REFERENCE_TRACES, reference_trace
from kvcache.traces.trace import Trace
from kvcache.traces.workloads import WORKLOADS

TRACE_NAMES = (*REFERENCE_TRACES, *WORKLOADS)


def named_trace(name: str, seed: int = 7, count: int = 150) -> Trace:
    """A reference trace, which is fixed, or `count` requests of a seeded workload."""
    if name in REFERENCE_TRACES:
        return reference_trace(name)
    if name not in WORKLOADS:
        raise InputError(f"unknown trace {name!r}; the known ones are {', '.join(TRACE_NAMES)}")
    return Trace(name, list(islice(WORKLOADS[name](np.random.default_rng(seed)), count)))
