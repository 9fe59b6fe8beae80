"""Guards, skips and labels that the benchmark modules share."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Callable
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path
from types import FunctionType
from typing import NamedTuple, TypeVar

import numpy as np

import kvcache

from . import adapter
from .adapter import module as module  # for studies of your own

Method = TypeVar("Method", bound=Callable[..., object])
Study = TypeVar("Study", bound=type)

PAGED_POLICIES = ["paged-lru", "paged-fifo", "paged-lfu", "paged-s3fifo", "adaptive"]


def check_environment() -> None:
    """Fail unless this process runs the NumPy and the commit that asv will file it under."""
    if os.environ.get("ASV_ENV_TYPE") != "virtualenv":
        return
    pinned = re.search(r"-numpy([\d.]+)", os.environ["ASV_ENV_NAME"])
    if pinned and pinned[1] != np.__version__:
        raise RuntimeError(f"the environment names NumPy {pinned[1]} but runs {np.__version__}")
    running = Path(kvcache.__file__).parent
    committed = Path(os.environ["ASV_ENV_DIR"], "project", "kvcache")
    if _sources(running) != _sources(committed):
        raise RuntimeError(f"{running} is not the code of the commit under test")


def _sources(package: Path) -> dict[Path, bytes]:
    return {path.relative_to(package): path.read_bytes() for path in package.rglob("*.py")}


def skip_unless_known(policy: str) -> None:
    """Skip a policy that this commit lacks. A user's own needs only the interface."""
    if not (hasattr(kvcache, "PagedPolicy") if ":" in policy else policy in kvcache.POLICIES):
        raise NotImplementedError(f"this commit has no policy {policy!r}")


def need(*packages: str) -> None:
    """The environments hold NumPy alone, since adding to them would orphan the stored results.

    So a study that needs more installs it into a folder of its own. Outside asv, it skips.
    """
    if os.environ.get("ASV_ENV_TYPE") == "virtualenv":
        # Last on the path, so that the environment's own NumPy wins.
        folder = Path(os.environ["ASV_ENV_DIR"], "extras", "-".join(packages))
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--target"]
            subprocess.run([*pip, partial, *packages, f"numpy=={np.__version__}"], check=True)
            partial.rename(folder)
        sys.path.append(str(folder))
    elif missing := [name for name in packages if not find_spec(name)]:
        raise NotImplementedError(f"this needs {' and '.join(missing)}")


class Times(NamedTuple):
    time_ms: float
    none_ms: float


def times_in_turns(
    case: object, measured: Callable[[], float], none: Callable[[], float], duration_s: float = 0.03
) -> Times:
    """Measured once for each `case` in a run, so that a ratio and its two times agree.

    asv gives each tracked value its own process, so the first leaves the times in a file.
    """

    def measure() -> Times:
        pair = adapter.pair_in_turns(measured, none, duration_s)
        return Times(pair.time_ns / 1e6, pair.baseline_ns / 1e6)

    if not (folder := os.environ.get("KVCACHE_SCRATCH")):
        return measure()
    key = repr((case, os.environ.get("ASV_COMMIT"), os.environ.get("ASV_ENV_NAME")))
    path = Path(folder, sha256(key.encode()).hexdigest())
    if not path.exists():
        path.write_text(json.dumps(measure()))
    return Times(*json.loads(path.read_bytes()))


def measures(title: str, unit: str | None = None) -> Callable[[Method], Method]:
    """Give a benchmark its name on the site, and a tracked value its unit."""

    def label(method: Method) -> Method:
        vars(method).update({"pretty_name": title} | ({"unit": unit} if unit else {}))
        return method

    return label


def titled(study: str) -> Callable[[Study], Study]:
    """Put a study's name before those of its benchmarks, which it may share with its base."""

    def rename(cls: Study) -> Study:
        for name in dir(cls):
            if title := getattr(method := getattr(cls, name), "pretty_name", None):
                # A copy, so that the base class keeps its own name.
                copy = FunctionType(method.__code__, method.__globals__, closure=method.__closure__)
                vars(copy).update(vars(method), pretty_name=f"{study}: {title.split(': ')[-1]}")
                setattr(cls, name, copy)
        return cls

    return rename
