"""Policies that store nothing, or whole prefixes."""

from abc import ABC, abstractmethod
from collections.abc import Iterable


class NoCache:
    """Plain recomputation."""


class CopyPolicy(ABC):
    """Chooses which prefixes get a copy of their own. The least recently used copy goes first."""

    @abstractmethod
    def boundaries(self, reused: int, last: int, stride: int) -> Iterable[int]:
        """The prefix lengths to store, shortest first: above `reused`, and at most `last`."""


class AllBoundaries(CopyPolicy):
    """A copy at every boundary."""

    def boundaries(self, reused: int, last: int, stride: int) -> Iterable[int]:
        return range(reused + stride, last + 1, stride)


class LongestBoundary(CopyPolicy):
    """A copy at the prompt's last boundary."""

    def boundaries(self, reused: int, last: int, stride: int) -> Iterable[int]:
        return (last,)
