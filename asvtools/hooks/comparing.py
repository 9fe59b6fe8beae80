"""`asv compare` lists only what both commits have, and names environments briefly."""

from dataclasses import dataclass
from typing import NamedTuple

from asv.commands.compare import Compare
from asv.config import Config
from asv.results import iter_results_for_machine_and_hash
from asv.util import UserError

from asvtools.cells import Axes, Cell, Combination, read_cells

_asv_print_table = Compare.print_table
_REPEATS_A_RATIO = ".track_paired_"  # the two times behind a ratio, which is listed itself


@dataclass(frozen=True)
class _Key:
    environment: str
    name: str
    combination: Combination


@dataclass(frozen=True)
class _Value:
    cell: Cell
    version: str | None


class _Row(NamedTuple):
    """As asv takes it."""

    name: str
    params: Axes
    values: list[float | None]
    stats: list[dict[str, float] | None]
    samples: list[list[float] | None]
    version: str | None
    machine: str
    environment: str


def _stored(conf: Config, machine: str, commit: str, names: list[str] | None) -> dict[_Key, _Value]:
    return {
        _Key(results.env_name, name, combination): _Value(cell, results.benchmark_version.get(name))
        for results in iter_results_for_machine_and_hash(conf.results_dir, machine, commit)
        if names is None or results.env_name in names
        for name in results.get_all_result_keys()
        if _REPEATS_A_RATIO not in name
        for combination, cell in read_cells(results, name).items()
    }


def _brief_names(environments: set[str]) -> dict[str, str]:
    """Without the parts that all have, such as the thread settings."""
    parts = {name: name.split("-") for name in environments}
    shared = set.intersection(*map(set, parts.values()))
    return {
        name: "-".join(each for each in own if each not in shared) or name
        for name, own in parts.items()
    }


def _print_table(
    conf: Config,
    hash_1: str,
    hash_2: str,
    machine: str = "",
    env_names: list[str] | None = None,
    **options: object,
) -> object:
    if options.get("resultset_1"):  # `asv continuous` brings its own
        return _asv_print_table(conf, hash_1, hash_2, **options)
    before, after = (_stored(conf, machine, commit, env_names) for commit in (hash_1, hash_2))
    for commit, values in ((hash_1, before), (hash_2, after)):
        if not values:
            raise UserError(f"Did not find results for commit {commit} on {machine}")
    if not (both := before.keys() & after.keys()):
        raise UserError("The two commits have no benchmark in common, in any one environment")
    brief = _brief_names({key.environment for key in both})

    def row(key: _Key, value: _Value) -> _Row:
        cell, axes = value.cell, [[each] for each in key.combination]
        columns = [cell.value], [cell.stats], [cell.samples]
        return _Row(key.name, axes, *columns, value.version, machine, brief[key.environment])

    options["resultset_1"], options["resultset_2"] = (
        [row(key, side[key]) for key in both] for side in (before, after)
    )
    changes = _asv_print_table(conf, hash_1, hash_2, **options)
    print(
        f"\nValues that both commits have: {len(both):,}. "
        f"Left out, since only one has them: {len(before.keys() ^ after.keys()):,}."
    )
    return changes


def install() -> None:
    Compare.print_table = staticmethod(_print_table)
