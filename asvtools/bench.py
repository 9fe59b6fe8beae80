"""`make bench`: run the suite for the current commit, summarise it, and publish the site."""

import sys
from statistics import median

from rich.console import Console
from rich.table import Table

from asvtools import project
from asvtools.results import Run, load_runs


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
        cells = [
            form.format(median(values[key]) * scale) if key in values else "failed"
            for values, form, scale in formats
        ]
        table.add_row(*map(str, key), *cells)
    table.caption = "Above 1.00 × none, the cache is slower than recomputing."
    return table


def main() -> int:
    config = project.load_config()
    machine = project.register_machine()
    environment = project.pinned_environment(config).name
    commit = project.git("rev-parse", "HEAD")
    status = project.run_asv("run", "--show-stderr", "-E", environment, f"{commit}^!")

    console = Console(markup=False, highlight=False)
    for run in load_runs(config):
        if (run.machine, run.environment, run.commit) == (machine, environment, commit):
            status = project.run_asv("publish") or status
            console.print("", grid_summary(run))
            console.print(f"\nOpen the site with: {sys.prefix}/bin/asv preview --browser")
    if edits := project.uncommitted("kvcache", "setup.py"):
        console.print(f"asv measures commits, so it did not see your edits to {', '.join(edits)}")
    if status:
        console.print("asv reported a failure: see above.")
    return status


if __name__ == "__main__":
    sys.exit(main())
