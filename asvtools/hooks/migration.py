"""Version 0.1 stored the paged policies under `grid.Grid`. They are read as `grid.Paged`."""

from asv.results import Results

from asvtools.cells import read_cells, write_cells

_OLD, _NEW = "grid.Grid.", "grid.Paged."
_MOVED = ["'paged-lru'", "'paged-fifo'", "'paged-lfu'", "'paged-s3fifo'", "'adaptive'"]
_asv_load = Results.load


def present_name(name: str, policy: str) -> str:
    """`policy` is the `repr` of a combination's first parameter."""
    return name.replace(_OLD, _NEW) if name.startswith(_OLD) and policy in _MOVED else name


def _load(path: str, machine_name: str | None = None) -> Results:
    """The file itself stays as it is."""
    results = _asv_load(path, machine_name)
    for name in [each for each in results.get_all_result_keys() if each.startswith(_OLD)]:
        policies, *others = results.get_result_params(name)
        if not set(_MOVED) <= set(policies):
            continue
        cells, new_name = read_cells(results, name), name.replace(_OLD, _NEW)
        moved = {key: cells.pop(key) for key in list(cells) if key[0] in _MOVED}
        staying = [policy for policy in policies if policy not in _MOVED]
        write_cells(results, name, cells, [staying, *others])
        write_cells(results, new_name, moved | read_cells(results, new_name), [_MOVED, *others])
        for column in (results.benchmark_version, results.started_at):
            column.setdefault(new_name, column[name])
    return results


def install() -> None:
    Results.load = staticmethod(_load)
