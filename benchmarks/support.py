"""Guards, skips and labels that the benchmark modules share."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np

import kvcache

Method = TypeVar("Method", bound=Callable[..., object])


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
    """Skip a built-in policy that this commit lacks."""
    if policy not in kvcache.POLICIES:
        raise NotImplementedError(f"this commit has no policy {policy!r}")


def measures(title: str, unit: str | None = None) -> Callable[[Method], Method]:
    """Give a benchmark its name on the site, and a tracked value its unit."""

    def label(method: Method) -> Method:
        vars(method).update({"pretty_name": title} | ({"unit": unit} if unit else {}))
        return method

    return label
