"""Guards, skips and labels that the benchmark modules share."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar

import numpy as np

import kvcache

from .adapter import module as module  # for studies of your own
from .adapter import read_trace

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


def _listed_traces() -> dict[str, str]:
    """KVCACHE_TRACES, by file name: a whole path would tie the results to one machine."""
    paths = list(filter(None, os.environ.get("KVCACHE_TRACES", "").split(os.pathsep)))
    names = [Path(path).name for path in paths]
    if len(set(names)) < len(names):
        raise ValueError(f"KVCACHE_TRACES lists two paths with the same last part: {paths}")
    # asv runs each benchmark in a scratch folder, so a relative path starts at the checkout.
    root = Path(__file__).resolve().parent.parent
    return {name: str(root / path) for name, path in zip(names, paths, strict=True)}


TRACE_FILES = list(_listed_traces()) or ["(KVCACHE_TRACES is not set)"]


def read_listed(name: str) -> Any:
    if name not in _listed_traces():
        raise NotImplementedError(name)
    return read_trace(_listed_traces()[name])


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
