"""The KV arrays of one entry. They break at the multiples of `PIECE_TOKENS`."""

from collections.abc import Callable
from typing import Any, TypeAlias

# Cutting a run copies at most one piece, so a small eviction never pays for a long prompt.
PIECE_TOKENS = 256

Pieces: TypeAlias = list[Any]  # of the model's own array type
Copy: TypeAlias = Callable[[Any, int, int], Any]  # copies a range of tokens into a new piece


def cut_pieces(cut: Copy, workspace: Any, start: int, stop: int) -> Pieces:
    pieces = []
    while (edge := start - start % PIECE_TOKENS + PIECE_TOKENS) < stop:
        pieces.append(cut(workspace, start, edge))
        start = edge
    pieces.append(cut(workspace, start, stop))
    return pieces


def covering(pieces: Pieces, held: range, kept: range) -> Pieces:
    """Those of the pieces of `held` that have a token of `kept`."""
    skipped = held.start // PIECE_TOKENS
    return pieces[
        kept.start // PIECE_TOKENS - skipped : (kept.stop - 1) // PIECE_TOKENS - skipped + 1
    ]


def narrow(pieces: Pieces, held: range, kept: range, trim: Copy) -> tuple[Pieces, int]:
    """The pieces for a shorter range, and how many tokens were copied to make them.

    A view would be free, but would keep the whole of its array alive.
    """
    pieces, copied_tokens = covering(pieces, held, kept), 0
    for index in {0, len(pieces) - 1}:
        edge = (kept.start // PIECE_TOKENS + index) * PIECE_TOKENS
        held_from, held_to = max(edge, held.start), min(edge + PIECE_TOKENS, held.stop)
        kept_from, kept_to = max(held_from, kept.start), min(held_to, kept.stop)
        if kept_to - kept_from < held_to - held_from:
            pieces[index] = trim(pieces[index], kept_from - held_from, kept_to - held_from)
            copied_tokens += kept_to - kept_from
    return pieces, copied_tokens
