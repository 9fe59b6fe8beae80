"""Stands in for a tokenizer where a server tokenises, and only rough lengths are needed."""

import json

import numpy as np

from kvcache.traces.text.chat import Chat, Message
from kvcache.traces.text.splitting import TextTokens
from kvcache.traces.text.tokenizer import ChatTokenizer


class RoughTokenizer(ChatTokenizer):
    """Every four bytes are a token."""

    def __init__(self) -> None:
        self.notes = {
            "No --tokenizer was named, so a logged reply counts as one token for every "
            "four bytes.": None
        }

    def prompt(self, text: str, add_special_tokens: bool = True) -> TextTokens:
        data = text.encode(errors="replace")
        return np.frombuffer(data.ljust(len(data) // 4 * 4 + 4), np.uint32)

    def chat(self, chat: Chat, date_s: float | None = None) -> TextTokens:
        return self.prompt(json.dumps([chat.tools, chat.messages], ensure_ascii=False, default=str))

    def reply(self, chat: Chat | None, message: Message, date_s: float | None = None) -> TextTokens:
        parts = (message.get(name, "") for name in ("reasoning_content", "content", "tool_calls"))
        return self.prompt("".join(map(str, parts)))
