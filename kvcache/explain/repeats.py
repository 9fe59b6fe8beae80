"""Which parts of a prompt were sent before, wherever they stood. No two prompts are compared."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from kvcache.tokens import TokenIds, page_names

# Text counts as sent before where 8 windows in a row, and so 16 tokens, are all known. Each window
# has about a 3% chance to seem known when it is not, which 8 in a row never do.
_WINDOW_TOKENS, _WINDOWS_IN_A_ROW, _BITS_A_WINDOW = 9, 8, 32
_LEAST_TOKENS = _WINDOW_TOKENS + _WINDOWS_IN_A_ROW - 1
_LEAST_BITS = 2**27


class SeenText:
    """A table with one bit for the hash of each window of tokens."""

    def __init__(self, most_windows: int) -> None:
        bits = max(_LEAST_BITS, _BITS_A_WINDOW * most_windows).bit_length() - 1
        self._shift = np.uint64(64 - bits)
        self._table = np.zeros(2**bits // 8, np.uint8)

    def mark(self, ids: TokenIds, start: int, scope_hash: int) -> NDArray[np.bool_]:
        """Remember the ids from `start` on, and say for each whether it was known."""
        lead = min(start, _WINDOW_TOKENS - 1)
        ids = ids[start - lead :]
        if len(ids) < _WINDOW_TOKENS:
            return np.zeros(len(ids) - lead, bool)
        windows = sliding_window_view(ids + (scope_hash << 24), _WINDOW_TOKENS)
        slots = np.frombuffer(page_names(windows, mix=False), np.uint64) >> self._shift
        places, masks = (slots >> 3).astype(np.intp), (1 << (slots & 7)).astype(np.uint8)
        known = (self._table[places] & masks) > 0
        np.bitwise_or.at(self._table, places, masks)
        if len(ids) < _LEAST_TOKENS:
            return np.zeros(len(ids) - lead, bool)
        so_far = np.concatenate([[0], known.cumsum()])
        opens = so_far[_WINDOWS_IN_A_ROW:] - so_far[:-_WINDOWS_IN_A_ROW] == _WINDOWS_IN_A_ROW
        changes = np.zeros(len(ids) + 1, np.int32)
        changes[: len(opens)] += opens
        changes[_LEAST_TOKENS:] -= opens
        return changes.cumsum()[lead:-1] > 0


class SeenBlocks:
    """An id that names its whole prefix can't come back after a change, but others can."""

    def __init__(self) -> None:
        self._ids: dict[int, set[int]] = {}

    def mark(self, ids: TokenIds, start: int, scope_hash: int) -> NDArray[np.bool_]:
        seen, tail = self._ids.setdefault(scope_hash, set()), ids[start:].tolist()
        known = np.fromiter(map(seen.__contains__, tail), bool, len(tail))
        seen.update(tail)
        return known
