"""The same documents in a changing order."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

from kvcache.explain.suspects import Suspect, as_json, place_of
from kvcache.traces.text.chat import Chat, Message

_LEAST_CHARACTERS = 60
_CAUSE = "The same documents come in a changing order."
# What may stand between documents, the coarsest first.
_SEPARATORS = [
    re.compile(each)
    for each in (
        r"(\s*</?(?:doc|document|source|passage|chunk|context|result|file)\b[^>\n]{0,30}>\s*)",
        r"(\n\s*(?:[-=*#]{3,}\s*)?\n\s*|\n[-=*#]{3,}\n)",
        r"(\n\s*)",
    )
]
# A number that belongs to the slot, as in "Document 2:" or "[2]", and a heading before the first.
_LABEL = re.compile(r"(?:[^\n]{1,40}:\n)?(?:\W{0,4}(?:[A-Za-z]+[ =]\W?)?[0-9]{1,2}(?!\d)\W{1,4})?")


class _Orders:
    """Learns from lists of pieces which of them change places, and one order for them all."""

    def __init__(self, lists: Iterable[list[str]]) -> None:
        self._uses: Counter[int] = Counter()
        self._mobile: set[int] = set()
        self.moved_characters = 0
        self.examples: list[tuple[str, str]] = []
        last_seen: dict[int, tuple[int, int]] = {}  # the number of a list, and a position in it
        for number, pieces in enumerate(lists):
            own = Counter(map(hash, pieces))
            self._uses.update(own.keys())
            by_list = defaultdict(list)
            for position, piece in enumerate(pieces):
                if len(piece) >= _LEAST_CHARACTERS and own[key := hash(piece)] == 1:
                    if key in last_seen:
                        other, position_there = last_seen[key]
                        by_list[other].append((position_there, piece))
                    last_seen[key] = number, position
            for shared in by_list.values():
                for (_, now), (_, before) in zip(shared, sorted(shared), strict=True):
                    if now is not before:
                        self._mobile.add(hash(now))
                        self.moved_characters += len(now)
                        if len(self.examples) < 10:
                            self.examples.append((before, now))
        # A document's pieces are used equally often and first seen together, so they stay together.
        self._ranks = {key: rank for rank, (key, _) in enumerate(self._uses.most_common())}

    def arranged(self, pieces: list[str]) -> list[int] | None:
        """For each slot, the position of the piece that belongs there. None if none is mobile."""
        keys = list(map(hash, pieces))
        mobile = [at for at, key in enumerate(keys) if key in self._mobile]
        if not mobile:
            return None
        most_uses = max(self._uses[keys[at]] for at in mobile)
        usual_length = median(len(pieces[at]) for at in mobile)

        def is_document(at: int) -> bool:
            """One that is too rare to have been seen in two orders."""
            return (
                0 <= at < len(pieces)
                and self._uses[keys[at]] < most_uses * 2
                and self._uses[keys[at]] < max(self._uses[key] for key in keys)
                and len(pieces[at]) >= usual_length / 2
                and not pieces[at].endswith("?")
            )

        first, last = mobile[0], mobile[-1]
        while is_document(first - 1):
            first -= 1
        while is_document(last + 1):
            last += 1
        region = sorted(
            range(first, last + 1), key=lambda at: self._ranks.get(keys[at], len(self._ranks))
        )
        return [*range(first), *region, *range(last + 1, len(pieces))]


@dataclass(frozen=True)
class _Cut:
    """A text as frames and pieces in turn. Frames stay in place when pieces move."""

    frames: list[str]
    pieces: list[str]

    @staticmethod
    def of(text: str, separator: re.Pattern[str]) -> "_Cut":
        parts = separator.split(text)
        frames, pieces, frame = [], [], ""
        for part, after in zip(parts[::2], [*parts[1::2], ""], strict=True):
            label = _LABEL.match(part)
            start = label.end() if label else 0
            frame += part[:start]
            if part[start:]:
                frames.append(frame)
                pieces.append(part[start:])
                frame = ""
            frame += after
        return _Cut([*frames, frame], pieces)

    def text(self, order: list[int]) -> str:
        moved = (frame + self.pieces[at] for frame, at in zip(self.frames, order, strict=False))
        return "".join(moved) + self.frames[-1]


def _with_texts(texts: dict[str, str], chats: list[Chat]) -> list[Chat]:
    def mended(message: Message) -> Message:
        text = texts.get(message["content"])
        return message if text is None else {**message, "content": text}

    return [
        replace(chat, messages=list(map(mended, chat.messages)))
        if any(each["content"] in texts for each in chat.messages)
        else chat
        for chat in chats
    ]


def _within_messages(chats: list[Chat], openings: list[int]) -> list[Suspect]:
    users: defaultdict[str, defaultdict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for number, (chat, opening) in enumerate(zip(chats, openings, strict=True)):
        for index, message in enumerate(chat.messages[:opening]):
            if len(message["content"]) >= 2 * _LEAST_CHARACTERS:
                users[place_of(chat, index)][message["content"]].append(number)
    suspects = []
    for place, texts in users.items():
        learned = [_Orders(_Cut.of(text, each).pieces for text in texts) for each in _SEPARATORS]
        most = max(each.moved_characters for each in learned)
        if not most:
            continue
        orders, separator = next(
            pair
            for pair in zip(learned, _SEPARATORS, strict=True)
            if pair[0].moved_characters >= 0.7 * most
        )
        mended: dict[str, str] = {}
        suspect = _suspect(f"the documents in {place}", orders, partial(_with_texts, mended))
        for text, numbers in texts.items():
            cut = _Cut.of(text, separator)
            if order := orders.arranged(cut.pieces):
                mended[text] = cut.text(order)
                suspect.requests.update(numbers)
        suspects.append(suspect)
    return suspects


def _suspect(where: str, orders: _Orders, mend: Callable[[list[Chat]], list[Chat]]) -> Suspect:
    suspect = Suspect("document-order", where, _CAUSE, mend)
    for before, now in orders.examples[::2]:
        suspect.show(before, now)
    return suspect


def _listed(
    where: str, lists: list[list[str]], rearranged: Callable[[Chat, list[int]], Chat]
) -> list[Suspect]:
    """Documents that are items of a list: whole messages, or the request's `documents`."""
    orders = _Orders(map(list, dict.fromkeys(map(tuple, lists))))
    found = {number: order for number, each in enumerate(lists) if (order := orders.arranged(each))}

    def mend(chats: list[Chat]) -> list[Chat]:
        return [
            rearranged(chat, found[at]) if at in found else chat for at, chat in enumerate(chats)
        ]

    suspect = _suspect(where, orders, mend)
    suspect.requests.update(found)
    return [suspect] if found else []


def _documents(chat: Chat) -> list[object]:
    documents = chat.settings.get("documents")
    return list(documents) if isinstance(documents, list) else []


def _with_documents(chat: Chat, order: list[int]) -> Chat:
    documents = _documents(chat)
    return replace(chat, settings={**chat.settings, "documents": [documents[at] for at in order]})


def _with_messages(chat: Chat, order: list[int]) -> Chat:
    if len(chat.messages) < len(order):
        return chat
    return replace(
        chat, messages=[*(chat.messages[at] for at in order), *chat.messages[len(order) :]]
    )


def document_suspects(chats: list[Chat], openings: list[int]) -> list[Suspect]:
    contents = [
        [each["content"] for each in chat.messages[:opening]]
        for chat, opening in zip(chats, openings, strict=True)
    ]
    given = [list(map(as_json, _documents(chat))) for chat in chats]
    return [
        *_listed("the documents that are messages of their own", contents, _with_messages),
        *_listed("the documents field", given, _with_documents),
        *_within_messages(chats, openings),
    ]
