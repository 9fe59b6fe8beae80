"""`kvcache audit`: check a run with none of the code that made it."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from kvcache.archive.format import PACKAGE, DamagedArchiveError
from kvcache.audit.audit import NOT_PROVED, audit
from kvcache.errors import InputError


@dataclass(frozen=True)
class Audit:
    passed: list[str]
    fault: str | None  # the first one found
    not_proved: tuple[str, ...] = NOT_PROVED


def audit_run(folder: str | PathLike[str], source: str | PathLike[str] | None = None) -> Audit:
    """`source` is a checkout of the commit that made the run; by default, this package."""
    if source and not Path(source, "kvcache").is_dir():
        raise InputError(f"--source {source} holds no kvcache folder")
    passed: list[str] = []
    try:
        passed.extend(audit(Path(folder), Path(source or PACKAGE.parent)))
    except DamagedArchiveError as error:
        return Audit(passed, str(error))
    return Audit(passed, None)
