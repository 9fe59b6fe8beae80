"""The evidence that `adaptive` learns from: how long each segment waited for its next use."""

from array import array
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

WINDOW_REQUESTS = 16_384
_COLUMNS = 4  # those of `Waits`
_TRIM_EVERY_ROWS = 1024  # trimming moves every row, so it is done in batches


@dataclass(frozen=True)
class Waits:
    """One item for each wait, oldest first. Times are counted in requests."""

    began: Floats
    classes: Floats
    sizes_bytes: Floats
    reused_after: Floats  # 0 while it still waits

    def since(self, first_request: float) -> "Waits":
        first = self.began.searchsorted(first_request)
        return Waits(*(column[first:] for column in vars(self).values()))


class WaitLog:
    def __init__(self) -> None:
        self.next_row = 0
        self._cells = array("d")
        self._first_row = 0

    def begin(self, now: int, page_class: int, size_bytes: int) -> None:
        self._cells.fromlist([now, page_class, size_bytes, 0])
        self.next_row += 1
        if not self.next_row % _TRIM_EVERY_ROWS:
            began = np.frombuffer(self._cells)[::_COLUMNS]
            stale_rows = int(began.searchsorted(now - WINDOW_REQUESTS))
            del began  # an array can't shrink while a view of it lives
            del self._cells[: stale_rows * _COLUMNS]
            self._first_row += stale_rows

    def end(self, row: int, waited_requests: int) -> None:
        if row >= self._first_row:
            self._cells[(row - self._first_row + 1) * _COLUMNS - 1] = waited_requests

    def waits(self) -> Waits:
        return Waits(*np.array(self._cells).reshape(-1, _COLUMNS).T)
