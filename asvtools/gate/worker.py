"""Runs in asv's environment, on one commit's package. It reads commands and answers in JSON.

Counters take one process here, where asv would start one for each value.
"""

import io
import json
import sys
import traceback
from collections import defaultdict
from contextlib import redirect_stdout, suppress
from itertools import product
from pathlib import Path
from time import perf_counter_ns
from typing import Any

from asv_runner._aux import update_sys_path
from asv_runner.discovery import disc_benchmarks

import kvcache


def _by_class(suite: str) -> list[list[Any]]:
    update_sys_path(suite)
    groups = defaultdict(list)
    for benchmark in disc_benchmarks(suite):
        groups[benchmark.name.rpartition(".")[0], repr(benchmark.params)].append(benchmark)
    return list(groups.values())


def _outcomes(benchmarks: list[Any], index: int) -> dict[str, Any]:
    """One set-up serves a class's benchmarks. Each gives a value, "skipped" or an error."""
    first = benchmarks[0]
    try:
        first.set_param_idx(index)
        if first.do_setup():
            return {each.name: "skipped" for each in benchmarks}
        # asv made an instance for each benchmark; the first one's has been set up.
        owner = getattr(first.func, "__self__", None) or sys.modules[first.func.__module__]
        values = {
            each.name: getattr(owner, each.func.__name__)(*first._build_params())
            for each in benchmarks
        }
        first.do_teardown()
    except NotImplementedError:
        return {each.name: "skipped" for each in benchmarks}
    except Exception:
        reason = traceback.format_exc().strip().splitlines()[-1]
        return {each.name: f"broke: {reason}" for each in benchmarks}
    return {name: "skipped" if value != value else value for name, value in values.items()}


def count(suite: str, counters: list[str]) -> list[dict[str, Any]]:
    """Counters for every combination, and each other benchmark once, to see that it runs."""
    rows = []
    for group in _by_class(suite):
        counting = [each for each in group if each.func.__name__ in counters]
        cached = group[0].do_setup_cache()
        for index, params in enumerate(product(*group[0].params)):
            if chosen := counting if index else group:
                if cached is not None:
                    chosen[0].set_cache(cached)
                outcomes = _outcomes(chosen, index)
                rows += [
                    {
                        "name": each.name,
                        "params": ", ".join(params),
                        "version": each.version,
                        "value": outcomes[each.name],
                    }
                    for each in chosen
                ]
    return rows


_ready: dict[str, Any] = {}


def prepare(suite: str) -> list[str]:
    """Set up the timed work that this commit can do, and name it."""
    update_sys_path(suite)
    from benchmarks.gate import Gate

    for work in Gate.params[0]:
        with suppress(NotImplementedError):
            (gate := Gate()).setup(work)
            gate.time_work(work)
            _ready[work] = gate
    return list(_ready)


def time(work: str) -> int:
    started_ns = perf_counter_ns()
    _ready[work].time_work(work)
    return perf_counter_ns() - started_ns


if __name__ == "__main__":
    if Path(kvcache.__file__).parent.parent != Path.cwd():
        sys.exit(f"the gate would measure {kvcache.__file__}, not the commit")
    for line in sys.stdin:
        command, *arguments = json.loads(line)
        with redirect_stdout(io.StringIO()):  # asv prints a line for each skip
            answer = globals()[command](*arguments)
        print(json.dumps(answer), flush=True)
