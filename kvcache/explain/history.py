"""History that was rewritten between one turn and the next."""

import re
from dataclasses import dataclass, replace
from functools import partial

from kvcache.explain.results import Kind
from kvcache.explain.suspects import Suspect, as_json
from kvcache.explain.turns import TurnBefore, system_count
from kvcache.traces.text.chat import Chat, Message

_THOUGHT = re.compile(r"<(think|thinking|reasoning)>.*?</\1>\s*", re.DOTALL)
_SUMMARY = re.compile(r"(?i)summar|earlier|so far|previous")
_CAUSES: dict[Kind, tuple[str, str]] = {
    "trimmed-history": (
        "the start of the history, after the system prompt",
        "Old turns are dropped from the history, or replaced by a summary.",
    ),
    "dropped-reasoning": (
        "the reasoning of earlier assistant messages",
        "The client leaves the model's earlier reasoning out of the history.",
    ),
    "reserialised-tool-calls": (
        "the tool_calls of earlier assistant messages",
        "Earlier tool calls come back with their arguments or ids written differently.",
    ),
    "rewritten-history": (
        "the content of earlier messages",
        "Earlier messages are edited or shortened in later turns.",
    ),
}


@dataclass(frozen=True)
class _Rewrite:
    kind: Kind
    before: TurnBefore
    reply: Message | None  # as the model gave it, if the history has it otherwise


def _reasoning(message: Message) -> str:
    inline = _THOUGHT.search(message["content"])
    return message.get("reasoning_content") or (inline[0] if inline else "")


def _shown(message: Message) -> str:
    calls = as_json(message["tool_calls"]) if "tool_calls" in message else ""
    return f"{message['role']}: {message.get('reasoning_content', '')}{message['content']}{calls}"


def _change(old: Message, new: Message) -> Kind | None:
    if _reasoning(old) and not _reasoning(new):
        return "dropped-reasoning"
    if old["content"] != new["content"]:
        return "rewritten-history"
    # Equal objects may still list their keys in another order.
    if "tool_calls" in old and as_json(old["tool_calls"]) != as_json(new.get("tool_calls")):
        return "reserialised-tool-calls"
    return None


def _is_same_reply(reply: Message, message: Message) -> bool:
    """Otherwise the request continues another conversation that began with the same words."""
    texts = [_THOUGHT.sub("", each["content"]).strip() for each in (reply, message)]
    calls = [
        as_json([call["function"] for call in each.get("tool_calls", ())], sort_keys=True)
        for each in (reply, message)
    ]
    return texts[0] == texts[1] and calls[0] == calls[1]


def history_suspects(
    chats: list[Chat], replies: list[Message | None], befores: list[TurnBefore | None]
) -> list[Suspect]:
    suspects: dict[Kind, Suspect] = {}
    rewrites: dict[int, _Rewrite] = {}
    for number, (chat, before) in enumerate(zip(chats, befores, strict=True)):
        if not before:
            continue
        earlier, reply = chats[before.number], replies[before.number]
        old = earlier.messages[system_count(earlier) :]
        new = chat.messages[system_count(chat) : before.ends_at + 1]
        answer = chat.messages[before.ends_at + 1]
        if reply and not (_change(reply, answer) and _is_same_reply(reply, answer)):
            reply = None
        pairs = [*zip(old, new, strict=False), *([(reply, answer)] if reply else [])]
        changed = next((pair for pair in pairs if pair[0] is not pair[1] and _change(*pair)), None)
        if not changed or len(new) > len(old):
            continue
        kind = "trimmed-history" if len(new) < len(old) else _change(*changed)
        assert kind
        # A first message that changes from turn to turn holds a value, and is no history.
        if kind == "rewritten-history" and changed[0] is old[0]:
            continue
        rewrites[number] = _Rewrite(kind, before, reply)
        mend = partial(_append_only, kind, chats, befores, rewrites)
        suspect = suspects.setdefault(kind, Suspect(kind, *_CAUSES[kind], mend))
        suspect.requests.add(number)
        if suspect.wants_examples:
            suspect.show(*map(_shown, changed))
    return list(suspects.values())


def _append_only(
    kind: Kind,
    logged: list[Chat],
    befores: list[TurnBefore | None],
    rewrites: dict[int, _Rewrite],
    chats: list[Chat],
) -> list[Chat]:
    """Each turn is the turn before, as mended, and then its own new messages."""
    mended = list(chats)
    for number, before in enumerate(befores):
        if not before:
            continue
        rewrite = rewrites.get(number)
        follows_mended = mended[before.number] is not chats[before.number]
        still_rewrites = rewrite and chats[number] is logged[number]
        if not ((rewrite and rewrite.kind == kind) or (follows_mended and not still_rewrites)):
            continue
        chat, earlier = chats[number], mended[before.number]
        added = chat.messages[before.ends_at + 1 - len(logged[number].messages) :]
        if rewrite and rewrite.reply:
            added[0] = rewrite.reply
        system = chat.messages[: system_count(chat)]
        old_system = earlier.messages[: system_count(earlier)]
        if kind == "trimmed-history":
            system = _without_summary(system, old_system)
        mended[number] = replace(
            chat, messages=[*system, *earlier.messages[len(old_system) :], *added]
        )
    return mended


def _without_summary(system: list[Message], untrimmed: list[Message]) -> list[Message]:
    """A summary may be a further system message, or be added to the end of the first."""
    if not (system and untrimmed):
        return untrimmed
    gained = system[0]["content"][len(untrimmed[0]["content"]) :]
    return untrimmed if _SUMMARY.search(gained) else system[: len(untrimmed)]
