"""Reasoning that the client sends, and that the chat template then leaves out."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from kvcache.explain.suspects import Suspect
from kvcache.traces.text.chat import Chat, Message
from kvcache.traces.text.tokenizer import UNSEEN, ChatTokenizer, RefusedTextError

_CLOSING_TAG = "</think>"
_THOUGHT, _ANSWER, _QUESTION = "probe_thought", "probe_answer", "probe_question"


def _rendered(tokenizer: ChatTokenizer, like: Chat, *messages: Message) -> str:
    settings = {**like.settings, "add_generation_prompt": False, "continue_final_message": False}
    question = Message(role="user", content=_QUESTION)
    with suppress(RefusedTextError):
        return tokenizer.render(Chat([question, *messages], [], settings))
    return ""


def _markup(tokenizer: ChatTokenizer, like: Chat) -> str | None:
    """How the template writes the newest reasoning, if it leaves out older reasoning."""
    thinking = Message(role="assistant", content=_ANSWER, reasoning_content=_THOUGHT)
    newest = _rendered(tokenizer, like, thinking)
    older = _rendered(tokenizer, like, thinking, Message(role="user", content=_QUESTION))
    if _THOUGHT not in newest or _THOUGHT in older or _ANSWER not in older:
        return None
    return newest[older.index(_ANSWER) : newest.index(_ANSWER)]


def _drops_inline(tokenizer: ChatTokenizer, like: Chat) -> bool:
    thinking = Message(role="assistant", content=f"<think>{_THOUGHT}{_CLOSING_TAG}{_ANSWER}")
    older = _rendered(tokenizer, like, thinking, Message(role="user", content=_QUESTION))
    return _ANSWER in older and _THOUGHT not in older


def _kept(message: Message, markup: str | None, inline: bool) -> Message:
    """With its reasoning as plain content, in which the template finds no tag to cut at."""
    content = message["content"]
    if markup and (reasoning := message.get("reasoning_content")):
        content = markup.replace(_THOUGHT, reasoning.strip("\n")) + content
    elif not (inline and message["role"] == "assistant" and _CLOSING_TAG in content):
        return message
    kept = message.copy()
    kept.pop("reasoning_content", None)
    kept["content"] = content.replace(_CLOSING_TAG, f"</{UNSEEN}think>")
    return kept


def _keep_reasoning(tokenizer: ChatTokenizer, chats: list[Chat]) -> list[Chat]:
    mended, ways = [], {}
    for chat in chats:
        users = [at for at, each in enumerate(chat.messages) if each["role"] == "user"]
        older = chat.messages[: users[-1] if users else 0]
        if any("reasoning_content" in each or _CLOSING_TAG in each["content"] for each in older):
            if (settings := repr(chat.settings)) not in ways:
                ways[settings] = _markup(tokenizer, chat), _drops_inline(tokenizer, chat)
            kept = [_kept(each, *ways[settings]) for each in older]
            if kept != older:
                chat = replace(chat, messages=[*kept, *chat.messages[len(older) :]])
        mended.append(chat)
    return mended


def reasoning_suspects(chats: list[Chat], tokenizer: ChatTokenizer) -> list[Suspect]:
    suspect = Suspect(
        "dropped-reasoning",
        "the reasoning of earlier assistant messages, in the chat template",
        "The chat template leaves out the model's reasoning once the user has spoken again.",
        partial(_keep_reasoning, tokenizer),
    )
    for number, (chat, mended) in enumerate(zip(chats, suspect.mend(chats), strict=True)):
        if mended is not chat:
            suspect.requests.add(number)
            if len(suspect.requests) <= 3:
                suspect.show(tokenizer.render(mended), tokenizer.render(chat))
    return [suspect] if suspect.requests else []
