"""Does a hit change what the model says?"""

from dataclasses import dataclass, replace

import numpy as np

from kvcache.live.client import Client
from kvcache.live.payloads import Writer
from kvcache.traces.trace import Trace

SAMPLE_PROMPTS, _REPLY_TOKENS = 8, 16


@dataclass
class Outputs:
    """Greedy replies to one prompt, first as a miss and then as a hit."""

    compared: int = 0
    differing: int = 0


def sample_of(trace: Trace) -> Trace:
    numbers = np.unique(np.linspace(0, len(trace.requests) - 1, SAMPLE_PROMPTS).astype(int))
    requests = [replace(trace.requests[at], reply_length=_REPLY_TOKENS) for at in numbers]
    return replace(trace, requests=requests)


async def compare_outputs(
    client: Client, writer: Writer, trace: Trace, counts_hits: bool, outputs: Outputs
) -> None:
    sample = sample_of(trace)
    for request in sample.requests:
        [payload] = writer.payloads(
            replace(sample, requests=[request]), defeated=False, free_output=True
        )
        miss, hit = await client.send(payload), await client.send(payload)
        answered = {miss.fate, hit.fate} <= {"ok", "short_reply"}
        if answered and (not counts_hits or (hit.cached_tokens or 0) > (miss.cached_tokens or 0)):
            outputs.compared += 1
            outputs.differing += miss.text != hit.text
