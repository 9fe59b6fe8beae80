"""Run asv with its output in a log, and only its progress on the terminal."""

import os
import re
import subprocess
import sys
from pathlib import Path

from asvtools import project
from kvcache.cli.terminal import announce, progress, say

LOG = Path(".asv", "bench.log")
_PERCENT = re.compile(r"\[ *(\d+)\.\d+%\]")
_STEP_PERCENT = 20  # between two lines of progress, where there is no terminal for a bar
_MOST_LINES_SHOWN = 60


def start_log() -> None:
    LOG.parent.mkdir(exist_ok=True)
    LOG.write_bytes(b"")


def run_asv(doing: str, *arguments: str) -> int:
    """If asv fails, this shows why."""
    announce(f"{doing}...")
    lines, done = [], 0
    with (
        subprocess.Popen(
            [sys.executable, "-u", "-m", "asv", *arguments],
            cwd=project.ROOT,
            env=os.environ | {"PYTHONIOENCODING": "utf-8"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        ) as asv,
        LOG.open("a", buffering=1, encoding="utf-8") as log,
        progress(doing, 100) as advance,
    ):
        assert asv.stdout
        for line in asv.stdout:
            log.write(line)
            lines.append(line.rstrip())
            found = _PERCENT.match(line)
            while found and done < int(found[1]):
                done += 1
                advance()
                if arguments[0] == "run" and not done % _STEP_PERCENT and not sys.stderr.isatty():
                    announce(f"  {done}%")
    if asv.returncode:
        say("", *_about_the_failure(lines), "", f"asv failed. All its output is in {LOG}.")
    return asv.returncode


def _about_the_failure(lines: list[str]) -> list[str]:
    """The first traceback, with the names of the benchmarks that failed; or else the last lines."""
    failed = [line for line in lines if _PERCENT.match(line) and line.endswith("failed")]
    starts = [at for at, line in enumerate(lines) if "Traceback" in line or "timed out" in line]
    if not (failed and starts):
        return lines[-_MOST_LINES_SHOWN:]
    first = lines[starts[0] - 1 :]
    end = next((at for at, line in enumerate(first) if not line.strip() and at), len(first))
    return [*failed[:10], *first[:end][-_MOST_LINES_SHOWN:]]
