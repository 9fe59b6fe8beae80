"""Paged policies that are only an order."""

from kvcache.policies.paged import PagedPolicy
from kvcache.policies.view import Run


class PagedLru(PagedPolicy):
    """The least recently used leaf goes first, which is the default rank."""


class PagedFifo(PagedPolicy):
    """The leaf that was stored first goes first."""

    def rank(self, run: Run) -> int:
        return run.admitted_at


class PagedLfu(PagedPolicy):
    """The leaf with the fewest hits goes first; among equals, the least recently used."""

    def rank(self, run: Run) -> tuple[int, int]:
        return run.hits, run.last_used
