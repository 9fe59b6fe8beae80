"""A model's tokenizer and chat template, used as an engine uses them."""

import json
import os
import re
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from kvcache.errors import InputError, first_line
from kvcache.shapes.config import hub_trouble
from kvcache.traces.text.chat import Arguments, Chat, Message, tool_call
from kvcache.traces.text.splitting import PieceEncoder, TextTokens

_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_HELLO = Message(role="user", content="Hello")
_PROBE = "probe_text"
UNSEEN = "\U0010fffe\U0010ffff"  # two non-characters: they hide a tag from a template, and then go


class RefusedTextError(InputError):
    """One prompt can't be rendered or tokenised."""


class ChatTokenizer:
    def __init__(self, model: str, template_file: Path | str | None = None) -> None:
        self.notes: dict[str, None] = {}
        self._model = model
        self._own_template = _read_template(Path(template_file)) if template_file else None
        self._tokenizer = _load(model)
        backend = getattr(self._tokenizer, "backend_tokenizer", None)
        template = str(self._own_template or self._tokenizer.chat_template)
        self._pieces = backend and PieceEncoder(backend, template)

    def _encode(self, text: str) -> TextTokens:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RefusedTextError("the text holds half of a surrogate pair") from None
        if self._pieces:
            return self._pieces.encode(text)
        return np.array(self._tokenizer.encode(text, add_special_tokens=False), np.uint32)

    @cached_property
    def _around_a_prompt(self) -> list[TextTokens]:
        """The tokens that go before and after a prompt with no template, such as BOS."""
        whole, [inner, *_] = self._tokenizer.encode("a"), self._encode("a").tolist()
        start = whole.index(inner)
        after = whole[start + len(self._encode("a")) :]
        return [np.array(each, np.uint32) for each in (whole[:start], after)]

    def prompt(self, text: str, add_special_tokens: bool = True) -> TextTokens:
        before, after = self._around_a_prompt
        tokens = self._encode(text)
        return np.concatenate([before, tokens, after]) if add_special_tokens else tokens

    def chat(self, chat: Chat, date_s: float | None = None) -> TextTokens:
        return self._encode(self.render(chat, date_s))

    def reply(self, chat: Chat | None, message: Message, date_s: float | None = None) -> TextTokens:
        """What the model would have generated for this message, up to and with its stop token."""
        text, reasoning = message["content"], message.get("reasoning_content")
        if chat and (reasoning or message.get("tool_calls")):
            # Some templates put an empty reasoning block into the last message alone.
            after = [] if reasoning else [Message(role="tool", content="", tool_call_id="0" * 9)]
            settings = {**chat.settings, "add_generation_prompt": False}
            answered = Chat([*chat.messages, message, *after], chat.tools, settings)
            with suppress(RefusedTextError):
                before, whole = self.render(chat, date_s), self.render(answered, date_s)
                start = len(before)
                while not whole.startswith(before[:start]):  # it may have opened a reasoning block
                    start = before.rfind("\n", 0, start - 1) + 1
                text = whole[start:].partition(self._end_of_turn)[0]
        # The stop token is never fed back, so which one it is does not matter.
        return np.append(self._encode(text), np.uint32(self._tokenizer.eos_token_id or 0))

    @cached_property
    def _end_of_turn(self) -> str:
        answered = Chat([_HELLO, Message(role="assistant", content=_PROBE), _HELLO])
        tail = self.render(answered).partition(_PROBE)[2].strip()
        first = self._tokenizer.decode(self._encode(tail)[:1].tolist())
        return (
            first
            if first in self._tokenizer.added_tokens_encoder
            else tail.partition("Hello")[0] or "\0"
        )

    def render(self, chat: Chat, date_s: float | None = None) -> str:
        if not (self._own_template or self._tokenizer.chat_template):
            raise InputError(
                f"{self._model} has no chat template. Give one with --chat-template FILE, "
                "or name another --tokenizer"
            )
        calls = any("tool_calls" in message for message in chat.messages)
        if (chat.tools or calls) and not self._shows_tools:
            note = "The chat template has no place for tools, so they went in as JSON text."
            self.notes[note] = None
            return self._apply(_with_tools_as_text(chat), date_s)
        if calls and self._wants_arguments_as_text:
            chat = replace(chat, messages=[with_arguments_as_text(each) for each in chat.messages])
        return self._apply(chat, date_s)

    def _apply(self, chat: Chat, date_s: float | None) -> str:
        template = self._own_template or self._tokenizer.get_chat_template(None, chat.tools or None)
        settings = {
            "add_generation_prompt": not chat.settings.get("continue_final_message"),
            **chat.settings,
        }
        if date_s is not None and "strftime_now" in template:
            # transformers would print the day of the replay, not that of the request.
            date = datetime.fromtimestamp(date_s, UTC)
            settings["request_dates"] = {
                form: date.strftime(form) for _, form in _TODAY.findall(template)
            }
            template = _TODAY.sub(r"request_dates[\1\2\1]", template)
        try:
            text: str = self._tokenizer.apply_chat_template(
                chat.messages,
                chat.tools or None,
                chat_template=template,
                tokenize=False,
                **settings,
            )
        except Exception as error:  # a template can raise anything
            raise RefusedTextError(f"the chat template refuses this: {first_line(error)}") from None
        return text.replace(UNSEEN, "")

    def _shows(self, chat: Chat) -> bool:
        with suppress(RefusedTextError):
            return _PROBE in self._apply(chat, None)
        return False

    @cached_property
    def _shows_tools(self) -> bool:
        """Many templates drop tools in silence, and tools can be half of a prompt."""
        parameters = {"type": "object", "properties": {}, "required": []}
        definition = {"name": _PROBE, "description": "A probe.", "parameters": parameters}
        return self._shows(Chat([_HELLO], [{"type": "function", "function": definition}]))

    @cached_property
    def _wants_arguments_as_text(self) -> bool:
        call = tool_call(_PROBE, "{}", "0" * 9)
        message = Message(role="assistant", content="", tool_calls=[call])
        return not self._shows(Chat([_HELLO, message])) and self._shows(
            Chat([_HELLO, with_arguments_as_text(message)])
        )


def _load(model: str) -> Any:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that torch is absent
    from transformers import AutoTokenizer

    source = str(Path(model).parent) if Path(model).is_file() else model
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # transformers has no common base for its errors
        raise InputError(
            f"can't load the tokenizer of {model}: {hub_trouble(error).rstrip('.')}. "
            "Name another with --tokenizer"
        ) from None
    # With no tokenizer files, transformers makes an empty one from the config alone.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{model} comes with no tokenizer. Name one with --tokenizer")
    return tokenizer


def _read_template(path: Path) -> str:
    from jinja2 import Environment, TemplateSyntaxError

    try:
        template = path.read_text("utf-8-sig")
        # Only transformers knows its own `generation` tag.
        plain = re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", template)
        Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
    except TemplateSyntaxError as error:
        raise InputError(f"{path}, line {error.lineno}: not a Jinja template: {error}") from None
    except (OSError, ValueError) as error:
        raise InputError(f"can't read the chat template {path}: {first_line(error)}") from None
    if "messages" not in template or template.lstrip().startswith('{"'):
        raise InputError(f"{path} is not a Jinja chat template: it must render `messages`")
    return template


def with_arguments_as_text(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    changed = message.copy()
    changed["tool_calls"] = [call.copy() for call in message["tool_calls"]]
    for call in changed["tool_calls"]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        text = arguments.text if isinstance(arguments, Arguments) else arguments
        call["function"] = {"name": name, "arguments": text}
    return changed


def _with_tools_as_text(chat: Chat) -> Chat:
    def with_json(message: Message, value: object) -> Message:
        parts = [
            message["content"],
            json.dumps(value, ensure_ascii=False, default=str) if value else "",
        ]
        return Message(role=message["role"], content="\n\n".join(filter(None, parts)))

    plain = [with_json(message, message.get("tool_calls")) for message in chat.messages]
    if chat.tools:
        system = (
            plain.pop(0) if plain[0]["role"] == "system" else Message(role="system", content="")
        )
        plain.insert(0, with_json(system, chat.tools))
    return Chat(plain, [], chat.settings)
