"""The KV arrays of one run."""

from collections.abc import Callable
from typing import Any

# Cutting a run copies at most one piece, so a small eviction never pays for a long prompt.
_PIECE_TOKENS = 256


class Pieces:
    """Arrays that break at the multiples of `_PIECE_TOKENS`, for the tokens from `start` on."""

    __slots__ = ("arrays", "start", "stop", "trim")

    def __init__(
        self, arrays: list[Any], start: int, stop: int, trim: Callable[[Any, int, int], Any]
    ) -> None:
        self.arrays = arrays
        self.start = start
        self.stop = stop
        self.trim = trim

    def up_to(self, position: int) -> list[Any]:
        """The arrays that hold the tokens before `position`."""
        return self.arrays[: (position - 1) // _PIECE_TOKENS - self.start // _PIECE_TOKENS + 1]

    def part(self, start: int, stop: int) -> tuple["Pieces", int]:
        """The pieces for a shorter range, and how many tokens were copied to make them.

        A view would be free, but would keep the whole of its array alive.
        """
        first = start // _PIECE_TOKENS
        arrays = self.up_to(stop)[first - self.start // _PIECE_TOKENS :]
        copied_tokens = 0
        for index in {0, len(arrays) - 1}:
            edge = (first + index) * _PIECE_TOKENS
            held_from, held_to = max(edge, self.start), min(edge + _PIECE_TOKENS, self.stop)
            kept_from, kept_to = max(held_from, start), min(held_to, stop)
            if kept_to - kept_from < held_to - held_from:
                arrays[index] = self.trim(arrays[index], kept_from - held_from, kept_to - held_from)
                copied_tokens += kept_to - kept_from
        return Pieces(arrays, start, stop, self.trim), copied_tokens


def cut_pieces(
    cut: Callable[[Any, int, int], Any], workspace: Any, start: int, stop: int
) -> list[Any]:
    arrays = []
    while (edge := start - start % _PIECE_TOKENS + _PIECE_TOKENS) < stop:
        arrays.append(cut(workspace, start, edge))
        start = edge
    arrays.append(cut(workspace, start, stop))
    return arrays
