"""The nodes of a radix tree over runs of pages. A walk takes a step a branch, not a step a page."""

from collections.abc import Callable
from operator import attrgetter

from kvcache.index.interface import Entry
from kvcache.policies.view import Run, Space


class Node(Entry):
    """A space's root has no tokens and no parent, and no policy sees it."""

    __slots__ = (
        "bytes_per_token",
        "children",
        "hits",
        "key",
        "last_used",
        "last_used_s",
        "parent",
        "run",
    )

    def __init__(
        self,
        space: Space,
        parent: "Node | None",
        key: bytes,
        start: int,
        stop: int,
        bytes_per_token: int,
        now: int,
        now_s: float | None,
    ) -> None:
        self.space = space
        self.parent = parent
        self.key = key  # names the pages from `start`; may go on past `stop`
        self.start = start
        self.stop = stop
        self.bytes_per_token = bytes_per_token
        self.size_bytes = (stop - start) * bytes_per_token
        self.admitted_at = self.last_used = now
        self.last_used_s = now_s
        self.hits = self.pins = 0
        self.children: dict[bytes, Node] | None = None  # by the name of their first page
        self.run: Run = Run(self) if parent else _NO_RUN

    @property
    def evictable(self) -> bool:
        return bool(self.parent) and not (self.pins or self.children)

    def split(self, position: int, key_offset: int, page_key_bytes: int) -> "Node":
        """Give the tokens before `position` a node of their own. This one stays queued as it is."""
        parent = self.parent
        assert parent
        assert parent.children
        head = Node(
            self.space,
            parent,
            self.key[:key_offset],
            self.start,
            position,
            self.bytes_per_token,
            self.admitted_at,
            self.last_used_s,
        )
        head.last_used, head.hits, head.pins = self.last_used, self.hits, self.pins
        head.run.note = self.run.note
        parent.children[head.key[:page_key_bytes]] = head
        self.parent, self.start, self.key = head, position, self.key[key_offset:]
        self.size_bytes -= head.size_bytes
        head.children = {self.key[:page_key_bytes]: self}
        return head

    def descendants(self) -> list["Node"]:
        """Each comes after its parent."""
        found = list((self.children or {}).values())
        for node in found:
            if node.children:
                found += node.children.values()
        return found


_NO_RUN: Run = None  # type: ignore[assignment]  # so that a first run's `parent` reads as None
node_of: Callable[[Run], Node] = attrgetter("_node")
