"""Open a run. Every fault of shape is found here, so that any later error is one of ours."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from operator import attrgetter
from pathlib import Path
from typing import TypeVar

import msgspec

from kvcache.archive.format import (
    ARRAYS,
    FORMAT_VERSION,
    MANIFEST,
    RESULTS,
    DamagedArchiveError,
    inside,
    require,
    sha256,
)
from kvcache.archive.schema import Configuration, Manifest, Results
from kvcache.errors import InputError

Decoded = TypeVar("Decoded")


@dataclass(frozen=True)
class Archive:
    folder: Path
    manifest: Manifest
    results: Results


def open_archive(folder: Path) -> Archive:
    """Its files match their hashes and the schema, and hold each part of the protocol once."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    fields = _parsed(folder, MANIFEST)
    version = fields.get("format_version") if isinstance(fields, dict) else None
    require(
        version == FORMAT_VERSION,
        f"{MANIFEST} has format version {version!r}; this release reads {FORMAT_VERSION}",
    )
    manifest = _typed(fields, Manifest, MANIFEST)
    for name in dict.fromkeys([*manifest.files, RESULTS, ARRAYS]):
        found = sha256(inside(folder, name))
        require(found == manifest.files.get(name), f"{name} does not match its hash in {MANIFEST}")
    results = _typed(_parsed(folder, RESULTS), Results, RESULTS)
    _check_complete(manifest, results)
    return Archive(folder, manifest, results)


def _parsed(folder: Path, name: str) -> object:
    try:
        # msgspec's own parser refuses the half surrogates that a file's name can hold.
        return json.loads(inside(folder, name).read_bytes())
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DamagedArchiveError(f"{name} is not valid JSON: {error}") from None


def _typed(fields: object, kind: type[Decoded], name: str) -> Decoded:
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise DamagedArchiveError(f"{name} has a malformed field: {error}") from None


def _check_complete(manifest: Manifest, results: Results) -> None:
    protocol, names = manifest.protocol, Configuration.__struct_fields__
    require("none" in protocol.policies, "the protocol lacks `none`")
    require(manifest.policies.keys() >= set(protocol.policies), "a policy is not described")
    require(protocol.repeats <= len(results.traces), "the protocol's rounds are not all there")
    axes: list[Sequence[object]] = [
        protocol.seeds,
        protocol.budgets,
        protocol.traces,
        protocol.policies,
    ]
    for listed in (manifest.prompts, results.prompts):
        _require_each_once(listed, ("seed", "trace"), [protocol.seeds, protocol.traces])
    _require_each_once(results.traces, ("round", *names), [range(protocol.repeats), *axes])
    _require_each_once(results.configurations, names, axes)
    phases = {tuple(each.phases_ns) for each in results.configurations}
    require(len(phases) == 1, "the configurations do not all have the same phases")
    counts = {(each.seed, each.trace): len(each.requests) for each in results.prompts}
    for trace in results.traces:
        place, count = place_of(trace, ("round", *names)), counts[trace.seed, trace.trace]
        require(
            len(trace.requests) == count, f"{place}: {len(trace.requests)} requests, not {count}"
        )
        for index, record in enumerate(trace.requests):
            require(record.time_ns > 0, f"{place}, request {index}: its time is not positive")


def _require_each_once(
    found: Iterable[object], names: tuple[str, ...], axes: list[Sequence[object]]
) -> None:
    counts = Counter(map(attrgetter(*names), found))
    for expected in product(*axes):
        count = counts.pop(expected, 0)
        require(count == 1, f"{_place(names, expected)} is there {count} times, not once")
    for extra in counts:
        raise DamagedArchiveError(f"{_place(names, extra)} is not in the protocol")


def place_of(record: object, names: tuple[str, ...]) -> str:
    return _place(names, attrgetter(*names)(record))


def _place(names: tuple[str, ...], values: tuple[object, ...]) -> str:
    return ", ".join(f"{name} {value}" for name, value in zip(names, values, strict=True))
