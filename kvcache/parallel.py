"""Run independent jobs on all cores, and leave no process behind."""

import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar

from kvcache.cluster import Cluster
from kvcache.errors import WorkerDiedError

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

Shared = TypeVar("Shared")
Job = TypeVar("Job")
Result = TypeVar("Result")

# From a description and a number of steps, a function to call after each step.
Progress: TypeAlias = Callable[[str, int], AbstractContextManager[Callable[[], None]]]

# Below this many in all, starting processes costs more than it saves.
_LEAST_PARALLEL_REQUESTS = 40_000
_in_worker: list[Any] = []  # what the jobs share


def no_progress(description: str, steps: int) -> AbstractContextManager[Callable[[], None]]:
    return nullcontext(lambda: None)


@contextmanager
def collector_paused() -> Iterator[None]:
    """For work that makes many objects and no garbage, where collections only cost time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class Workers(Generic[Shared], ExitStack):
    """Runs jobs that share one large object: here, on all cores, or on a Dask cluster."""

    def __init__(
        self, shared: Shared, processes: int | None, dask: str | None, progress: Progress
    ) -> None:
        super().__init__()
        self._shared, self._processes, self._progress = (
            shared,
            processes or usable_cores(),
            progress,
        )
        self._cluster = self.enter_context(Cluster(dask, shared)) if dask else None

    def run(
        self,
        description: str,
        work: Callable[[Shared, Job], Result],
        jobs: Sequence[Job],
        size: float,
    ) -> list[Result]:
        """`work(shared, job)` for each job. `size` is that of them all, in requests served."""
        if self._cluster:
            results = self._cluster.run(partial(_run, work), jobs)
        elif min(self._processes, len(jobs)) < 2 or size < _LEAST_PARALLEL_REQUESTS:
            results = (_run(work, self._shared, job) for job in jobs)
        else:
            results = _in_processes(work, self._shared, jobs, self._processes)
        found = []
        with self._progress(description, len(jobs)) as advance, closing(results):
            for result in results:
                found.append(result)
                advance()
        return found


def _in_processes(
    work: Callable[[Shared, Job], Result], shared: Shared, jobs: Sequence[Job], processes: int
) -> Generator[Result, None, None]:
    import multiprocessing
    from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

    # A fork shares the trace instead of pickling it, but is safe only on Linux.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    stop_signal, stop = context.Pipe(duplex=False)
    pool = ProcessPoolExecutor(min(processes, len(jobs)), context, _start, (shared, stop_signal))
    try:
        yield from pool.map(partial(_run_in_worker, work), jobs)
    except BrokenProcessPool:
        raise WorkerDiedError(
            "a worker process was killed, most likely for lack of memory. Try --jobs 1"
        ) from None
    finally:
        stop.send(None)
        pool.shutdown(cancel_futures=True)
        stop.close()
        stop_signal.close()


def _run(work: Callable[[Shared, Job], Result], shared: Shared, job: Job) -> Result:
    with collector_paused():
        result = work(shared, job)
        gc.collect(0)  # the job's index, which is all in the youngest generation
    return result


def _run_in_worker(work: Callable[[Shared, Job], Result], job: Job) -> Result:
    return _run(work, _in_worker[0], job)


def _start(shared: object, stop_signal: "Connection") -> None:
    _in_worker.append(shared)
    gc.freeze()  # collections would otherwise walk, and so copy, the parent's whole trace
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_when_unwanted, args=[stop_signal], daemon=True).start()


def _exit_when_unwanted(stop_signal: "Connection") -> None:
    from multiprocessing import connection, parent_process

    parent = parent_process()
    assert parent
    connection.wait([stop_signal, parent.sentinel])
    os._exit(0)
