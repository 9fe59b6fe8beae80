"""Seeded, made-up traffic. Each generator yields requests for as long as it is asked."""

from __future__ import annotations  # numpy.random loads only when a workload is made

from collections import deque
from collections.abc import Callable, Iterator
from itertools import count, cycle

import numpy as np

from kvcache.tokens import TokenIds
from kvcache.traces.trace import Request

VOCAB = 32  # every model's vocabulary holds these
_SCOPE = "tenant-0"


def _text(rng: np.random.Generator, shortest: int, longest: int) -> TokenIds:
    return rng.integers(0, VOCAB, rng.integers(shortest, longest + 1))


def serial_tokens(serial: int) -> list[int]:
    """Four tokens that differ for a million consecutive numbers."""
    return [serial // VOCAB**digit % VOCAB for digit in range(4)]


def _zipf_weights(items: int) -> list[float]:
    total = sum(1 / rank for rank in range(1, items + 1))
    return [1 / rank / total for rank in range(1, items + 1)]


def chat(rng: np.random.Generator) -> Iterator[Request]:
    """24 conversations at a time under one system prompt. Most end early, and a few go on."""
    system = _text(rng, 32, 32)
    sessions = map(str, count())
    conversations = [(system, 0, next(sessions)) for _ in range(24)]
    while True:
        speaker = rng.integers(len(conversations))
        history, turns, session = conversations[speaker]
        prompt = np.concatenate([history, _text(rng, 8, 48)])
        if turns < 11 and rng.random() < (0.8 if turns else 0.45):
            reply = _text(rng, 16, 48)
            conversations[speaker] = (np.concatenate([prompt, reply]), turns + 1, session)
            yield Request(_SCOPE, prompt, reply=reply, session=session)
        else:
            conversations[speaker] = (system, 0, next(sessions))
            yield Request(_SCOPE, prompt, session=session)


def system_prompts(rng: np.random.Generator) -> Iterator[Request]:
    """40 tenants of Zipf popularity. Each uses one of 8 system prompts, but they share no KV."""
    prompts = [_text(rng, 64, 256) for _ in range(8)]
    weights = _zipf_weights(40)
    while True:
        tenant = rng.choice(len(weights), p=weights)
        system = prompts[tenant % len(prompts)]
        yield Request(f"tenant-{tenant}", np.concatenate([system, _text(rng, 8, 32)]))


def retrieval(rng: np.random.Generator) -> Iterator[Request]:
    """An instruction, 3 of 30 documents of Zipf popularity in a random order, and a question."""
    instruction = _text(rng, 24, 24)
    documents = [_text(rng, 48, 96) for _ in range(30)]
    weights = _zipf_weights(len(documents))
    while True:
        chosen = rng.permutation(rng.choice(len(documents), 3, replace=False, p=weights))
        parts = [instruction, *(documents[index] for index in chosen), _text(rng, 8, 24)]
        yield Request(_SCOPE, np.concatenate(parts))


def agent(rng: np.random.Generator) -> Iterator[Request]:
    """4 agents with the same tools. Each context grows by a step, and ends near 1,000 tokens."""
    tools = _text(rng, 128, 128)
    sessions = map(str, count())
    agents = deque((tools, next(sessions)) for _ in range(4))
    while True:
        history, session = agents.popleft()
        context = np.concatenate([history, _text(rng, 16, 64)])
        yield Request(_SCOPE, context, session=session)
        finished = len(context) > 960 or rng.random() < 0.02
        next_step = (tools, next(sessions)) if finished else (context, session)
        agents.insert(int(rng.integers(len(agents) + 1)), next_step)


def loop(rng: np.random.Generator) -> Iterator[Request]:
    """48 prompts of 129 tokens in a fixed order. LRU needs room for all 6,144 stored tokens."""
    prompts = [_text(rng, 129, 129) for _ in range(48)]
    return (Request(_SCOPE, prompt) for prompt in cycle(prompts))


def no_reuse(rng: np.random.Generator) -> Iterator[Request]:
    """Prompts that differ in their first four tokens: what a cache costs when it can't help."""
    for serial in count(int(rng.integers(VOCAB**4))):
        yield Request(_SCOPE, np.concatenate([serial_tokens(serial), _text(rng, 60, 252)]))


WORKLOADS: dict[str, Callable[[np.random.Generator], Iterator[Request]]] = {
    "chat": chat,
    "system-prompts": system_prompts,
    "retrieval": retrieval,
    "agent": agent,
    "loop": loop,
    "no-reuse": no_reuse,
}
