"""`make bench`: run the suite for the current commit, summarise it, and publish the site."""

import argparse
import sys
from collections.abc import Iterator
from statistics import median

from rich.console import Console
from rich.table import Table

from asvtools import project
from asvtools.results import Run, load_runs

SHORT = (
    r"^grid\.Grid\.\w+\('(none|all|longest|paged-lru)'",
    r"^break_even\.BreakEven\.\w+\('paged-lru', (16|64), (8|32|128|512)\)",
    r"^break_even\.ShortestWin\.\w+\('paged-lru', (16|64)\)",
    r"^environment\.",
)


def grid_summary(run: Run) -> Table:
    def column(name: str) -> dict[tuple[str, str, int], list[float]]:
        return run.grouped(f"grid.Grid.{name}", "policy", "trace", "budget")

    table = Table("policy", "trace", title="The reference grid: medians over seeds", box=None)
    for heading in ("budget", "held", "error", "hits", "rows", "µs", "× none"):
        table.add_column(heading, justify="right")
    formats = [
        (column("track_resident_bytes"), "{:.0f}", 1.0),
        (column("track_max_error"), "{:.0e}", 1.0),
        (column("track_hits"), "{:.0f}", 1.0),
        (column("track_projected_rows"), "{:.0f}", 1.0),
        (column("time_trace"), "{:.0f}", 1e6),
        (column("track_time_vs_none"), "{:.2f}", 1.0),
    ]
    for key in formats[0][0]:
        if key[0] == "none" and table.row_count:
            continue  # the same work whatever the trace and the budget
        cells = [
            form.format(median(values[key]) * scale) if key in values else "failed"
            for values, form, scale in formats
        ]
        table.add_row(*(("none", "any", "") if key[0] == "none" else map(str, key)), *cells)
    table.caption = "Above 1.00 × none, the cache is slower than recomputing."
    return table


def break_even_summary(run: Run) -> Iterator[str]:
    wins = run.grouped("break_even.ShortestWin.track_shortest_prefix", "policy", "width")
    for (policy, width), (tokens,) in wins.items():
        yield f"At width {width}, a {policy} hit beats recomputing from {tokens:.0f} tokens on."


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="every benchmark, in every environment")
    everything = parser.parse_args().all
    config = project.load_config()
    machine = project.register_machine()
    environment = project.pinned_environment(config).name
    commit = project.git("rev-parse", "HEAD")
    selection = [] if everything else ["-E", environment, *(f"--bench={each}" for each in SHORT)]
    status = project.run_asv("run", "--show-stderr", *selection, f"{commit}^!")

    console = Console(markup=False, highlight=False)
    for run in load_runs(config):
        if (run.machine, run.environment, run.commit) == (machine, environment, commit):
            status = project.run_asv("publish") or status
            console.print("", grid_summary(run), "", *break_even_summary(run), sep="\n")
            console.print(f"\nOpen the site with: {sys.prefix}/bin/asv preview --browser")
    if edits := project.uncommitted("kvcache", "setup.py"):
        console.print(f"asv measures commits, so it did not see your edits to {', '.join(edits)}")
    if status:
        console.print("asv reported a failure: see above.")
    return status


if __name__ == "__main__":
    sys.exit(main())
