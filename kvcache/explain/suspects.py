"""A suspected cause of misses, with the change to the log that would remove it."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import TypeAlias

from kvcache.explain.results import Example, Kind
from kvcache.traces.text.chat import Chat
from kvcache.traces.text.logged import PLAIN_ROLE

# It takes every request's chat, which other mends may have changed, and returns them mended. One
# that it leaves alone is the same object.
Mend: TypeAlias = Callable[[list[Chat]], list[Chat]]

_MOST_EXAMPLES, _SHARED_CHARACTERS, _DIFFERING_CHARACTERS = 3, 40, 60


@dataclass
class Suspect:
    kind: Kind
    where: str
    cause: str
    mend: Mend
    requests: set[int] = field(default_factory=set)  # the numbers of those that show it
    examples: list[Example] = field(default_factory=list)

    @property
    def wants_examples(self) -> bool:
        return len(self.examples) < _MOST_EXAMPLES

    def show(self, earlier: str, later: str) -> None:
        """Keep the text around the point where these two part."""
        if not self.wants_examples or earlier == later:
            return
        at = len(commonprefix([earlier, later]))
        shared = earlier[max(0, at - _SHARED_CHARACTERS) : at]
        ends = [
            each[at : at + _DIFFERING_CHARACTERS] + "…" * (len(each) > at + _DIFFERING_CHARACTERS)
            for each in (earlier, later)
        ]
        example = Example("…" * (at > _SHARED_CHARACTERS) + shared, *ends)
        if example not in self.examples:
            self.examples.append(example)


def as_json(value: object, sort_keys: bool = False) -> str:
    return json.dumps(value, ensure_ascii=False, default=str, sort_keys=sort_keys)


def place_of(chat: Chat, index: int) -> str:
    role = chat.messages[index]["role"]
    if role == PLAIN_ROLE:
        return "the prompt"
    name = "the system prompt" if role == "system" and not index else f"a {role} message"
    return f"{name} (messages[{index}].content)"
