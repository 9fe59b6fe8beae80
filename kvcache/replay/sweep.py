"""Hit rates for a trace, from the real store and policies with no arrays."""

import gc
import os
import sys
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from kvcache.errors import InputError
from kvcache.measure.reuse import Reuse, encoded
from kvcache.models.counting import CountingModel
from kvcache.policies.optimal import Optimal
from kvcache.store.store import Store
from kvcache.traces.trace import Trace

OPTIMAL = "optimal"
_DEFAULT_BUDGETS = 11
# Below this many requests in all, starting processes costs more than it saves.
_PARALLEL_REQUESTS = 40_000

Job = tuple[str, int]  # a policy and a budget in bytes


class Replay:
    def __init__(
        self, trace: Trace, bytes_per_token: int, stride: int = 16, warmup: float = 0.0
    ) -> None:
        """A block trace ignores `stride`. `warmup` is the share of requests left uncounted."""
        if not 0 <= warmup < 1:
            raise InputError(f"warmup must be at least 0 and below 1, not {warmup}")
        self.trace = trace
        self.warmup_requests = int(len(trace.requests) * warmup)
        self.reuse = Reuse(trace, 1 if trace.block_size else stride, self.warmup_requests)
        if not self.reuse.total_tokens:
            raise InputError(f"{trace.name} has no tokens to count")
        self.page_bytes = self.reuse.page_tokens * CountingModel(bytes_per_token).bytes_per_token
        self.working_set_bytes = self.reuse.working_set_pages * self.page_bytes

    def default_budgets(self) -> list[int]:
        """Powers of two, up to the first that holds the working set."""
        top = (max(self.working_set_bytes, self.page_bytes) - 1).bit_length()
        budgets = [2**power for power in range(top + 1) if 2**power >= self.page_bytes]
        return budgets[-_DEFAULT_BUDGETS:]

    def simulate(self, policy: str, budget_bytes: int) -> int:
        """Hit tokens, by serving every request from a store."""
        reuse = self.reuse
        kind = policy if policy != OPTIMAL else type("Seer", (Optimal,), {"future": reuse.future})
        store = Store(budget_bytes, kind, reuse.stride)
        model = CountingModel(self.page_bytes // reuse.stride)
        scale = reuse.page_tokens // reuse.stride
        reused = np.array(store.replay(model, encoded(self.trace)))
        return int(np.minimum(reused * scale, self.trace.lengths)[self.warmup_requests :].sum())

    def _known(self, policy: str, budget_bytes: int) -> int | None:
        """Hit tokens, where the one pass over the trace already gives them."""
        room_pages = budget_bytes // self.page_bytes
        if policy == "paged-lru":
            return self.reuse.lru_hit_tokens(room_pages)
        if policy == OPTIMAL and room_pages >= self.reuse.pages_needed_at_once:
            return self.reuse.ceiling_tokens
        return None

    def hit_tokens(
        self,
        jobs: Sequence[Job],
        processes: int | None = None,
        advance: Callable[[], None] = lambda: None,
    ) -> dict[Job, int]:
        found = {}
        for job in jobs:
            if (known := self._known(*job)) is not None:
                found[job] = known
                advance()
        pending = [job for job in jobs if job not in found]
        for job, tokens in zip(pending, self._simulate_all(pending, processes), strict=True):
            found[job] = tokens
            advance()
        return {job: found[job] for job in jobs}

    def _simulate_all(self, jobs: list[Job], processes: int | None) -> Iterator[int]:
        processes = min(len(jobs), processes or os.cpu_count() or 1)
        if processes < 2 or len(jobs) * len(self.trace.requests) < _PARALLEL_REQUESTS:
            yield from (self.simulate(*job) for job in jobs)
            return
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor

        # A fork shares the trace instead of pickling it, but is safe only on Linux.
        context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        pool = ProcessPoolExecutor(processes, context, _adopt, (self,))
        try:
            yield from pool.map(_simulate_in_worker, jobs)
        finally:
            pool.shutdown(cancel_futures=True)


_adopted: list[Replay] = []


def _adopt(replay: Replay) -> None:
    _adopted.append(replay)
    gc.freeze()  # collections would otherwise walk, and so copy, the parent's whole trace


def _simulate_in_worker(job: Job) -> int:
    return _adopted[0].simulate(*job)
