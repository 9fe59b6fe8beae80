"""Check a run's folder from end to end."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Any

from kvcache.archive import format as archive
from kvcache.archive.format import DamagedArchiveError
from kvcache.audit.arrays import check_arrays
from kvcache.audit.ledger import Ledger, require
from kvcache.audit.lru import REPLAYED, replay
from kvcache.audit.prefixes import Prompt, number_prefixes
from kvcache.traces.reference import REFERENCE_TRACES, reference_trace

NOT_PROVED = (
    "that the times are true, or that they would repeat on another run or machine",
    "that the model is right: both arrays of a pair come from the same code",
    "the errors of later rounds, or of rows that were not kept: those are only held to tolerance",
    "who made the archive: hashes show damage, but a forger can rewrite every file to agree",
)
_AXES = ("seed", "budget", "trace", "policy")


def audit(folder: Path, source_root: Path = archive.PACKAGE.parent) -> Iterator[str]:
    """Yield a line for each check that passes. Raise DamagedArchiveError at the first fault."""
    with archive.well_formed():
        manifest = archive.read_manifest(folder)
        yield f"{archive.RESULTS} and {archive.ARRAYS} match their hashes"
        _check_sources(manifest, source_root)
        yield f"{len(manifest['sources'])} source files match their hashes"
        yield from check_results(folder, manifest)


def _check_sources(manifest: dict[str, Any], root: Path) -> None:
    if not manifest["commit"]:
        advice = "The run recorded no commit: pass the folder that holds its package as --source."
    else:
        edits = " with uncommitted edits" if manifest["dirty"] else ""
        advice = (
            f"The run needs commit {manifest['commit']}{edits}: "
            "check that out, and pass the checkout as --source."
        )
    hashes = manifest["sources"]
    require(hashes, f"{archive.MANIFEST} lists no source files")
    try:
        for name in dict.fromkeys([*hashes, *archive.source_names(root / "kvcache")]):
            found = archive.sha256(archive.inside(root, name))
            require(found == hashes.get(name), f"the source {name} is not the one that ran")
    except DamagedArchiveError as error:
        raise DamagedArchiveError(f"{error}. {advice}") from None


def check_results(folder: Path, manifest: dict[str, Any]) -> Iterator[str]:
    results = archive.read_json(folder, archive.RESULTS)
    protocol, traces = manifest["protocol"], results["traces"]
    prompts = _checked_prompts(results["prompts"], manifest)
    axes = [protocol[name] for name in ("seeds", "budgets", "traces", "policies")]
    require(all(axes) and "none" in protocol["policies"], "the protocol lacks an axis, or `none`")
    require(0 < protocol["repeats"] <= len(traces), "the protocol's rounds are not all there")
    _require_each_once(traces, ("round", *_AXES), [range(protocol["repeats"]), *axes])
    _require_each_once(results["configurations"], _AXES, axes)
    for trace in traces:
        _check_trace(trace, prompts[trace["seed"], trace["trace"]], manifest)
    for each in results["configurations"]:
        _check_working_set(each, prompts[each["seed"], each["trace"]], manifest)

    requests = sum(len(trace["requests"]) for trace in traces)
    yield f"all {len(traces):,} traces and {requests:,} requests of the protocol are there"
    if replayed := [name for name in protocol["policies"] if name in REPLAYED]:
        yield f"{', '.join(replayed)}: replayed from scopes and tokens, and every counter agrees"
    if others := [name for name in protocol["policies"] if name not in REPLAYED]:
        yield (
            f"{', '.join(others)}: not replayed. Each event is legal (a hit was resident in its "
            "scope, and the budget held), and every counter agrees with the events"
        )
    count = check_arrays(folder / archive.ARRAYS, traces)
    yield f"{count:,} arrays give the recorded errors, all within {protocol['tolerance']:g}"


def _checked_prompts(
    listed: list[dict[str, Any]], manifest: dict[str, Any]
) -> dict[tuple[int, str], list[Prompt]]:
    protocol = manifest["protocol"]
    _require_each_once(listed, ("seed", "trace"), [protocol["seeds"], protocol["traces"]])
    prompts = {}
    for each, declared in zip(listed, manifest["prompts"], strict=True):
        name, digest = each["trace"], archive.prompts_digest(each["requests"])
        expected = {declared["sha256"]}
        if name in REFERENCE_TRACES and not declared["notes"]:  # a note says it was shortened
            requests = reference_trace(name).requests
            expected.add(archive.prompts_digest([asdict(request) for request in requests]))
        require(
            expected == {digest} and len(each["requests"]) == declared["requests"],
            f"the requests of {name!r} are not those of the protocol",
        )
        prompts[each["seed"], name] = number_prefixes(each["requests"], protocol["stride"])
    return prompts


def _require_each_once(
    found: list[dict[str, Any]], names: tuple[str, ...], axes: list[Any]
) -> None:
    counts = Counter(tuple(each[name] for name in names) for each in found)
    for expected in product(*axes):
        count = counts.pop(expected, 0)
        require(count == 1, f"{_place(names, expected)} is there {count} times, not once")
    for extra in counts:
        raise DamagedArchiveError(f"{_place(names, extra)} is not in the protocol")


def _place(names: tuple[str, ...], values: tuple[object, ...]) -> str:
    return ", ".join(f"{name} {value}" for name, value in zip(names, values, strict=True))


def _check_trace(trace: dict[str, Any], prompts: list[Prompt], manifest: dict[str, Any]) -> None:
    protocol, model = manifest["protocol"], manifest["model"]
    policy, records, stride = trace["policy"], trace["requests"], protocol["stride"]
    place = ", ".join(f"{name} {trace[name]}" for name in ("round", *_AXES))
    require(len(records) == len(prompts), f"{place}: {len(records)} requests, not {len(prompts)}")
    stores = REPLAYED.get(policy) or manifest["policies"][policy]["stores"]
    ledger = Ledger(prompts, stores, trace["budget"], stride, model)
    room_pages = trace["budget"] // (stride * model["bytes_per_token"])
    replayed = replay(policy, prompts, room_pages) if policy in REPLAYED else None
    for index, record in enumerate(records):
        try:
            outcome = ledger.follow(index, record)
            require(not replayed or outcome == next(replayed), "it differs from the LRU replay")
            require(record["time_ns"] > 0, "its time is not positive")
            for error in (record["error"], record.get("logit_error", 0)):
                require(
                    0 <= error <= protocol["tolerance"], f"its error, {error:.3g}, is too large"
                )
        except DamagedArchiveError as error:
            raise DamagedArchiveError(f"{place}, request {index}: {error}") from None


def _check_working_set(
    configuration: dict[str, Any], prompts: list[Prompt], manifest: dict[str, Any]
) -> None:
    policy, claimed_bytes = configuration["policy"], configuration["working_set_bytes"]
    if policy not in REPLAYED:
        return
    depth = {prefix: pages for each in prompts for pages, prefix in enumerate(each.prefixes, 1)}
    pages = sum(
        1 if REPLAYED[policy] == "pages" else depth[prefix]
        for outcome in replay(policy, prompts, sum(depth.values()))
        for prefix in outcome.admitted
    )
    size_bytes = pages * manifest["protocol"]["stride"] * manifest["model"]["bytes_per_token"]
    require(
        claimed_bytes == size_bytes,
        f"the working set of {policy} is {claimed_bytes!r}, but should be {size_bytes}",
    )
