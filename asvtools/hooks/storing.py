"""A run adds to a commit's stored results, and saves after each benchmark."""

import copy
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path

from asv.results import Results
from asv.runner import BenchmarkResult

from asvtools.cells import Benchmark, Cell, Combination, cells_for, read_cells, write_cells
from kvcache.files import write_whole


@dataclass(frozen=True)
class _Stored:
    folder: str
    results: Results


class KeptResults(Results):  # type: ignore[misc]  # asv has no type annotations
    """In memory, a benchmark has only what this run measured. The file gets the rest as well."""

    is_quick = False  # one sample of each, which is worth less than what is stored

    def __init__(self, *arguments: object) -> None:
        super().__init__(*arguments)
        self._stored: _Stored | None = None
        self._measured: dict[str, Benchmark] = {}

    def load_data(self, result_dir: str) -> None:
        """asv calls this only if it is going to save."""
        super().load_data(result_dir)
        self._stored = _Stored(result_dir, copy.deepcopy(self))

    def add_result(
        self,
        benchmark: Benchmark,
        result: BenchmarkResult,
        selected_idx: list[int] | None = None,
        **options: object,
    ) -> None:
        if selected_idx is not None:
            chosen = set(selected_idx)
            values = [each if at in chosen else math.nan for at, each in enumerate(result.result)]
            result = result._replace(result=values)
        super().add_result(benchmark, result, **options)
        self._measured[benchmark["name"]] = benchmark

    def save_so_far(self) -> None:
        if self._stored:
            self.save(self._stored.folder)

    def save(self, result_dir: str) -> None:
        assert self._stored
        merged = copy.copy(self)
        for column in ("_results", "_stats", "_samples", "_benchmark_params"):
            setattr(merged, column, dict(getattr(self, column)))
        for name, benchmark in self._measured.items():
            before = cells_for(self._stored.results, benchmark)
            write_cells(merged, name, self._joined(before, name), benchmark["params"])
        with tempfile.TemporaryDirectory() as scratch:
            Results.save(merged, scratch)  # it writes in place, which Ctrl-C would cut short
            write_whole(
                Path(result_dir, self._filename), Path(scratch, self._filename).read_bytes()
            )

    def _joined(self, before: dict[Combination, Cell], name: str) -> dict[Combination, Cell]:
        """A skip, a failure or a quick run never replaces a value. The run still reports it."""
        values = {key: cell for key, cell in before.items() if cell.value is not None}
        fresh = read_cells(self, name)
        replacing = {
            key: cell for key, cell in fresh.items() if cell.value is not None and not self.is_quick
        }
        return before | fresh | values | replacing
