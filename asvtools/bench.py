"""`make bench`: run the suite for the current commit, publish the site, and sum it up."""

import argparse
import json
import os
import sys
import textwrap
from pathlib import Path
from statistics import fmean

from asvtools import plugin as plugin  # reads the results as asv's commands do
from asvtools import project, quiet
from asvtools.site import findings, grids
from asvtools.site.blocks import shown, shown_error
from asvtools.site.evidence import Evidence
from asvtools.site.runs import Run
from kvcache.cli.terminal import print_table, say
from kvcache.report.summary import Summary, headline
from kvcache.stats import typical_pair
from kvcache.units import format_time

_PRETRAINED_PACKAGES = {"torch": ["2.13.0"], "transformers": ["5.27.1"]}
_HEADINGS = ("policy", "error", "held", "hits", "rows saved", "time", "none", "ratio", "range")


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(text.replace("`", ""), 80)


def _policy_row(policy: str, lines: list[Summary]) -> list[str]:
    def mean(values: list[float | None]) -> float | None:
        return fmean(each for each in values if each is not None) if None not in values else None

    if any(line.fault for line in lines):
        return [policy, "failed"]
    pairs = [line.times for line in lines if line.times]
    typical, ratios = pairs and typical_pair(pairs), [pair.ratio for pair in pairs]
    row = [
        policy,
        shown_error(max(line.error or 0 for line in lines)),
        f"{max((line.held_bytes or 0) / line.budget_bytes for line in lines):.0%}",
        shown(mean([line.hits for line in lines]), "{:.1f}"),
        shown(mean([line.rows_saved_share for line in lines]), "{:.0%}"),
    ]
    if typical:
        row += map(format_time, (typical.time_ns, typical.baseline_ns))
        row += [f"{typical.ratio:.2f}", f"{min(ratios):.2f} to {max(ratios):.2f}"]
    return row


def _print_grid(run: Run) -> None:
    lines = [
        line for study in (grids.REFERENCE, grids.PAGED) for line in grids.summaries(run, study)
    ]
    policies = dict.fromkeys(line.policy for line in lines)
    introduction = (
        "This run's grid: 12 requests of 12 tokens, pooled over traces, budgets and seeds. "
        "Held is the most, as a share of the budget. A ratio above 1 is a loss."
    )
    say("", *_wrapped(introduction))
    rows = [_policy_row(each, [line for line in lines if line.policy == each]) for each in policies]
    print_table(_HEADINGS, rows, text_columns={0})
    say(*_wrapped(headline(lines)))


def _print_answers(evidence: Evidence) -> None:
    for answer in findings.answers(evidence):
        say("", *_wrapped(f"{answer.subject} ({answer.origin}). {answer.text}"))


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
        doing = "Installing torch, and timing a pretrained model"
        return quiet.run_asv(doing, "run", "--config", derived.name, *selection, f"{commit}^!")
    finally:
        derived.unlink()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=["short", "all", "pretrained"])
    suite = parser.parse_args().suite
    config, machine = project.load_config(), project.register_machine()
    environment = project.pinned_environment(config).name
    commit = project.git("rev-parse", "HEAD")
    quiet.start_log()
    if suite == "pretrained":
        status = _run_pretrained(commit)
    else:
        selection = ["-E", environment] if suite == "short" else ["--bench", "."]
        doing = f"Measuring commit {commit[:8]} (asv's own output goes to {quiet.LOG})"
        status = quiet.run_asv(doing, "run", "--show-stderr", *selection, f"{commit}^!")
    if status := status or quiet.run_asv("Publishing the site", "publish"):
        return status

    evidence = findings.stored_evidence(config)
    for run in evidence.runs if suite != "pretrained" else []:
        if (run.machine, run.environment, run.commit) == (machine, environment, commit):
            _print_grid(run)
    _print_answers(evidence)
    asv = Path(os.path.relpath(sys.executable, project.ROOT)).with_name("asv")
    say("", f"Open {config.html_dir}/findings.html, or the whole site: {asv} preview --browser")
    if edits := project.uncommitted(*project.PACKAGE_PATHS):
        say(f"asv measures commits, so it did not see your edits to {', '.join(edits)}.")
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("\nStopped. The benchmarks that had finished are stored.")
