"""The names in a run's folder, and how its files are read."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kvcache.errors import InputError

FORMAT_VERSION = 1
MANIFEST, RESULTS, ARRAYS, REPORT = "manifest.json", "results.json", "arrays.npz", "report.html"
PACKAGE = Path(__file__).resolve().parent.parent
MAX_FILE_BYTES = 4 * 1024**3


class DamagedArchiveError(InputError):
    """A run's files are not what a finished run writes."""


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


def read_json(folder: Path, name: str) -> Any:
    try:
        return json.loads(inside(folder, name).read_bytes())
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DamagedArchiveError(f"{name} is not valid JSON: {error}") from None


def read_manifest(folder: Path) -> dict[str, Any]:
    """The manifest, once the result files have matched its hashes."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    manifest = read_json(folder, MANIFEST)
    version = manifest.get("format_version") if isinstance(manifest, dict) else None
    if version != FORMAT_VERSION:
        raise DamagedArchiveError(
            f"{MANIFEST} has format version {version!r}; this release reads {FORMAT_VERSION}"
        )
    hashes = manifest["files"]
    for name in dict.fromkeys([*hashes, RESULTS, ARRAYS]):
        if sha256(inside(folder, name)) != hashes.get(name):
            raise DamagedArchiveError(f"{name} does not match its hash in {MANIFEST}")
    return dict(manifest)


def prompts_digest(requests: list[dict[str, Any]]) -> str:
    listed = [[request["scope"], request["tokens"]] for request in requests]
    return hashlib.sha256(json.dumps(listed).encode()).hexdigest()


@contextmanager
def well_formed() -> Iterator[None]:
    """Report a field that is absent, or of the wrong type, as damage."""
    try:
        yield
    except InputError:
        raise
    except KeyError as error:
        raise DamagedArchiveError(f"the archive lacks {error}") from error
    except (AttributeError, IndexError, TypeError, ValueError, ZeroDivisionError) as error:
        raise DamagedArchiveError(f"the archive has a malformed field: {error}") from error
