"""Prompts and chats, through a model's tokenizer and chat template."""

import json
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np

from kvcache.errors import InputError
from kvcache.traces.readers.reader import ONE_SCOPE, Reader, Row, Tokenizer
from kvcache.traces.readers.source import Record

Message = dict[str, Any]

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "function": "tool",
    "observation": "tool",
}


class _TextReader(Reader):
    @cached_property
    def tokenizer(self) -> Tokenizer:
        if self.options.load_tokenizer is None:
            raise InputError(f"a trace of {self.format} needs a tokenizer: name a --model")
        return self.options.load_tokenizer()

    def row(self, record: Record, body: Record, field: str, encode: Callable[[], list[int]]) -> Row:
        try:
            tokens = np.array(encode(), np.int64)
        except InputError as error:
            body.fail(field, str(error))
        # Different models share no KV.
        scope = "/".join(filter(None, [record.text("scope", ONE_SCOPE), body.text("model", "")]))
        return Row(self.timestamp(record), scope, tokens, len(tokens))

    def turns(
        self, record: Record, body: Record, field: str, messages: list[Message]
    ) -> Iterator[Row]:
        """One request for each model turn of a recorded conversation, or one for a request."""
        if not messages:
            body.reject(field, "at least one message")
        ends = [len(messages)]
        if messages[-1]["role"] == "assistant" or field == "conversations":
            roles = [message["role"] for message in messages]
            ends = [end for end, role in enumerate(roles) if end and role == "assistant"]
            ends += [len(messages)] if roles[-1] != "assistant" else []
            if not ends:
                body.fail(field, "nothing comes before the model's turn")
            note = "A recorded conversation is one request for each model turn, one after another."
            self.notes += [note] if note not in self.notes else []
        tools, chat = _tools(body), self.tokenizer.chat
        for end in ends:
            yield self.row(record, body, field, partial(chat, messages[:end], tools))

    def finish(self, files: dict[str, list[Row]]) -> None:
        self.notes += self.tokenizer.notes


class OpenAi(_TextReader):
    format = "OpenAI requests"

    def rows(self, record: Record) -> Iterator[Row]:
        body = record.nested("body", record.fields["body"]) if "body" in record.fields else record
        if "prompt" in body.fields and "messages" not in body.fields:
            yield self.row(
                record, body, "prompt", partial(self.tokenizer.prompt, body.text("prompt"))
            )
        else:
            messages = [_message(each) for each in body.records("messages")]
            yield from self.turns(record, body, "messages", messages)


class PromptLines(OpenAi):
    format = "prompt lines"


class ShareGpt(_TextReader):
    format = "ShareGPT"

    def rows(self, record: Record) -> Iterator[Row]:
        system = record.fields.get("system") and record.text("system")
        messages: list[Message] = [{"role": "system", "content": system}] if system else []
        for turn in record.records("conversations"):
            message: Message = {"role": _role(turn, "from")}
            if turn.text("from").lower() == "function_call":
                calls = _embedded_json(turn, "value")
                message["content"] = ""
                message["tool_calls"] = [
                    _function(call) for call in (calls if isinstance(calls, list) else [calls])
                ]
            elif isinstance(turn.fields.get("value"), str):
                message["content"] = turn.fields["value"]
            else:
                turn.reject("value", "text")
            messages.append(message)
        return self.turns(record, record, "conversations", messages)


def _role(message: Record, field: str) -> str:
    role = _ROLES.get(message.text(field).lower())
    if role is None:
        message.reject(field, f"one of {', '.join(_ROLES)}")
    return role


def _message(message: Record) -> Message:
    content = message.fields.get("content")
    if isinstance(content, list):
        # An image or a sound has no `text`, and its tokens can't be known from here.
        content = "".join(part.text("text") for part in message.records("content"))
    elif content is None and message.fields.get("tool_calls"):
        content = ""
    elif not isinstance(content, str):
        message.reject("content", "text")
    return {**message.fields, "role": _role(message, "role"), "content": content}


def _tools(body: Record) -> list[Any]:
    field = "functions" if "functions" in body.fields else "tools"
    tools = body.fields.get(field) or []
    if isinstance(tools, str):
        tools = _embedded_json(body, field)
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        body.reject(field, "a list of objects")
    return [tool if "type" in tool else _function(tool) for tool in tools]


def _function(definition: object) -> dict[str, object]:
    return {"type": "function", "function": definition}


def _embedded_json(record: Record, field: str) -> Any:
    text = record.text(field)
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        record.reject(field, "JSON inside the text")
