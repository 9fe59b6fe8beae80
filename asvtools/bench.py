"""`make bench`: run the suite for the current commit, summarise it, and publish the site."""

import argparse
import json
import os
import sys
from pathlib import Path

from asvtools import project
from asvtools.findings import study_lines
from asvtools.results import Run, load_runs
from kvcache.cli.report import print_summaries
from kvcache.cli.terminal import say

SHORT = (
    r"^grid\.Grid\.\w+\('(none|all|longest|paged-lru)'",
    r"^break_even\.BreakEven\.\w+\('paged-lru', (16|64), (8|32|128|512)\)",
    r"^break_even\.ShortestWin\.\w+\('paged-lru', (16|64)\)",
    r"^environment\.",
)
_PRETRAINED_PACKAGES = {"torch": ["2.13.0"], "transformers": ["5.27.1"]}


def _summarise(run: Run) -> None:
    if lines := study_lines(run, "grid.Grid"):
        say("", "The reference grid, pooled over seeds. Above 1.00 × none, the cache loses.")
        # `none` does the same work whatever the trace and the budget, so it is shown once.
        print_summaries([lines[0], *(line for line in lines[1:] if line.policy != "none")])
    wins = run.grouped("break_even.ShortestWin.track_shortest_prefix", "policy", "width")
    for (policy, width), (tokens,) in wins.items():
        say(f"At width {width}, a {policy} hit wins from a prefix of {tokens:.0f} tokens.")


def _run_pretrained(commit: str) -> int:
    """The same suite in an environment of its own, so that no other one installs torch."""
    settings = json.loads(project.CONFIG.read_bytes())
    settings["matrix"]["req"] |= {
        "numpy": settings["matrix"]["req"]["numpy"][:1],
        **_PRETRAINED_PACKAGES,
    }
    derived = project.ROOT / ".asv.pretrained.json"  # asv resolves paths from the file's folder
    derived.write_text(json.dumps(settings))
    try:
        selection = ("-b", "^first_token", "-b", "^environment")
        return project.run_asv("run", "-e", "--config", derived.name, *selection, f"{commit}^!")
    finally:
        derived.unlink()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=["short", "all", "pretrained"])
    suite = parser.parse_args().suite
    config, machine = project.load_config(), project.register_machine()
    environment = project.pinned_environment(config).name
    commit = project.git("rev-parse", "HEAD")
    if suite == "pretrained":
        status = _run_pretrained(commit)
    else:
        short = ["-E", environment, *(f"--bench={each}" for each in SHORT)]
        status = project.run_asv("run", "-e", *(short if suite == "short" else []), f"{commit}^!")
    status = project.run_asv("publish") or status

    for run in load_runs(config) if suite != "pretrained" else []:
        if (run.machine, run.environment, run.commit) == (machine, environment, commit):
            _summarise(run)
    asv = Path(os.path.relpath(sys.executable, project.ROOT)).with_name("asv")
    say(
        "", f"Open {config.html_dir}/findings.html, or the whole site with: {asv} preview --browser"
    )
    if edits := project.uncommitted(*project.PACKAGE_PATHS):
        say(f"asv measures commits, so it did not see your edits to {', '.join(edits)}")
    if status:
        say("asv reported a failure: see above.")
    return status


if __name__ == "__main__":
    sys.exit(main())
