"""`asv run` leaves out the long studies unless asked, and prints only what it measured."""

import os
import re
import tempfile
from unittest.mock import patch

import asv.commands.run
from asv import runner
from asv.commands.run import Run
from asv.config import Config
from asv.console import log
from asv.results import Results

from asvtools.cells import Benchmark, read_cells, widened
from asvtools.hooks.storing import KeptResults

_asv_run, _asv_log_result = Run.run, runner.log_benchmark_result


def _run(
    conf: Config, *, bench: list[str] | None = None, quick: bool = False, **options: object
) -> int | None:
    if not bench and (long_studies := getattr(conf, "long_studies", None)):
        bench = [f"^(?!{'|'.join(long_studies)})"]
        log.info("Leaving out the long studies: `--bench .` or `make bench-all` runs them too")
    if not hasattr(os, "fork"):
        conf.launch_method = "spawn"
    KeptResults.is_quick = quick
    # Benchmarks run in a process each, and share a measurement through this folder.
    with tempfile.TemporaryDirectory() as scratch, patch.dict(os.environ, KVCACHE_SCRATCH=scratch):
        status: int | None = _asv_run(conf, bench=bench, quick=quick, **options)
    return status


def _log_result(results: Results, benchmark: Benchmark, show_stderr: bool = False) -> None:
    """asv calls this when a benchmark's last round is done."""
    name = benchmark["name"]
    if cells := read_cells(results, name):
        ran = widened([[]] * len(benchmark["params"]), cells)
        _asv_log_result(results, benchmark | {"params": ran}, show_stderr)
    else:
        reason = re.search(r"NotImplementedError\(.(.*).\)", results.stderr.get(name) or "")
        log.add_padded(f"skipped: {reason[1]}" if reason else "skipped")
    if isinstance(results, KeptResults):
        results.save_so_far()


def install() -> None:
    Run.run = staticmethod(_run)
    asv.commands.run.Results = KeptResults
    runner.log_benchmark_result = _log_result
