"""The names in a run's folder, and the hashes of what it holds."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from kvcache.archive.schema import Asked
from kvcache.errors import InputError

FORMAT_VERSION = 1
MANIFEST, RESULTS, ARRAYS, REPORT = "manifest.json", "results.json", "arrays.npz", "report.html"
PACKAGE = Path(__file__).resolve().parent.parent
MAX_FILE_BYTES = 4 * 1024**3


class DamagedArchiveError(InputError):
    """A run's files are not what a finished run writes."""


def require(holds: object, fault: str) -> None:
    if not holds:
        raise DamagedArchiveError(fault)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def source_names(package: Path) -> list[str]:
    return sorted(path.relative_to(package.parent).as_posix() for path in package.rglob("*.py"))


def inside(root: Path, name: str) -> Path:
    """The file `name` under `root`. Neither the name nor a link may lead out."""
    path = (root / name).resolve()
    if Path(name).is_absolute() or not path.is_relative_to(root.resolve()):
        raise DamagedArchiveError(f"the path {name!r} leaves {root}")
    if not path.is_file():
        raise DamagedArchiveError(f"{name} is missing from {root}")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise DamagedArchiveError(f"{name} is larger than the limit of 4 GiB")
    return path


def prompts_digest(requests: Iterable[Asked]) -> str:
    listed = [[request.scope, request.tokens] for request in requests]
    return hashlib.sha256(json.dumps(listed).encode()).hexdigest()
