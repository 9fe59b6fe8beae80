"""Sort a trace's requests by the value of a field, such as their tenant."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kvcache.traces.trace import Request

_MOST_NAME_CHARACTERS = 60


@dataclass(frozen=True)
class Grouping:
    field: str
    values: list[str | None]  # None for the requests that lack the field
    numbers: NDArray[np.intp]  # for each request, the position of its value

    def sums(self, by_request: ArrayLike) -> NDArray[np.int64]:
        return np.bincount(self.numbers, np.asarray(by_request, float)).astype(np.int64)


def value_of(request: Request, field: str) -> str | None:
    own = request.scope if field == "scope" else request.session if field == "session" else None
    return request.groups.get(field, own) if request.groups else own


def group_name(value: str | None) -> str:
    """Short enough for a table."""
    name = "(none)" if value is None else value
    return name if len(name) <= _MOST_NAME_CHARACTERS else f"{name[: _MOST_NAME_CHARACTERS - 1]}…"


def group_by(requests: Sequence[Request], field: str) -> Grouping:
    positions: dict[str | None, int] = {}
    numbers = [positions.setdefault(value_of(each, field), len(positions)) for each in requests]
    return Grouping(field, list(positions), np.array(numbers))
