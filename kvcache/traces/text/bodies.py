"""Tell which API a request's body belongs to, and read its chat."""

import re
from dataclasses import dataclass

from kvcache.traces.envelope import Envelope
from kvcache.traces.record import Json, NoPromptError, looks_like_json
from kvcache.traces.text.chat import TEMPLATE_FIELDS, Chat, Message
from kvcache.traces.text.messages import MessageReader, tools_in
from kvcache.traces.text.replies import Reply

TOKEN_FIELDS = ("tokens", "prompt_token_ids", "input_ids")
_CHAT_FIELDS = ("messages", "conversations", "conversation")
_RESPONSES_FIELDS = ("instructions", "max_output_tokens", "previous_response_id", "tools", "store")
_SAMPLING_FIELDS = ("max_tokens", "max_completion_tokens", "temperature", "top_p", "stream")
# These would change what `apply_chat_template` returns, and not what the template renders.
_NOT_FOR_TEMPLATES = re.compile(r"tokenize|conversation|messages|tools|chat_template|return_\w+")
_NO_GENERATION = re.compile(r"embedding|moderation|count_tokens|rerank|/images/|/audio/|tokenize")
_REMOVED_TEXT = ("redacted-by-litellm", "litellm_truncated")


@dataclass(frozen=True)
class ChatBody:
    format: str
    chat: Chat
    has_settings: bool  # that only a request needs
    was_sent: bool  # as it stands: it is no transcript, and even its last message is prompt


def _endpoint(envelope: Envelope) -> str:
    found = (envelope.get(name) for name in ("url", "path", "endpoint", "call_type"))
    return " ".join(each for each in found if isinstance(each, str)).lower()


def refuse_non_generation(envelope: Envelope) -> None:
    sent_to_an_api = envelope.wrapped or envelope.get("call_type") or envelope.get("endpoint")
    if sent_to_an_api and _NO_GENERATION.search(_endpoint(envelope)):
        raise NoPromptError("not a request to generate text")
    if envelope.get("cache_hit") in (True, "True") and envelope.get("call_type"):
        raise NoPromptError("answered from the gateway's own cache")


class Bodies:
    def __init__(self) -> None:
        self.reader = MessageReader()
        self._histories: dict[str, list[Message]] = {}  # by the id of the response that ends each

    def chat_in(self, envelope: Envelope, reply: Reply | None) -> ChatBody | None:
        """None for a prompt that goes through no template."""
        body, field = envelope.body, envelope.prompt_field
        value = body.fields[field]
        listed = isinstance(value, list) and bool(value) and isinstance(value[0], dict)
        responses = field == "input" and (
            "responses" in _endpoint(envelope)
            or bool(body.first(*_RESPONSES_FIELDS))
            or (listed and any("type" in each for each in value if isinstance(each, dict)))
            or bool(reply and (reply.response_id or "").startswith("resp_"))
        )
        if listed or (
            field in _CHAT_FIELDS and (isinstance(value, list) or looks_like_json(value))
        ):
            messages = self.reader.messages(body, field)
        elif field == "instruction":  # Alpaca's, whose `input` is only the rest of the question
            parts = (body.text(name, "") for name in ("instruction", "input"))
            messages = [Message(role="user", content="\n".join(filter(None, parts)))]
        elif responses and isinstance(value, str):
            messages = [Message(role="user", content=value)] if value else []
        else:
            _refuse_removed_text(value if isinstance(value, str) else "")
            return None
        for message in messages:
            _refuse_removed_text(message["content"])
        if responses:
            messages = self._with_history(envelope, messages, reply)
        name = "instructions" if responses else "system"
        holder = envelope.holder(name, "system_prompt")
        system = holder and self.reader.text(holder, holder.first(name) or "system_prompt")
        if system and messages and messages[0] != (first := Message(role="system", content=system)):
            messages = [first, *messages]

        settings = _template_settings(envelope)
        anthropic = not responses and _is_anthropic(envelope)
        answered_apart = bool(
            reply
            and reply.message
            and reply.message["content"] != (messages and messages[-1]["content"])
        )
        prefill = bool(settings.get("continue_final_message")) or answered_apart or responses
        if (
            anthropic
            and messages
            and messages[-1]["role"] == "assistant"
            and (answered_apart or (envelope.wrapped and not reply))
        ):
            settings["continue_final_message"] = prefill = True
        api = envelope.wrapped and bool(envelope.get("url") or envelope.get("custom_id"))
        holder = envelope.holder("tools", "functions")
        return ChatBody(
            "ShareGPT"
            if field == "conversations"
            else "OpenAI Responses"
            if responses
            else "Anthropic Messages"
            if anthropic
            else "OpenAI requests",
            Chat(messages, tools_in(holder) if holder else [], settings),
            has_settings=bool(envelope.holder(*_SAMPLING_FIELDS) or settings or reply),
            was_sent=prefill or api,
        )

    def _with_history(
        self, envelope: Envelope, new: list[Message], reply: Reply | None
    ) -> list[Message]:
        """The Responses API may keep the earlier turns on the server."""
        if envelope.body.first("previous_response_id"):
            earlier = self._histories.get(envelope.body.label("previous_response_id"))
            if earlier is None:
                raise NoPromptError("continues a response that is not earlier in the log")
            new = [*earlier, *new]
        if reply and reply.response_id and envelope.get("store") is not False:
            self._histories[reply.response_id] = [*new, reply.message] if reply.message else new
        return new


def _refuse_removed_text(text: str) -> None:
    """Prompts that were replaced by one notice would all hit on each other."""
    if "litellm" in text and any(mark in text for mark in _REMOVED_TEXT):
        raise NoPromptError("the gateway removed or shortened the prompt")


def _is_anthropic(envelope: Envelope) -> bool:
    body = envelope.body
    in_batch = body.path == "params" and bool(envelope.get("custom_id"))
    own_fields = body.first("anthropic_version") or (
        body.first("system") and body.first("max_tokens")
    )
    return in_batch or bool(own_fields) or "/messages" in _endpoint(envelope)


def _template_settings(envelope: Envelope) -> dict[str, Json]:
    settings = {
        name: value for name in TEMPLATE_FIELDS if (value := envelope.get(name)) is not None
    }
    if isinstance(reasoning := envelope.get("reasoning"), dict) and reasoning.get("effort"):
        settings["reasoning_effort"] = reasoning["effort"]
    if holder := envelope.holder("chat_template_kwargs"):
        if not isinstance(given := holder.decoded("chat_template_kwargs"), dict):
            holder.reject("chat_template_kwargs", "an object")
        settings |= {name: given[name] for name in given if not _NOT_FOR_TEMPLATES.fullmatch(name)}
    return settings
