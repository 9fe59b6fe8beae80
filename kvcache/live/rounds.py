"""The passes of a live run, in their order."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, field

from kvcache.live.client import Client
from kvcache.live.outputs import Outputs, compare_outputs
from kvcache.live.passes import Pass, send_pass
from kvcache.live.payloads import Dialect, find_writer
from kvcache.live.server import Server, hit_tokens_so_far
from kvcache.live.summary import counts_hits
from kvcache.serving.arrivals import Arrivals
from kvcache.serving.scenario import Scenario
from kvcache.traces.trace import Trace


@dataclass
class Measured:
    """It fills as the run goes, so that an interrupted one keeps what it has."""

    passes: list[Pass] = field(default_factory=list)
    outputs: Outputs = field(default_factory=Outputs)
    dialect: Dialect = field(default_factory=Dialect)


async def measure(
    client: Client,
    server: Server,
    trace: Trace,
    load: Scenario,
    rounds: int,
    into: Measured,
    on_answer: Callable[[], None],
) -> None:
    async with client:
        writer = await find_writer(client, server, trace)
        into.dialect = writer.dialect
        for number in range(rounds):
            # The order alternates, so that a server that drifts favours neither side.
            for defeated in (bool(number % 2), not number % 2):
                payloads = list(writer.payloads(trace, defeated))
                gc.collect()  # between passes, since the collector is off during them
                before = await hit_tokens_so_far(client)
                into.passes.append(record := Pass(defeated, number))
                arrivals = Arrivals(trace.requests, load.speed, load.concurrency)
                await send_pass(client, payloads, arrivals, record, on_answer)
                if before is not None and (after := await hit_tokens_so_far(client)) is not None:
                    record.server_hit_tokens = max(0, after - before)
        await compare_outputs(client, writer, trace, counts_hits(into.passes), into.outputs)
