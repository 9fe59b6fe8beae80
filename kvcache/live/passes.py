"""Send a trace once, at its own times or in a closed loop."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf
from time import perf_counter

from kvcache.live.client import Client, Payload
from kvcache.live.stream import Answer
from kvcache.serving.arrivals import Arrivals

_WATCH_S = 0.02


@dataclass
class Pass:
    """It fills as replies end, so that an interrupted one keeps what it has."""

    defeated: bool
    round: int
    start_s: float = 0
    answers: dict[int, Answer] = field(default_factory=dict)  # by the request's number
    stalls_s: list[float] = field(default_factory=list)  # how late a timer rang in the client
    server_hit_tokens: float | None = None  # by the server's own counter
    is_whole: bool = False


async def send_pass(
    client: Client,
    payloads: Sequence[Payload],
    arrivals: Arrivals,
    record: Pass,
    on_answer: Callable[[], None] = lambda: None,
) -> None:
    """Each request is a task of its own, so a slow reply never delays the next arrival."""
    ended = asyncio.Event()

    async def send(number: int, due_s: float) -> None:
        late_s = perf_counter() - record.start_s - due_s
        answer = record.answers[number] = await client.send(payloads[number])
        answer.late_s, answer.text = max(0, late_s), ""
        arrivals.ended(number, answer.end_s - record.start_s)
        on_answer()
        ended.set()

    async def watch() -> None:
        while True:
            due_s = perf_counter() + _WATCH_S
            await asyncio.sleep(_WATCH_S)
            record.stalls_s.append(perf_counter() - due_s)

    record.start_s = perf_counter()
    async with asyncio.TaskGroup() as tasks:
        watcher = tasks.create_task(watch())
        while len(record.answers) < len(payloads):
            wait_s = arrivals.next_s() - (perf_counter() - record.start_s)
            if wait_s <= 0:
                tasks.create_task(send(*arrivals.take()))
                await asyncio.sleep(0)
                continue
            ended.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(None if wait_s == inf else wait_s):
                    await ended.wait()
        watcher.cancel()
    record.is_whole = True
