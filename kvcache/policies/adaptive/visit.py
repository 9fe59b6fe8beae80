"""What `adaptive` remembers of one request."""

from dataclasses import dataclass, field


@dataclass(slots=True, eq=False)
class Visit:
    """A request's pages fall into *segments*, from the most often seen ones to the new ones."""

    number: int
    arrival_s: float | None
    scope: str
    page_bytes: int
    turn: int = 0  # how many requests in a row took up what the one before them added
    known_pages: int = 0  # that had been seen before
    # Segment i has the class `classes[i]`, and lies between the tokens `bounds[i]` and the next.
    bounds: list[int] = field(default_factory=list)
    classes: list[int] = field(default_factory=list)
    # For each segment that is not yet reused, last first: the page whose reuse counts as its own.
    awaited_pages: list[int] = field(default_factory=list)
    next_wait: int = 0  # the row of the first of those in the wait log
    lru_bytes: int = 0  # what LRU would still hold on this request's account
