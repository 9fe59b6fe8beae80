"""The short series of requests from which `calibrate` learns a server's costs."""

from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from kvcache.errors import InputError
from kvcache.live.client import Client
from kvcache.live.passes import Pass, send_pass
from kvcache.live.payloads import Writer
from kvcache.live.server import Server
from kvcache.live.stream import Answer
from kvcache.serving.arrivals import Arrivals
from kvcache.traces.trace import Request, Trace

LONGEST_TOKENS, _SHORTEST_TOKENS, _UNTOLD_CONTEXT_TOKENS = 16_384, 128, 2048
_LONGEST_PREFILL_S = 0.9  # prompts stop doubling here, so that a slow server is done in time too
_REPLY_TOKENS = 16
MOST_REQUESTS = 250


@dataclass(frozen=True)
class Probe:
    """Requests to an idle server, as they were really sent, and what became of them."""

    trace: Trace
    answers: list[Answer]


def drift_between(first: list[Probe], second: list[Probe]) -> float:
    """How far apart the times of one probe are, in the mean over a series that was sent twice."""

    def total_s(probe: Probe) -> float:
        return sum(each.end_s - each.sent_s for each in probe.answers)

    ratios = [total_s(one) / total_s(other) for one, other in zip(first, second, strict=False)]
    return float(np.expm1(np.abs(np.log(ratios or [1])).mean()))


class Prober:
    def __init__(self, client: Client, writer: Writer, server: Server) -> None:
        self._client, self._writer, self._server = client, writer, server
        self._serials = count()

    def _request(
        self,
        length: int,
        reply: int,
        arrival_s: float = 0,
        like: Request | None = None,
        shared: int = 0,
    ) -> Request:
        tokens = np.full(max(length, 2), next(self._serials))
        if like:
            tokens[:shared] = like.tokens[:shared]
        return Request("probe", tokens, 0, arrival_s, None, reply, "in turn" if like else None)

    async def _send(self, requests: list[Request]) -> Probe:
        trace, record = Trace("probe", requests), Pass(defeated=False, round=0)
        payloads = list(self._writer.payloads(trace, defeated=False))
        await send_pass(self._client, payloads, Arrivals(requests, 1, None), record)
        answers = [record.answers[at] for at in range(len(requests))]
        for request, answer in zip(requests, answers, strict=True):
            if answer.fate not in ("ok", "short_reply"):
                raise InputError(
                    f"a probe of {request.length:,} tokens failed with status {answer.status}: "
                    f"{answer.detail}"
                )
        sent = [
            replace(
                request,
                tokens=np.resize(request.tokens, answer.prompt_tokens or request.length),
                length=0,
                arrival_s=answer.sent_s - record.start_s,
                reply_length=answer.reply_tokens or request.reply_length,
            )
            for request, answer in zip(requests, answers, strict=True)
        ]
        return Probe(Trace("probe", sent), answers)

    async def longest_tokens(self) -> int:
        """It warms the server up, too."""
        server = self._server
        room = (
            min(server.context_tokens or _UNTOLD_CONTEXT_TOKENS, server.kv_tokens or 2**40)
            - 8 * _REPLY_TOKENS
        )
        most, tokens = min(LONGEST_TOKENS, max(room, 32)), _SHORTEST_TOKENS
        await self._send([self._request(32, 4) for _ in range(4)])
        while tokens < most:
            [answer] = (await self._send([self._request(tokens, 1)])).answers
            if answer.first_token_s - answer.sent_s > _LONGEST_PREFILL_S:
                break
            tokens *= 2
        return min(tokens, most)

    async def _together(self, requests: int, length: int, reply: int = _REPLY_TOKENS) -> Probe:
        fitting = (self._server.kv_tokens or 2**40) // (length + 4 * reply)
        return await self._send(
            [self._request(length, reply) for _ in range(max(1, min(requests, fitting)))]
        )

    async def _hit(self, length: int, *suffixes: int) -> Probe:
        first = replace(self._request(length, 1), session="in turn")
        return await self._send(
            [first, *(self._request(length, 4, 0, first, (length - each) | 1) for each in suffixes)]
        )

    async def to_fit(self, longest: int) -> list[Probe]:
        """Prefill by length, decoding by batch and context, hits, and prefill amid decoding."""
        alone = [
            16,
            16,
            longest // 32,
            longest // 16,
            longest // 8,
            longest // 4,
            longest // 2,
            longest,
        ]
        probes = [await self._together(1, each) for each in alone]
        batches = [(4, 16), (16, 16), (32, 16), (4, longest // 2), (8, longest // 8)]
        probes += [await self._together(*each) for each in batches]
        probes.append(await self._hit(longest, longest // 32, longest // 8, longest // 4))
        probes.append(await self._hit(longest // 2, 8, longest // 16))
        probes.append(await self._at_random(longest, probes[5], seed=1))
        return probes

    async def to_score(self, longest: int) -> list[Probe]:
        """Other lengths, batches and times than the fit has seen."""
        shapes = [
            (1, longest // 20),
            (1, longest // 6),
            (1, longest // 3),
            (1, 3 * longest // 4),
            (3, longest // 5),
            (10, longest // 24),
        ]
        probes = [await self._together(*each, reply=12) for each in shapes]
        probes.append(await self._hit(2 * longest // 3, longest // 10, longest // 20))
        return [*probes, await self._at_random(longest, probes[1], seed=2)]

    async def _at_random(self, longest: int, like: Probe, seed: int) -> Probe:
        """At a moderate load. `like` is one request of about the mean length."""
        random, [answer] = np.random.default_rng(seed), like.answers
        arrivals_s = random.exponential(
            1.5 * (answer.first_token_s - answer.sent_s) + (answer.end_s - answer.sent_s) / 3, 10
        ).cumsum()
        lengths = random.integers(longest // 8, 3 * longest // 8, len(arrivals_s))
        return await self._send(
            [
                self._request(int(length), _REPLY_TOKENS, float(at_s))
                for length, at_s in zip(lengths, arrivals_s, strict=True)
            ]
        )
