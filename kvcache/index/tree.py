"""The index of shared pages, which every paged policy runs on."""

from kvcache.errors import InputError
from kvcache.index.interface import Entry, Index, Layout, Lease, Listener, Match, Prompt
from kvcache.index.node import Node, node_of
from kvcache.policies.paged import PagedPolicy
from kvcache.policies.view import Query, Run, Space
from kvcache.shapes.kv import KvShape
from kvcache.tokens import equal_pages


class PageTree(Index):
    """A lease pins every node from its tip up to the root."""

    def __init__(
        self,
        policy: PagedPolicy,
        budget_bytes: int,
        layout: Layout,
        listener: Listener | None,
        hybrid: KvShape | None = None,
    ) -> None:
        super().__init__(budget_bytes, layout, listener, hybrid)
        self._policy = policy
        self._roots: dict[str, dict[str, Node]] = {}  # by scope and model
        self._version = 0
        self._last_release = -1

        def overrides(hook: str) -> bool:
            return getattr(type(policy), hook) is not getattr(PagedPolicy, hook)

        # A call costs as much as a step of a walk, so hooks that do nothing are left out.
        self._expires = overrides("expired")
        self._observes = overrides("observe")
        self._admits = overrides("admit")
        self._hears_withdrawals = overrides("withdraw")
        self._hears_evictions = overrides("evicted")
        self._chooses_victims = overrides("victim")
        # Under plain LRU, a leaf that is shortened keeps its place in the queue.
        self._requeues = any(map(overrides, ("rank", "offer", "withdraw", "victim")))

    def advance(self, now_s: float) -> None:
        self._now_s = now_s
        while self._expires and (run := self._policy.expired(now_s)):
            self._cut(self._checked(run, run.start, "expired"), run.start)

    def _walk(self, node: Node, key: bytes, limit: int, path: list[Node]) -> int:
        """Follow `key` down from `node`, adding to `path`. Return the position reached."""
        stride, page_key_bytes = self.stride, self._page_key_bytes
        position = node.stop
        while position < limit and (children := node.children):
            offset = position // stride * page_key_bytes
            child = children.get(key[offset : offset + page_key_bytes])
            if child is None:
                break
            path.append(node := child)
            position = node.stop if node.stop < limit else limit
            if not key.startswith(node.key, offset):
                pages = (position - node.start) // stride
                pages = equal_pages(node.key, key, offset, pages, page_key_bytes)
                position = node.start + pages * stride
            if position < node.stop:
                break
        return position

    def match(self, prompt: Prompt) -> Match:
        path: list[Node] = []
        roots = self._roots.get(prompt.scope)
        root = roots and roots.get(prompt.model)
        tokens = self._walk(root, prompt.key, prompt.reusable, path) if root else 0
        return Match(tokens, path, tokens, self._version)

    def acquire(self, prompt: Prompt, match: Match | None = None) -> Lease:
        number = self.requests
        self.requests = number + 1
        if not prompt.storable:
            return Lease(prompt, number, 0, 0, None)
        roots = self._roots.get(prompt.scope)
        root = (roots and roots.get(prompt.model)) or self._new_root(prompt)
        root.pins += 1
        path: list[Node]
        if match and match.version == self._version:
            path, tokens = match.entries, match.tokens  # type: ignore[assignment]
        else:
            tokens = self._walk(root, prompt.key, prompt.reusable, path := [])
        if path and tokens < path[-1].stop:
            path = [*path[:-1], self._split(path[-1], tokens)]
        if self._observes:
            self._observe(prompt, number, root.space, path)
        if not path:
            return Lease(prompt, number, 0, 0, root)
        self._pin(path)
        return Lease(prompt, number, tokens, tokens, path[-1])

    def refresh(self, prompt: Prompt, match: Match) -> bool:
        path: list[Node] = match.entries  # type: ignore[assignment]
        if not path or match.version != self._version or self.pinned_bytes or self._hybrid:
            return False
        tip, number = path[-1], self.requests
        if not tip.stop == match.tokens == prompt.storable:
            return False
        if self._observes:
            self._observe(prompt, number, tip.space, path)
        self._last_release, self.requests = number, number + 1
        for node in path:
            node.last_used, node.last_used_s = number, self._now_s
            node.hits += 1
        if not tip.children:
            self._withdraw(tip.run)
            self._policy.offer(tip.run)
        return True

    def _new_root(self, prompt: Prompt) -> Node:
        root = Node(Space(prompt.scope, prompt.model), None, b"", 0, 0, 0, 0, None)
        self._roots.setdefault(prompt.scope, {})[prompt.model] = root
        return root

    def _observe(self, prompt: Prompt, number: int, space: Space, path: list[Node]) -> None:
        self._policy.observe(
            Query(
                number,
                self._now_s,
                space,
                prompt.key,
                self._page_key_bytes,
                prompt.storable,
                prompt.bytes_per_token,
                prompt.reply_length,
                [node.run for node in path],
            )
        )

    def _split(self, tail: Node, position: int) -> Node:
        self._version += 1
        key_offset = (position - tail.start) // self.stride * self._page_key_bytes
        head = tail.split(position, key_offset, self._page_key_bytes)
        if self._listener:
            self._listener.split(head, tail)
        return head

    def _pin(self, path: list[Node]) -> None:
        tip = path[-1]
        if not (tip.pins or tip.children):
            self._withdraw(tip.run)
        for node in path:
            if not node.pins:
                self.pinned_bytes += node.size_bytes
            node.pins += 1
            node.hits += 1

    def _withdraw(self, run: Run) -> None:
        run.ticket = 0
        if self._hears_withdrawals:
            self._policy.withdraw(run)

    def publish(self, lease: Lease, stop: int) -> None:
        start = lease.published_tokens
        if stop <= start:
            return
        prompt, stride, page_key_bytes = lease.prompt, self.stride, self._page_key_bytes
        tip: Node = lease.tip  # type: ignore[assignment]
        offset = start // stride * page_key_bytes
        first_page = prompt.key[offset : offset + page_key_bytes]
        if tip.children and first_page in tip.children:
            self._adopt(lease, tip, stop)
            PageTree.publish(self, lease, stop)
            return

        end, bytes_per_token = stop, prompt.bytes_per_token
        if lease.reserved_bytes and self._lengthen(lease, tip, stop):
            return
        # A prompt too large for the budget keeps its head.
        room_bytes = self.budget_bytes - self.pinned_bytes - self.reserved_bytes
        if (end - start) * bytes_per_token > room_bytes + lease.reserved_bytes:
            end = start + (room_bytes + lease.reserved_bytes) // bytes_per_token // stride * stride
        if end > start:
            key = prompt.key[offset : end // stride * page_key_bytes]
            node = Node(tip.space, tip, key, start, end, bytes_per_token, lease.number, self._now_s)
            if not self._admits or self._policy.admit(node.run):
                if lease.reserved_bytes:
                    self.give_back(lease, node.size_bytes)
                if self._attach(node, tip, first_page):
                    lease.tip, lease.published_tokens = node, node.stop
        if self._listener and lease.published_tokens < stop:
            self._listener.skipped(lease, lease.published_tokens, stop)

    def _lengthen(self, lease: Lease, tip: Node, stop: int) -> bool:
        """Add reserved pages to a run that this request alone has used, if nobody need be told."""
        size_bytes = (stop - tip.stop) * tip.bytes_per_token
        own = tip.admitted_at == lease.number and tip.parent and not (tip.hits or tip.children)
        if not own or self._admits or self._listener or size_bytes > lease.reserved_bytes:
            return False
        self._version += 1
        first = tip.start // self.stride * self._page_key_bytes
        last = stop // self.stride * self._page_key_bytes
        tip.key, tip.stop, lease.published_tokens = lease.prompt.key[first:last], stop, stop
        tip.size_bytes += size_bytes
        self.pinned_bytes += size_bytes
        lease.reserved_bytes -= size_bytes
        self.reserved_bytes -= size_bytes
        return True

    def _adopt(self, lease: Lease, tip: Node, stop: int) -> None:
        """Another request stored these pages first. Use its copy, and give back the room."""
        path: list[Node] = []
        position = self._walk(tip, lease.prompt.key, stop, path)
        if position < path[-1].stop:
            path[-1] = self._split(path[-1], position)
        self._pin(path)
        self.give_back(lease, (position - tip.stop) * lease.prompt.bytes_per_token)
        lease.tip, lease.published_tokens = path[-1], position

    def _attach(self, node: Node, parent: Node, first_page: bytes) -> bool:
        """Make room for a new node, and pin it. It may come out shorter, or not be kept at all."""
        self._version += 1
        if parent.children:
            parent.children[first_page] = node
        else:
            parent.children = {first_page: node}
        self.free_bytes -= node.size_bytes
        if self.free_bytes < 0:
            if not self._policy.newcomers_compete:
                node.pins = 1
                self.evict(node)
            else:
                self._policy.offer(node.run)
                self.evict(node)
                if node.parent is None:
                    return False
                self._withdraw(node.run)
        node.pins = 1
        self.pinned_bytes += node.size_bytes
        if self._listener:
            self._listener.admitted(node)
        return True

    def release(self, lease: Lease) -> None:
        if lease.reserved_bytes:
            self.give_back(lease, lease.reserved_bytes)
        tip: Node | None = lease.tip  # type: ignore[assignment]
        if tip is None:
            return
        lease.tip = None
        # With one request at a time this is its number. Otherwise it is unique to this release.
        now = self._last_release + 1
        self._last_release = now = now if now > lease.number else lease.number
        now_s = self._now_s
        node: Node | None = tip
        while node:
            node.last_used, node.last_used_s = now, now_s
            node.pins -= 1
            if not node.pins:
                self.pinned_bytes -= node.size_bytes
            node = node.parent
        if not (tip.pins or tip.children):
            self._became_leaf(tip)

    def _became_leaf(self, node: Node) -> None:
        if node.parent:
            self._policy.offer(node.run)
            return
        scope, model = node.space
        del self._roots[scope][model]
        if not self._roots[scope]:
            del self._roots[scope]

    def evict(self, newcomer: Node | None = None) -> None:
        policy, stride = self._policy, self.stride
        while (free_bytes := self.free_bytes) < 0:
            if not self._chooses_victims and (run := policy.queue.first()):
                node = node_of(run)
                start = node.start
            else:
                run, start = policy.victim()
                node = self._checked(run, start, "victim")
            if node.size_bytes > -free_bytes and node.bytes_per_token:
                # Floor division of a negative number rounds the pages needed up.
                enough = node.stop + free_bytes // (stride * node.bytes_per_token) * stride
                start = enough if enough > start else start
            self._cut(node, start, node is not newcomer)

    def _checked(self, run: Run, start: int, hook: str) -> Node:
        if isinstance(run, Run):
            node = node_of(run)
            inside = node.start < start < node.stop and not start % self.stride
            if node.parent and not (node.pins or node.children) and (start == node.start or inside):
                return node
        raise InputError(
            f"{type(self._policy).__name__}.{hook} must return a leaf that is on offer, and a "
            "boundary in it. A policy with its own queues must drop a run in `withdraw`"
        )

    def _cut(self, node: Node, start: int, was_stored: bool = True) -> None:
        """Evict an offered leaf's tokens from `start` on."""
        self._version += 1
        run, kept_bytes = node.run, (start - node.start) * node.bytes_per_token
        size_bytes = node.size_bytes - kept_bytes
        if was_stored:
            self.evictions += (node.stop - start) // self.stride or 1
            if self._listener:
                self._listener.evicted(node, start, size_bytes)
        requeued = self._requeues or start == node.start
        if requeued:
            self._withdraw(run)
        if self._hears_evictions:
            self._policy.evicted(run, start)
        self.free_bytes += size_bytes
        node.stop, node.size_bytes = start, kept_bytes
        if start > node.start:
            # Cutting the key at every eviction would cost the run's length each time.
            key_bytes = (start - node.start) // self.stride * self._page_key_bytes
            if len(node.key) > 2 * key_bytes:
                node.key = node.key[:key_bytes]
            if requeued:
                self._policy.offer(run)
            return
        parent: Node = node.parent  # type: ignore[assignment]
        siblings: dict[bytes, Node] = parent.children  # type: ignore[assignment]
        del siblings[node.key[: self._page_key_bytes]]
        # Without the cycle through `run`, the node goes as soon as the policy's queue lets it.
        node.parent, node.key = None, b""
        del node.run
        if not (siblings or parent.pins):
            self._became_leaf(parent)

    def entries_of(self, scope: str) -> list[Entry]:
        return [node for root in self._roots.get(scope, {}).values() for node in root.descendants()]

    def clear(self, scope: str) -> None:
        for root in list(self._roots.get(scope, {}).values()):
            for node in reversed(root.descendants()):
                self._cut(node, node.start)
        self._policy.forget(scope)
