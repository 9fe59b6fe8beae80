"""Tokenise each piece of text once, however many prompts repeat it.

A tokenizer cuts text at its special tokens, and most cut between words, before they look at what
is inside. So the pieces between such cuts give the very same tokens alone as they do in place.
"""

import os
import re
from collections.abc import Callable
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from tokenizers import Tokenizer

TextTokens = NDArray[np.uint32]

_REMEMBERED_CHARACTERS = 32 * 1024**2
_LONG_PIECE_CHARACTERS = 1000
_MOST_SPECIAL_TOKENS = 300
_CHECKED_TEXTS = 8
# A long piece is cut at a space with a letter on each side: the first of each line, then that of
# each sentence, and then any between two rarely met letters.
_WORD_CUTS = (
    re.compile(r"\n[^\n]{0,80}?[a-z](?= [a-z])"),
    re.compile(r"\. [^.]{0,80}?[a-z](?= [a-z])"),
    re.compile(r"[dlry](?= [bcdfp])"),
)


class PieceEncoder:
    def __init__(self, backend: "Tokenizer", template: str) -> None:
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")  # unset, a later fork warns
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        added = list(backend.get_added_tokens_decoder().values())
        # One that strips the text before it, or that may be part of another, is no safe cut.
        special = sorted(added, key=lambda token: token.content not in template)
        cuts = [
            re.escape(token.content)
            for token in special[:_MOST_SPECIAL_TOKENS]
            if token.special
            and not (token.lstrip or token.normalized or token.single_word)
            and sum(token.content in other.content for other in added) == 1
        ]
        self._special = re.compile("|".join(cuts) or "(?!)")
        words = backend.pre_tokenizer.pre_tokenize_str("ab cd") if backend.pre_tokenizer else []
        self._cuts_words = (
            len(words) == 2
            and not any(" " in token.content.strip() for token in added)
            and self._whole("ab") + self._whole(" cd") == self._whole("ab cd")
        )
        self._known: dict[str, TextTokens] = {}
        self._known_characters = 0
        self._checks_left = _CHECKED_TEXTS
        self._safe = True

    def _whole(self, text: str) -> list[int]:
        return list(self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def encode(self, text: str) -> TextTokens:
        if self._known_characters > _REMEMBERED_CHARACTERS:
            self._known, self._known_characters = {}, 0
        if self._safe and text:
            tokens = self._joined(_cut(text, self._special, re.Match.start), depth=0)
            if not self._checks_left:
                return tokens
            # A tokenizer of a kind that we have not seen must not change a figure.
            self._checks_left -= 1
            self._safe = tokens.tolist() == self._whole(text)
            if self._safe:
                return tokens
        return np.array(self._whole(text), np.uint32)

    def _joined(self, pieces: list[str], depth: int) -> TextTokens:
        known = self._known
        try:
            return np.concatenate([known[piece] for piece in pieces])
        except KeyError:
            new = [piece for piece in dict.fromkeys(pieces) if piece not in known]
        self._known_characters += sum(map(len, new))
        for piece in new if depth < len(_WORD_CUTS) and self._cuts_words else ():
            if len(piece) > _LONG_PIECE_CHARACTERS:
                known[piece] = self._joined(_cut(piece, _WORD_CUTS[depth], re.Match.end), depth + 1)
        new = [piece for piece in new if piece not in known]
        encoded = self._backend.encode_batch_fast(new, add_special_tokens=False)
        for piece, encoding in zip(new, encoded, strict=True):
            known[piece] = np.array(encoding.ids, np.uint32)
        return np.concatenate([known[piece] for piece in pieces])


def _cut(text: str, pattern: re.Pattern[str], side: Callable[[re.Match[str]], int]) -> list[str]:
    bounds = [0, *map(side, pattern.finditer(text)), len(text)]
    return [text[start:stop] for start, stop in pairwise(bounds) if stop > start]
