"""What became of one request, from the events of its streamed reply."""

import json
from dataclasses import dataclass
from math import isnan, nan
from typing import Literal, TypeAlias

Fate: TypeAlias = Literal["ok", "error", "stream_error", "timeout", "short_reply", "rate_limited"]


def at(value: object, *path: str | int) -> object:
    """Follow keys and positions into JSON. None where it has another shape."""
    for step in path:
        if isinstance(value, dict):
            value = value.get(step)
        elif isinstance(value, list) and isinstance(step, int) and step < len(value):
            value = value[step]
        else:
            return None
    return value


def count_at(value: object, *path: str | int) -> int | None:
    found = at(value, *path)
    return found if type(found) is int and 0 <= found < 2**40 else None


@dataclass(slots=True)
class Answer:
    """Times are by `perf_counter`."""

    sent_s: float
    late_s: float = 0  # after it was due
    first_token_s: float = nan
    end_s: float = nan
    fate: Fate = "stream_error"  # until the stream has ended properly
    status: int | None = None
    detail: str = ""  # the server's words on a failure. They may quote the prompt.
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    reply_tokens: int | None = None
    finish_reason: object = None
    text: str = ""

    def take(self, data: bytes, now_s: float) -> None:
        """Read one event. Raise ValueError if it is an error, or no JSON."""
        event = json.loads(data)
        if error := at(event, "error") or (at(event, "object") == "error" and event):
            raise ValueError(at(error, "message") or error)
        if isinstance(choice := at(event, "choices", 0), dict):
            delta = choice.get("delta")
            parts = (at(delta, name) for name in ("content", "reasoning_content", "reasoning"))
            text = choice.get("text") or next(filter(None, parts), "")
            self.text += str(text)
            self.finish_reason = choice.get("finish_reason") or self.finish_reason
            # A chat stream opens with the role alone, but a real first token may have no text.
            only_role = at(delta, "role") and not (text or at(delta, "tool_calls"))
            if isnan(self.first_token_s) and (self.finish_reason or not only_role):
                self.first_token_s = now_s
        if usage := at(event, "usage"):
            self.prompt_tokens = count_at(usage, "prompt_tokens")
            self.reply_tokens = count_at(usage, "completion_tokens")
        if usage or at(event, "timings"):
            counts = (
                count_at(usage, "prompt_tokens_details", "cached_tokens"),
                count_at(usage, "prompt_cache_hit_tokens"),
                count_at(event, "timings", "cache_n"),
                self.cached_tokens,
            )
            self.cached_tokens = next((each for each in counts if each is not None), None)

    def conclude(self, asked_tokens: int) -> None:
        if self.finish_reason in (None, "error", "abort"):
            self.detail = "the stream ended before the reply did"
        elif self.reply_tokens is None:
            self.fate = "ok" if self.finish_reason == "length" else "short_reply"
        else:
            self.fate = "ok" if self.reply_tokens >= asked_tokens else "short_reply"
