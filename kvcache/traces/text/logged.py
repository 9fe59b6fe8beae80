"""A request's text, kept so that it can be changed and tokenised again, or sent to a server."""

from dataclasses import dataclass

from kvcache.traces.text.chat import Chat, Message
from kvcache.traces.text.splitting import TextTokens
from kvcache.traces.text.tokenizer import ChatTokenizer

PLAIN_ROLE = "prompt"  # of the one message that stands for a prompt with no template


@dataclass(frozen=True, slots=True)
class LoggedText:
    chat: Chat
    reply: Message | None
    tokenizer: ChatTokenizer
    date_s: float | None = None
    add_special_tokens: bool = True

    def tokens_of(self, chat: Chat) -> TextTokens:
        """As this request would be tokenised, if it had that chat."""
        if chat.messages[0]["role"] == PLAIN_ROLE and len(chat.messages) == 1:
            return self.tokenizer.prompt(chat.messages[0]["content"], self.add_special_tokens)
        return self.tokenizer.chat(chat, self.date_s)
