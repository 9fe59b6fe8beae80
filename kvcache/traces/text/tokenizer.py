"""A model's tokenizer and chat template, for text traces."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from kvcache.errors import InputError, first_line
from kvcache.pretrained import require

Message = dict[str, Any]


class ChatTokenizer:
    def __init__(self, model: str) -> None:
        require("transformers")
        from transformers import AutoTokenizer

        self.notes: list[str] = []
        self._model = model
        source = str(Path(model).parent) if Path(model).is_file() else model
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        except Exception as error:  # transformers has no common base for its errors
            raise InputError(f"can't load the tokenizer of {model}: {first_line(error)}") from None
        # With no tokenizer files, transformers makes an empty one from the config alone.
        if len(self._tokenizer) <= len(self._tokenizer.all_special_ids):
            raise InputError(f"{model} comes with no tokenizer")

    def prompt(self, text: str) -> list[int]:
        return self._encode(text, add_special_tokens=True)

    def chat(self, messages: list[Message], tools: list[Any]) -> list[int]:
        if not self._tokenizer.chat_template:
            raise InputError(f"{self._model} has no chat template, so it takes only `prompt` lines")
        if (tools or any(each.get("tool_calls") for each in messages)) and not self._shows_tools:
            messages, tools = _with_tools_as_text(messages, tools), []
            self.notes = ["The chat template has no place for tools, so they went in as JSON text."]
        return self._encode(self._render(messages, tools), add_special_tokens=False)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError("the text holds half of a surrogate pair") from None
        return list(
            self._tokenizer(text, add_special_tokens=add_special_tokens, verbose=False).input_ids
        )

    def _render(self, messages: list[Message], tools: list[Any]) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, tools=tools or None, add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # a template can raise anything
            raise InputError(f"the chat template refuses this: {first_line(error)}") from None
        return text

    @cached_property
    def _shows_tools(self) -> bool:
        """Many templates drop tools in silence, and tools can be half of a prompt."""
        definition = {"name": "probe_tool", "description": "", "parameters": {"properties": {}}}
        tool = {"type": "function", "function": definition}
        return "probe_tool" in self._render([{"role": "user", "content": "Hello"}], [tool])


def _with_tools_as_text(messages: list[Message], tools: list[Any]) -> list[Message]:
    def with_json(message: Message, value: object) -> Message:
        parts = [message["content"], json.dumps(value, ensure_ascii=False) if value else ""]
        return {"role": message["role"], "content": "\n\n".join(filter(None, parts))}

    plain = [with_json(message, message.get("tool_calls")) for message in messages]
    if tools:
        system = plain.pop(0) if plain[0]["role"] == "system" else {"role": "system", "content": ""}
        plain.insert(0, with_json(system, tools))
    return plain
