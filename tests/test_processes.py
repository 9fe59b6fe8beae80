"""A sweep that is stopped from outside ends at once, in one line, and leaves nothing running."""

import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
STUCK = """
import os, pathlib, time
from kvcache import PagedPolicy

class Stuck(PagedPolicy):
    def observe(self, query):
        pathlib.Path(__file__).with_name(f"{os.getpid()}.worker").touch()
        time.sleep(600)

class Greedy(PagedPolicy):
    def observe(self, query):
        raise MemoryError
"""


def replay(tmp_path, policy, *flags):
    (tmp_path / "policies.py").write_text(STUCK)
    sweep = f"replay loop --bytes-per-token 1 --requests 9000 --jobs 2 --policies {policy}".split()
    command = [sys.executable, "-m", "kvcache", *sweep, *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # Tests that a shell has put in the background would pass on its deafness to Ctrl-C.
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    return subprocess.Popen(command, cwd=ROOT, start_new_session=True, preexec_fn=listen, **pipes)


def wait_until(condition):
    deadline_s = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline_s
        time.sleep(0.02)


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except OSError:
        return True


@pytest.mark.parametrize(
    ("victim", "status", "message"),
    [("parent", -9, ""), ("worker", 2, "was killed"), ("ctrl-c", 130, "interrupted")],
)
def test_a_stopped_sweep_leaves_no_worker(tmp_path, victim, status, message):
    with replay(tmp_path, f"{tmp_path}/policies.py:Stuck") as process:
        wait_until(lambda: len(list(tmp_path.glob("*.worker"))) == 2)
        workers = [int(path.stem) for path in tmp_path.glob("*.worker")]
        if victim == "ctrl-c":
            os.killpg(process.pid, signal.SIGINT)
        else:
            os.kill(process.pid if victim == "parent" else workers[0], signal.SIGKILL)
        _, errors = process.communicate(timeout=60)
    assert (process.returncode, len(errors.splitlines())) == (status, bool(message))
    assert message in errors
    wait_until(lambda: all(map(is_gone, workers)))


def test_running_out_of_memory_is_one_line(tmp_path):
    with replay(tmp_path, f"{tmp_path}/policies.py:Greedy") as process:
        [line] = process.communicate()[1].splitlines()
    assert "out of memory" in line


def test_a_reader_that_stops_listening_does_not_lose_the_plot(tmp_path):
    with replay(tmp_path, "lru", "--plot", tmp_path / "curves.svg") as process:
        process.stdout.close()
        assert not process.stderr.read()
    assert (tmp_path / "curves.svg").exists()
