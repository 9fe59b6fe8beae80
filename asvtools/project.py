"""The checkout's asv configuration, machine and environments."""

import io
import os
import subprocess
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from asv.config import Config
from asv.environment import Environment, get_environments
from asv.machine import Machine

ROOT = Path(__file__).resolve().parent.parent
CONFIG = ROOT / "asv.conf.json"
PACKAGE_PATHS = ("kvcache", "setup.py", "pyproject.toml")


def load_config() -> Config:
    os.chdir(ROOT)  # its paths are relative
    return Config.load(str(CONFIG))


def register_machine() -> str:
    """The name that asv knows this machine by. A new machine gets asv's defaults."""
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        return str(Machine.load(interactive=True, use_defaults=True).machine)


def pinned_environment(config: Config) -> Environment:
    """The environment with a NumPy pin: its figures stay comparable as NumPy moves on."""
    return next(each for each in get_environments(config, None) if each.requirements["numpy"])


def git(*arguments: str) -> str:
    return subprocess.run(
        ["git", *arguments], cwd=ROOT, check=True, capture_output=True, text=True
    ).stdout.rstrip()


def uncommitted(*paths: str) -> list[str]:
    return [line[3:] for line in git("status", "--porcelain", "--", *paths).splitlines()]
