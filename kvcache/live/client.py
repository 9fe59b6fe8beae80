"""The one place that talks to a server. It contacts only the URL given, and follows no redirect."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter
from types import SimpleNamespace
from typing import Self
from urllib.parse import urlsplit

import aiohttp

from kvcache.errors import InputError, first_line
from kvcache.live.stream import Answer, at

_KEY_VARIABLES = ("KVCACHE_API_KEY", "OPENAI_API_KEY")
_MOST_PAGE_BYTES, _MOST_EVENT_BYTES, _MOST_DETAIL_CHARACTERS = 16 * 1024**2, 1024**2, 300
_PAGE_TIMEOUT = aiohttp.ClientTimeout(total=10)


@dataclass(frozen=True, slots=True)
class Payload:
    path: str
    body: bytes
    reply_tokens: int


def root_of(url: str) -> str:
    """Users give the root, or `/v1`, or a whole endpoint."""
    try:
        parts = urlsplit(url.strip())
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    # The URL is not repeated here, since it may hold a secret.
    if not valid:
        raise InputError("the server's URL must look like http://127.0.0.1:8000")
    if "@" in parts.netloc or parts.query:
        raise InputError(f"the URL may hold no password or query: put a key in {_KEY_VARIABLES[0]}")
    path = re.sub(r"/v1(/(chat/)?completions|/models)?$", "", parts.path.rstrip("/"))
    return f"{parts.scheme}://{parts.netloc}{path}"


class Client:
    def __init__(self, url: str, timeout_s: float) -> None:
        self.root = root_of(url)
        self._timeout_s = timeout_s
        self._key = next(filter(None, map(os.environ.get, _KEY_VARIABLES)), "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(
                f"the key in {' or '.join(_KEY_VARIABLES)} has characters that no key has"
            )

    async def __aenter__(self) -> Self:
        key = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        tracing = aiohttp.TraceConfig()
        tracing.on_connection_create_end.append(_start_the_clock)
        self._session = aiohttp.ClientSession(
            # Each request has a connection of its own. So none waits for another's, and none is
            # lost on one that llama.cpp has closed after a stream without saying so.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            trace_configs=[tracing],
            headers={"Content-Type": "application/json", "Accept-Encoding": "identity", **key},
            timeout=aiohttp.ClientTimeout(total=self._timeout_s, ceil_threshold=float("inf")),
            cookie_jar=aiohttp.DummyCookieJar(),
            read_bufsize=_MOST_EVENT_BYTES,
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    def without_key(self, text: object) -> str:
        whole = str(text).replace(self._key, "[the key]") if self._key else str(text)
        return " ".join(whole.split())[:_MOST_DETAIL_CHARACTERS]

    async def page(self, path: str) -> str:
        """Empty where the server has no such page."""
        with suppress(aiohttp.ClientError, TimeoutError):
            get = self._session.get(self.root + path, allow_redirects=False, timeout=_PAGE_TIMEOUT)
            async with get as response:
                if response.status == 200:
                    return await _text(response)
        return ""

    async def json(self, path: str) -> object:
        with suppress(ValueError, RecursionError):
            return json.loads(await self.page(path))
        return None

    async def send(self, payload: Payload) -> Answer:
        answer = Answer(perf_counter())
        try:
            post = self._session.post(
                self.root + payload.path,
                data=payload.body,
                allow_redirects=False,
                trace_request_ctx=answer,
            )
            async with post as response:
                answer.status = response.status
                if response.status == 200:
                    await _read_events(response, answer)
                    answer.conclude(payload.reply_tokens)
                else:
                    answer.fate = "rate_limited" if response.status == 429 else "error"
                    answer.detail = self.without_key(await _complaint(response))
        except TimeoutError:
            answer.fate, answer.detail = (
                "timeout",
                f"no whole reply came within {self._timeout_s:g} s",
            )
        except (
            aiohttp.ClientError,
            aiohttp.http.HttpProcessingError,
            ValueError,
            RecursionError,
        ) as error:
            answer.fate = "stream_error" if answer.status == 200 else "error"
            answer.detail = self.without_key(first_line(error))
        answer.end_s = perf_counter()
        return answer


async def _start_the_clock(_session: object, context: SimpleNamespace, _event: object) -> None:
    """Real clients keep their connections, so making one is no part of TTFT."""
    if isinstance(answer := context.trace_request_ctx, Answer):
        answer.sent_s = perf_counter()


async def _read_events(response: aiohttp.ClientResponse, answer: Answer) -> None:
    async for line in response.content:
        if line.startswith(b"error:"):
            raise ValueError(line.decode(errors="replace"))
        if line.startswith(b"data:") and (data := line[5:].strip()) not in (b"[DONE]", b""):
            answer.take(data, perf_counter())


async def _text(response: aiohttp.ClientResponse) -> str:
    body = bytearray()
    while len(body) < _MOST_PAGE_BYTES and (part := await response.content.readany()):
        body += part
    return body.decode(errors="replace")


async def _complaint(response: aiohttp.ClientResponse) -> str:
    if 300 <= response.status < 400:
        return "it redirects, and no redirect is followed"
    text = await _text(response)
    with suppress(ValueError):
        return str(at(json.loads(text), "error", "message") or text)
    return text
