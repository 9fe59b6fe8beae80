"""Exact hit counts of the policies that have no plain twin in tests/plain.py."""

import pytest

from kvcache import CountingModel
from kvcache.measure.experiment import Experiment
from kvcache.traces.named import named_trace

# Tokens reused by 2,000 requests, in pages of 16, with room for 1,024 and for 4,096 tokens.
PINNED = {
    ("paged-s3fifo", "chat"): (119280, 220304),
    ("paged-s3fifo", "system-prompts"): (186688, 285184),
    ("paged-s3fifo", "retrieval"): (127984, 207088),
    ("paged-s3fifo", "agent"): (626768, 963344),
    ("paged-s3fifo", "loop"): (0, 75520),
    ("adaptive", "chat"): (125056, 264800),
    ("adaptive", "system-prompts"): (157008, 277296),
    ("adaptive", "retrieval"): (124032, 182864),
    ("adaptive", "agent"): (645104, 963344),
    ("adaptive", "loop"): (39936, 159744),
}


@pytest.mark.parametrize(("policy", "trace"), PINNED)
def test_hit_counts_are_pinned(policy, trace):
    requests = named_trace(trace, count=2000).requests
    reused = tuple(
        Experiment(CountingModel(1), requests, policy, room, 16).totals().reused_tokens
        for room in (1024, 4096)
    )
    assert reused == PINNED[policy, trace]
