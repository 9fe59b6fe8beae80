"""results/benchmarks.json follows the suite alone, and never hides what a result file holds."""

import json
import os
from pathlib import Path

from asv.benchmarks import Benchmarks
from asv.config import Config
from asv.results import iter_results

from asvtools.cells import Benchmark, cells_for, widened
from kvcache.files import write_whole

_asv_load = Benchmarks.load


def _save(benchmarks: Benchmarks) -> None:
    folder = benchmarks._conf.results_dir
    path = Path(Benchmarks.get_benchmark_file_path(folder))
    saved: dict[str, Benchmark] = json.loads(path.read_bytes()) if path.exists() else {}
    saved.pop("version", None)
    # The names of your own logs depend on a variable, so they stay out of the tracked file.
    listed = os.environ.get("KVCACHE_TRACES", "").split(os.pathsep)
    own = {repr(Path(each).name) for each in listed if each}
    own -= {value for entry in saved.values() for axis in entry["params"] for value in axis}
    entries = {
        name: entry
        | {
            "params": [
                [each for each in axis if each not in own] or axis for axis in entry["params"]
            ]
        }
        for name, entry in benchmarks._all_benchmarks.items()
    }
    if gone := [entry for name, entry in saved.items() if name not in entries]:
        for results in iter_results(folder):
            entries |= {entry["name"]: entry for entry in gone if cells_for(results, entry)}
    if entries != saved:
        document = entries | {"version": Benchmarks.api_version}
        write_whole(path, json.dumps(document, indent=4, sort_keys=True).encode())


def _load(conf: Config, regex: list[str] | None = None) -> Benchmarks:
    """Each benchmark also gets the parameter values that only its stored results have."""
    entries: list[Benchmark] = list(_asv_load(conf).values())
    for results in iter_results(conf.results_dir):
        for entry in entries:
            entry["params"] = widened(entry["params"], cells_for(results, entry))
    return Benchmarks(conf, entries, regex)


def install() -> None:
    Benchmarks.save = _save
    Benchmarks.load = staticmethod(_load)
