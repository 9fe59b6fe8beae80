"""Cut prompts into sentences, and count the requests that have each."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from kvcache.explain.suspects import as_json
from kvcache.explain.turns import chain_of
from kvcache.traces.text.chat import Chat

_SENTENCE = re.compile(r"(?:[^\n.!?;。！？]+|[.!?;](?!\s))*(?:[.!?;。！？\n]\s*|$)")  # noqa: RUF001
_LONG_CHARACTERS, _WORDS_A_PART, _LEAST_WORDS = 300, 10, 6


def _parts(sentence: str) -> list[str]:
    """Cut where the words themselves say, so that an edit moves no later cut."""
    words, parts, start = sentence.split(" "), [], 0
    for at in range(_LEAST_WORDS, len(words) - _LEAST_WORDS):
        pair = (words[at - 2] + words[at - 1]).encode()
        if at - start >= _LEAST_WORDS and not crc32(pair) % _WORDS_A_PART:
            parts.append(" ".join(words[start:at]) + " ")
            start = at
    return [*parts, " ".join(words[start:])]


@dataclass(frozen=True)
class Cut:
    """Of one text: for each sentence, a hash and a length."""

    keys: NDArray[np.int64]
    lengths: NDArray[np.int64]


def _cut_of(sentences: list[str]) -> Cut:
    keys = np.fromiter(map(hash, map(str.strip, sentences)), np.int64, len(sentences))
    return Cut(keys, np.fromiter(map(len, sentences), np.int64, len(sentences)))


class Sentences:
    """A request is the sentences of its opening, its tools, and each later message whole."""

    def __init__(self, chats: list[Chat], openings: list[int]) -> None:
        parts = lru_cache(maxsize=4096)(_parts)
        self.cuts: dict[str, Cut] = {}
        self.tools: list[Cut] = []
        self.histories: list[Cut] = []
        uses: Counter[str] = Counter()
        for chat, opening in zip(chats, openings, strict=True):
            uses.update({each["content"] for each in chat.messages[:opening]})
            later = chat.messages[opening:]
            self.tools.append(_cut_of([as_json(tool, sort_keys=True) for tool in chat.tools]))
            lengths = [len(each["content"]) for each in later]
            self.histories.append(
                Cut(np.array(chain_of(later), np.int64), np.array(lengths, np.int64))
            )
        for text in uses:
            found = _SENTENCE.findall(text)
            if max(map(len, found)) > _LONG_CHARACTERS:
                found = [
                    part
                    for each in found
                    for part in (parts(each) if len(each) > _LONG_CHARACTERS else [each])
                ]
            self.cuts[text] = _cut_of(list(filter(None, found)))
        distinct = [np.unique(cut.keys) for cut in self.cuts.values()]
        weights = np.repeat(list(uses.values()), list(map(len, distinct)))
        rest = np.concatenate([each.keys for each in (*self.tools, *self.histories)])
        self._keys, numbers = np.unique(np.concatenate([*distinct, rest]), return_inverse=True)
        self._counts = np.bincount(numbers, np.concatenate([weights, np.ones(len(rest))]))

    def counts(self, keys: NDArray[np.int64]) -> NDArray[np.float64]:
        return self._counts[np.searchsorted(self._keys, keys)].astype(np.float64)
