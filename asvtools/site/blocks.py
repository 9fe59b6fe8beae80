"""What the findings page is made of. Text between backticks is shown as code."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from matplotlib.figure import Figure

from kvcache.stats import LEAST_DIFFERENCE
from kvcache.units import format_time


@dataclass(frozen=True)
class Entry:
    """A cell of a table that is more than plain text."""

    text: str
    style: str = ""
    link: str = ""


@dataclass(frozen=True)
class Table:
    """The first column names the rows."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str | Entry]]


@dataclass(frozen=True)
class Plot:
    figure: Figure
    description: str


@dataclass(frozen=True)
class Source:
    text: str
    link: str


@dataclass(frozen=True)
class Group:
    """With a title, it folds. Without one, its parts stand side by side where there is room."""

    parts: Sequence["Block"]
    title: str = ""
    is_open: bool = False


Block: TypeAlias = str | Table | Plot | Source | Group


@dataclass(frozen=True)
class Answer:
    subject: str
    text: str
    origin: str  # the runs that it comes from
    anchor: str  # of the section that has the figures


@dataclass(frozen=True)
class Section:
    anchor: str
    title: str
    blocks: Sequence[Block]  # a section that has none is left out
    introduction: str = ""


def shown(value: float | None, form: str) -> str:
    return "" if value is None else form.format(value)


def shown_error(error: float | None) -> str:
    return "0" if error == 0 else shown(error, "{:.0e}")


def shown_ms(time_ms: float | None) -> str:
    return "" if time_ms is None else format_time(time_ms * 1e6)


def first_win(ratios: dict[float, float]) -> float | None:
    """The shortest length from which every ratio is a gain."""
    found = None
    for length, ratio in sorted(ratios.items(), reverse=True):
        if ratio > 1 - LEAST_DIFFERENCE:
            break
        found = length
    return found
