"""S3-FIFO (Yang and others, SOSP 2023), over the ends of branches."""

from collections import OrderedDict

from kvcache.policies.paged import LeafQueue, PagedPolicy, Query, Run

_SMALL_SHARE = 0.1
_MOST_CHANCES = 3


class PagedS3Fifo(PagedPolicy):
    """New runs wait in a small queue, and reach the main one by a hit or by coming back soon.

    A run's note is None in the small queue. In the main queue it is the run's place in line, and
    its second chances: one for each hit. A run moves up at its first hit, not at the end of the
    small queue, since an inner run never gets there.
    """

    def __init__(self, budget_bytes: int, stride: int) -> None:
        super().__init__(budget_bytes, stride)
        self._small = LeafQueue()
        self._small_bytes = 0
        self._back_of_line = 0
        # Cuts made in the small queue, oldest first, with the bytes that each one stood for.
        self._ghosts: OrderedDict[tuple[tuple[str, str], int, bytes], int] = OrderedDict()
        self._ghost_bytes = 0

    def _join_main(self, run: Run, chances: int) -> None:
        self._back_of_line += 1
        run.note = (self._back_of_line, chances)

    def observe(self, query: Query) -> None:
        for run in query.reused:
            if run.note is None:
                self._small_bytes -= run.size_bytes
                self._join_main(run, 0)
            elif run.note[1] < _MOST_CHANCES:
                run.note = (run.note[0], run.note[1] + 1)

    def admit(self, run: Run) -> bool:
        name = (run.space, run.start, run.page(run.start, self.stride))
        if name in self._ghosts:
            self._ghost_bytes -= self._ghosts.pop(name)
            self._join_main(run, 0)
        else:
            self._small_bytes += run.size_bytes
        return True

    def offer(self, run: Run) -> None:
        if run.note is None:
            self._small.push(run.admitted_at, run)
        else:
            self.queue.push(run.note[0], run)

    def victim(self) -> tuple[Run, int]:
        small = self._small.first()
        if small is None or self._small_bytes <= _SMALL_SHARE * self.budget_bytes:
            while run := self.queue.first():
                if not run.note[1]:
                    return run, run.start
                self._join_main(run, run.note[1] - 1)
                self.offer(run)
        assert small, "the store asks only while it holds a run that it has offered"
        return small, small.start

    def evicted(self, run: Run, start: int) -> None:
        if run.note is not None:
            return
        size_bytes = (run.stop - start) * run.bytes_per_token
        self._small_bytes -= size_bytes
        name = (run.space, start, run.page(start, self.stride))
        self._ghost_bytes += size_bytes - self._ghosts.pop(name, 0)
        self._ghosts[name] = size_bytes
        while self._ghost_bytes > self.budget_bytes:
            self._ghost_bytes -= self._ghosts.popitem(last=False)[1]

    def forget(self, scope: str) -> None:
        for name in [name for name in self._ghosts if name[0][0] == scope]:
            self._ghost_bytes -= self._ghosts.pop(name)
