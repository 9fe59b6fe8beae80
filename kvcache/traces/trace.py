"""What every source of requests produces."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvcache.traces.tokens import INT64, Tokens


class Request(NamedTuple):
    scope: str
    tokens: Tokens


@dataclass(frozen=True)
class Blocks:
    """Marks a trace whose tokens are block ids.

    Each prompt ends with one extra id. Boundaries lie strictly inside a prompt, so with a stride
    of 1 that lets the store keep every listed block.
    """

    size_tokens: int
    true_lengths: list[int]


@dataclass(frozen=True)
class Trace:
    name: str
    requests: list[Request]
    format: str = "generated"
    notes: tuple[str, ...] = ()  # every choice made in reading it, for the output to state
    blocks: Blocks | None = None

    def encoded(self) -> Iterator[tuple[str, bytes]]:
        """Each scope and prompt, as the store keys them. Their source has checked them."""
        return ((scope, np.asarray(tokens, INT64).tobytes()) for scope, tokens in self.requests)

    @property
    def lengths(self) -> list[int]:
        if self.blocks:
            return self.blocks.true_lengths
        return [len(request.tokens) for request in self.requests]
