"""The regressions page drops a rise if the commits changed none of the code that was timed."""

import ast
import re
import subprocess
from functools import cache
from typing import NamedTuple
from unittest.mock import patch

from asv.config import Config
from asv.graph import Graph
from asv.plugins.regressions import Regressions
from asv.repo import Repo

_asv_publish, _asv_process = Regressions.publish, Regressions._process_regression
_NEVER_TIMED = ("cli/", "report/", "audit/", "archive/", "__main__.py", "cluster.py")
# Of the studies that ship, only those that match run this code. Yours are taken to run it all.
_SHIPPED = (
    r"(grid|workloads|break_even|bookkeeping|phases|gate|first_token|hit_rates|reading|explaining"
    r"|simulated|scorecard|live)\."
)
_ONLY_TIMED_BY = {
    "pretrained/": r"^first_token\.",
    "commands/": r"^live\.",
    "live/": r"^live\.",
    "explain/": r"^explaining\.",
    "replay/": r"^(hit_rates|explaining)\.",
    "serving/": r"^(simulated|scorecard|live)\.|'simulating'",
    "policies/adaptive/": r"adaptive",
}


class _Jump(NamedTuple):
    """As asv lists it. The first revision is None if it is the second's parent."""

    before: int | None
    after: int
    value_before: float
    value_after: float


def is_timed(path: str, entry: str) -> bool:
    """`path` is inside the package, and `entry` is a benchmark's name with its parameters."""
    if path.startswith(_NEVER_TIMED):
        return False
    users = next((each for part, each in _ONLY_TIMED_BY.items() if path.startswith(part)), "")
    return bool(re.search(users, entry) or not re.match(_SHIPPED, entry))


def _git(repository: str, *arguments: str) -> bytes:
    return subprocess.check_output(["git", "-C", repository, *arguments])


def _meaning(source: bytes) -> str:
    """Without comments, docstrings and layout."""
    try:
        tree = ast.parse(source)
    except SyntaxError:  # written for a newer Python
        return repr(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""
    return ast.dump(tree)


@cache
def _changed_code(repository: str, before: str, after: str) -> list[str]:
    listing = ("diff", "--name-status", "--no-renames", "-z", before, after, "--", "kvcache")
    fields = _git(repository, *listing).decode().split("\0")

    def is_reworded(status: str, path: str) -> bool:
        versions = (
            _meaning(_git(repository, "show", f"{each}:{path}")) for each in (before, after)
        )
        return status == "M" and path.endswith(".py") and len(set(versions)) == 1

    return [
        path.removeprefix("kvcache/")
        for status, path in zip(fields[::2], fields[1::2], strict=False)
        if not is_reworded(status, path)
    ]


def _process(
    listed: list[list[object]],
    commits: dict[int, str],
    repo: Repo,
    all_params: object,
    graph_data: tuple[object, str, object, float],
    graph: Graph,
) -> None:
    *_, threshold = graph_data

    def is_real(entry: str, jump: _Jump) -> bool:
        # asv also lists a step from which the value has since come back.
        if jump.value_after <= jump.value_before * (1 + threshold):
            return False
        after = commits[jump.after]
        before = f"{after}~" if jump.before is None else commits[jump.before]
        return any(is_timed(path, entry) for path in _changed_code(repo._path, before, after))

    found: list[tuple[str, str, object, int | None, float, float, list[_Jump]]] = []
    _asv_process(found, commits, repo, all_params, graph_data, graph)
    # asv's link leaves out a setting that is either one value or empty, such as the NumPy pin.
    settings = {name: "[none]" if each is None else each for name, each in graph.params.items()}
    for entry, path, _, *details, jumps in found:
        if caused := [jump for jump in jumps if is_real(entry, _Jump(*jump))]:
            listed.append([entry, path, settings, *details, caused])


def _publish(conf: Config, repo: Repo, *others: object) -> None:
    # asv starts git for each rise that it finds, and most rises span the same few commits.
    with patch.object(repo, "get_hashes_from_range", cache(repo.get_hashes_from_range)):
        _asv_publish(conf, repo, *others)


def install() -> None:
    Regressions.publish = staticmethod(_publish)
    Regressions._process_regression = staticmethod(_process)
