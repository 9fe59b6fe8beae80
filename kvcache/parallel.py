"""Run independent jobs on all cores, and leave no process behind."""

import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

Shared = TypeVar("Shared")
Job = TypeVar("Job")
Result = TypeVar("Result")

# From a description and a number of steps, a function to call after each step.
Progress: TypeAlias = Callable[[str, int], AbstractContextManager[Callable[[], None]]]

_in_worker: list[Any] = []  # what the jobs share


class WorkerDiedError(RuntimeError):
    """A worker process was killed."""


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


def run_jobs(
    work: Callable[[Shared, Job], Result], shared: Shared, jobs: Sequence[Job], processes: int
) -> Iterator[Result]:
    """Yield `work(shared, job)` for each job, in order. `shared` goes to each process once."""
    if min(processes, len(jobs)) < 2:
        yield from (_run(work, shared, job) for job in jobs)
        return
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
