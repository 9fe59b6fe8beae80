"""Text that changes, placed before text that does not: a value, or the user's question.

In a prompt that caches well, no sentence is in more requests than those before it.
"""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from os.path import commonprefix

import numpy as np
from numpy.typing import NDArray

from kvcache.explain.results import Kind
from kvcache.explain.sentences import Sentences
from kvcache.explain.suspects import Suspect, place_of
from kvcache.explain.turns import TurnBefore, system_count
from kvcache.traces.text.chat import Chat

_MOST_CHANGED_SENTENCES = 3
_COMMONER = 1.3  # counts are compared in steps of this ratio
_LEAST_BLOCKED_CHARACTERS, _LEAST_SENTENCE_CHARACTERS = 100, 12
# Longer text in a user's message is more likely a document than a value.
_MOST_USER_CHARACTERS, _MOST_CHARACTERS = 250, 2000
_QUESTION = re.compile(r"(?i)[?？]|^\W*(question|query|q)\s*[:>]")  # noqa: RUF001
_WORDS_ONLY = re.compile(r"[^\d:=]*(?: [^\d:= ]+){6}[^\d:=]*")
_SORTS = {
    "a time": re.compile(r"\d{4}-\d\d-\d\d|\d:\d\d|\b1\d{9}"),
    "an id": re.compile(r"(?i)\b(?=[\w-]*\d)(?=[\w-]*[a-z])[\w-]{8,}"),
    "a number": re.compile(r"(?<![\w:.+-])\d+(?![\w:-])"),
}


@dataclass(frozen=True)
class _Run:
    """Sentences in a row that are in the way."""

    number: int  # of the request
    index: int  # of the message
    start: int
    stop: int
    slot: tuple[int, int]  # the hashes of the sentences around it, or 0 at a message's ends


def _in_the_way(counts: NDArray[np.float64], lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """For each sentence, the characters after it that more requests have."""
    levels, numbers = np.unique(np.log(counts) // np.log(_COMMONER), return_inverse=True)
    weights = lengths * (lengths >= _LEAST_SENTENCE_CHARACTERS)
    above = (numbers > np.arange(len(levels))[:, None]) * weights
    blocked: NDArray[np.int64] = above[:, ::-1].cumsum(axis=1)[numbers, -1 - np.arange(len(counts))]
    return blocked


def _changed_since(
    sentences: Sentences, chat: Chat, earlier: Chat, index: int
) -> NDArray[np.bool_]:
    """A value such as a turn's number is common in the log, but changes in a conversation."""
    keys = sentences.cuts[chat.messages[index]["content"]].keys
    cut = index < min(system_count(chat), system_count(earlier)) and sentences.cuts.get(
        earlier.messages[index]["content"]
    )
    if not cut or cut.keys is keys:
        return np.zeros(len(keys), bool)
    changed = ~np.isin(keys, cut.keys)
    return changed if changed.sum() <= _MOST_CHANGED_SENTENCES else np.zeros_like(changed)


def _runs(
    sentences: Sentences, number: int, chat: Chat, opening: int, earlier: Chat | None
) -> list[_Run]:
    cuts = [sentences.cuts[each["content"]] for each in chat.messages[:opening]]
    # Templates put the tools before the first user message, and often after the system prompt.
    tools, systems = sentences.tools[number], system_count(chat)
    whole = [*cuts[:systems], tools, *cuts[systems:], sentences.histories[number]]
    counts = sentences.counts(np.concatenate([each.keys for each in whole]))
    blocked = _in_the_way(counts, np.concatenate([each.lengths for each in whole]))
    runs, offset = [], 0
    for index, cut in enumerate(cuts):
        offset += len(tools.keys) * (index == systems)
        own = slice(offset, offset := offset + len(cut.keys))
        text, is_system = chat.messages[index]["content"], chat.messages[index]["role"] == "system"
        changed = _changed_since(sentences, chat, earlier or chat, index)
        suspected = (blocked[own] >= _LEAST_BLOCKED_CHARACTERS) | changed
        if not suspected.any():
            continue
        ends = np.concatenate([[0], cut.lengths.cumsum()]).tolist()
        # A change of count ends a run, which parts a question from the document after it.
        edges = np.flatnonzero(np.diff(counts[own] * suspected, prepend=0, append=0)).tolist()
        for first, after in pairwise(edges):
            length = ends[after] - ends[first]
            short = is_system or _QUESTION.search(text, ends[first], ends[after])
            most = min(
                _MOST_CHARACTERS if short else _MOST_USER_CHARACTERS, blocked[own][after - 1]
            )
            if changed[first] or (suspected[first] and length <= most):
                around = [
                    int(cut.keys[at]) if 0 <= at < len(cut.keys) and not suspected[at] else 0
                    for at in (first - 1, after)
                ]
                runs.append(_Run(number, index, ends[first], ends[after], (around[0], around[1])))
    return runs


def differing_part(texts: list[str]) -> list[str]:
    """Each text without the whole words that all of them start and end with."""
    head = re.sub(r"\S+$", "", commonprefix(texts))
    tail = re.sub(r"\S+$", "", commonprefix([text[len(head) :][::-1] for text in texts]))
    return [text[len(head) : len(text) - len(tail)] for text in texts]


def with_values_last(chats: list[Chat], values: list[list[str]]) -> list[Chat]:
    """Add each request's values to its last message, or where an earlier turn already has them."""
    placed: dict[tuple[str, str], int] = {}
    mended = []
    for chat, own in zip(chats, values, strict=True):
        if own:
            text, messages = "\n".join(own), list(chat.messages)
            conversation = messages[min(system_count(chat), len(messages) - 1)]["content"]
            at = min(placed.setdefault((text, conversation), len(messages) - 1), len(messages) - 1)
            messages[at] = {**messages[at], "content": f"{messages[at]['content']}\n{text}"}
            chat = replace(chat, messages=messages)
        mended.append(chat)
    return mended


@dataclass(frozen=True)
class _Move:
    sentences: str
    value: str


def _move_last(moves: dict[int, list[_Move]], chats: list[Chat]) -> list[Chat]:
    stripped = list(chats)
    values: list[list[str]] = [[] for _ in chats]
    for number, own in moves.items():
        messages = list(chats[number].messages)
        for move in own:
            holders = (at for at, each in enumerate(messages) if move.sentences in each["content"])
            if (at := next(holders, None)) is not None:
                left = move.sentences.replace(move.value, "", 1)
                messages[at] = {
                    **messages[at],
                    "content": messages[at]["content"].replace(move.sentences, left, 1),
                }
                values[number].append(move.value.strip())
        stripped[number] = replace(chats[number], messages=messages)
    return with_values_last(stripped, values)


def _sorts_of(values: list[str]) -> str:
    found = Counter(
        sort for value in values for sort, pattern in _SORTS.items() if pattern.search(value)
    )
    usual = [sort for sort in _SORTS if found[sort] > len(values) / 2]
    return " and ".join(usual[:2]) if usual else "a name or other text"


def _kind_of(text: str, value: str, role: str) -> Kind:
    asks = _QUESTION.search(text) or (role != "system" and _WORDS_ONLY.fullmatch(value))
    return "question-first" if asks else "changing-value"


def value_suspects(
    chats: list[Chat], openings: list[int], befores: list[TurnBefore | None]
) -> list[Suspect]:
    sentences = Sentences(chats, openings)
    slots: defaultdict[tuple[int, tuple[int, int]], list[_Run]] = defaultdict(list)
    runs = [
        run
        for number, (chat, before) in enumerate(zip(chats, befores, strict=True))
        for run in _runs(
            sentences, number, chat, openings[number], chats[before.number] if before else None
        )
    ]

    def text_of(run: _Run) -> str:
        return chats[run.number].messages[run.index]["content"][run.start : run.stop]

    for run in runs:
        slots[run.index, run.slot].append(run)
    values: dict[_Run, str] = {}
    for own in slots.values():
        texts = list(map(text_of, own))
        parts = differing_part(texts) if len(set(texts)) > 1 else texts
        values |= {run: part or text for run, part, text in zip(own, parts, texts, strict=True)}

    groups: defaultdict[tuple[Kind, str], list[_Run]] = defaultdict(list)
    for run in runs:
        chat = chats[run.number]
        kind = _kind_of(text_of(run), values[run], chat.messages[run.index]["role"])
        groups[kind, place_of(chat, run.index)].append(run)
    suspects = []
    for (kind, place), own in groups.items():
        moves: defaultdict[int, list[_Move]] = defaultdict(list)
        for run in own:
            moves[run.number].append(_Move(text_of(run), values[run]))
        sample = ["\n".join(each.value for each in listed) for listed in list(moves.values())[:200]]
        cause = (
            "The user's question comes before text that other requests share."
            if kind == "question-first"
            else f"A value that changes ({_sorts_of(sample)}) comes before text that does not."
        )
        suspect = Suspect(kind, place, cause, partial(_move_last, moves), set(moves))
        first_in_slot: dict[int, str] = {}
        for run in own:
            if suspect.wants_examples and text_of(run) == moves[run.number][0].sentences:
                shown = chats[run.number].messages[run.index]["content"][
                    max(0, run.start - 60) : run.stop + 60
                ]
                suspect.show(first_in_slot.get(run.slot[0], shown), shown)
                first_in_slot[run.slot[0]] = shown
        suspects.append(suspect)
    return suspects
