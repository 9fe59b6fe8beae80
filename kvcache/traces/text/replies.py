"""A logged response, whole or as a stream of events: what was said, and what the server counted."""

import json
from dataclasses import dataclass

from kvcache.errors import InputError
from kvcache.tokens import Tokens, compact
from kvcache.traces.envelope import Envelope
from kvcache.traces.record import Json, Record, looks_like_json
from kvcache.traces.text.chat import Message
from kvcache.traces.text.messages import MessageReader

_MAX_DEPTH = 4
_MARKS = ("choices", "usage", "output", "role", "stop_reason", "output_ids", "meta_info")
_WRAPPERS = ("body", "response", "content", "text", "message", "result", "body_raw", "chunks")


@dataclass
class Reply:
    message: Message | None = None
    tokens: Tokens | None = None
    length: int | None = None
    cached_tokens: int | None = None
    prompt_length: int | None = None
    hid_reasoning: bool = False
    response_id: str | None = None


def token_ids(record: Record, field: str, listed: Json) -> Tokens:
    try:
        return compact(listed)
    except InputError as error:
        record.fail(field, str(error))


def reply_in(envelope: Envelope, reader: MessageReader, only_given: bool) -> Reply | None:
    for layer in envelope.layers[:1] if only_given else envelope.layers:
        record = layer.record
        names = [*layer.columns.reply, *layer.columns.reply_length]
        for name in names:
            if reply := _read(record, name, reader, 0):
                if usage := record.child("usage"):
                    _count(usage, reply)
                return reply
        if record.first("choices", "usage"):
            return _from_body(record, reader)
    return None


def _read(holder: Record, field: str, reader: MessageReader, depth: int) -> Reply | None:
    value = holder.fields.get(field)
    if isinstance(value, str):
        if value.lstrip().startswith(("data:", "event:")):
            return _from_events(holder, field, _events(value), reader)
        if not (looks_like_json(value) and any(f'"{mark}"' in value for mark in _MARKS)):
            # Deeper down, plain text is an error page and not what the model said.
            return Reply(Message(role="assistant", content=value)) if value and not depth else None
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):  # a model's answer may merely look like a response
            return Reply(Message(role="assistant", content=value))
    if isinstance(value, list) and value:
        if not isinstance(value[0], (dict, str)):
            return Reply(tokens=token_ids(holder, field, value))
        if isinstance(value[0], str):
            return Reply(Message(role="assistant", content=value[0]))
        if "choices" in value[0] or value[0].get("type") in ("message_start", "response.created"):
            return _from_events(holder, field, value, reader)
        value = {"output": value}
    if not isinstance(value, dict) or depth > _MAX_DEPTH:
        return None
    body = holder.nested(field, value)
    if body.first(*_MARKS) or body.first("tool_calls"):
        return _from_body(body, reader)
    return next(filter(None, (_read(body, name, reader, depth + 1) for name in _WRAPPERS)), None)


def _from_body(body: Record, reader: MessageReader) -> Reply:
    reply = Reply(response_id=body.label("id") if body.first("id") else None)
    fields = body.fields
    said: list[Message] = []
    if fields.get("choices"):
        choice = next(body.records("choices"))
        said = reader.message(choice.child("message") or choice, "assistant")
        if choice.fields.get("token_ids"):
            reply.tokens = token_ids(choice, "token_ids", choice.items("token_ids"))
    elif isinstance(fields.get("output"), list):
        blocks = all(isinstance(each, dict) and "text" in each for each in fields["output"])
        said = (
            reader.message(body.nested("", {"content": fields["output"]}), "assistant")
            if blocks
            else reader.messages(body, "output")
        )
    elif fields.get("output_ids"):
        reply.tokens = token_ids(body, "output_ids", body.items("output_ids"))
    elif body.first("content", "text", "tool_calls"):
        said = reader.message(body, "assistant")
    reply.message = next((each for each in said if each["role"] == "assistant"), None)
    if usage := body.child("usage", "meta_info"):
        _count(usage, reply)
    return reply


def _count(usage: Record, reply: Reply) -> None:
    reply.length = usage.optional_count("completion_tokens", "output_tokens")
    reply.prompt_length = usage.optional_count("prompt_tokens", "input_tokens")
    details = usage.child("prompt_tokens_details", "input_tokens_details")
    reply.cached_tokens = (details or usage).optional_count("cached_tokens")
    if reply.cached_tokens is None:
        names = ("cache_read_input_tokens", "prompt_cache_hit_tokens")
        reply.cached_tokens = usage.optional_count(*names)
    if usage.first("cache_read_input_tokens") and not usage.first("prompt_tokens"):
        # Anthropic counts the tokens read from and written to its cache apart from the rest.
        written = usage.optional_count("cache_creation_input_tokens") or 0
        reply.prompt_length = (reply.prompt_length or 0) + (reply.cached_tokens or 0) + written
    if details := usage.child("completion_tokens_details", "output_tokens_details"):
        shown = reply.message and reply.message.get("reasoning_content")
        reply.hid_reasoning = bool(details.optional_count("reasoning_tokens") and not shown)


def _events(stream: str) -> list[Json]:
    """A stream that was cut short keeps the events that arrived."""
    events = []
    for line in stream.split("\n"):
        if line.startswith("data:") and looks_like_json(line[5:]):
            try:
                events.append(json.loads(line[5:]))
            except (ValueError, RecursionError):
                break
    return events


def _from_events(holder: Record, field: str, events: list[Json], reader: MessageReader) -> Reply:
    """Put together the body that the same request would have got without streaming."""
    message: dict[str, Json] = {"role": "assistant"}
    parts: dict[str, dict[str, Json]] = {}  # tool calls, or Anthropic's blocks, by their index
    usage: dict[str, Json] = {}
    for index, each in enumerate(events):
        event = holder.nested(f"{field}[{index}]", each)
        if event.fields.get("type") == "response.completed" and (whole := event.child("response")):
            return _from_body(whole, reader)
        counted = (event.child("message") or event).child("usage")
        usage |= {
            name: value
            for name, value in (counted.fields if counted else {}).items()
            if value is not None
        }
        if block := event.child("content_block"):
            parts[event.label("index")] = dict(block.fields)
        elif event.fields.get("type") == "content_block_delta" and (delta := event.child("delta")):
            _append(
                parts.setdefault(event.label("index"), {}),
                delta,
                "text",
                "thinking",
                "partial_json",
            )
        for choice in event.records("choices") if event.fields.get("choices") else ():
            if not choice.fields.get("index"):
                delta = choice.child("delta") or choice
                _append(message, delta, "content", "text", "reasoning_content", "reasoning")
                for call in delta.records("tool_calls") if delta.fields.get("tool_calls") else ():
                    part = parts.setdefault(str(call.fields.get("index")), {"type": "tool_use"})
                    _append(part, call, "id")
                    _append(part, call.child("function") or call, "name", "arguments")
    for part in parts.values():
        if "partial_json" in part:
            part["arguments"] = part.pop("partial_json")
    if parts:
        message["content"] = [message.get("content", ""), *parts.values()]
    return _from_body(holder.nested(field, message | {"usage": usage}), reader)


def _append(whole: dict[str, Json], delta: Record, *names: str) -> None:
    for name in names:
        if delta.fields.get(name):
            whole[name] = str(whole.get(name) or "") + delta.text(name)
