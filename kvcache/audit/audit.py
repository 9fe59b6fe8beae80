"""Check a run's folder from end to end."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from kvcache.archive import format as files
from kvcache.archive.format import DamagedArchiveError, require
from kvcache.archive.read import Archive, open_archive, place_of
from kvcache.archive.schema import Asked, ConfigurationRecord, Manifest, TraceRecord
from kvcache.audit.arrays import check_arrays
from kvcache.audit.ledger import Ledger
from kvcache.audit.lru import REPLAYED, replay
from kvcache.audit.prefixes import Prompt, number_prefixes
from kvcache.traces.reference import REFERENCE_TRACES, reference_trace

NOT_PROVED = (
    "that the times are true, or that they would repeat on another run or machine",
    "that the model is right: both arrays of a pair come from the same code",
    "the errors of later rounds, or of rows that were not kept: those are only held to tolerance",
    "who made the archive: hashes show damage, but a forger can rewrite every file to agree",
)


def audit(folder: Path, source_root: Path) -> Iterator[str]:
    """Yield a line for each check that passes. Raise DamagedArchiveError at the first fault."""
    archive = open_archive(folder)
    yield f"{files.RESULTS} and {files.ARRAYS} match their hashes"
    _check_sources(archive.manifest, source_root)
    yield f"{len(archive.manifest.sources)} source files match their hashes"
    yield from check_results(archive)


def _check_sources(manifest: Manifest, root: Path) -> None:
    if not manifest.commit:
        advice = "The run recorded no commit: pass the folder that holds its package as --source."
    else:
        edits = " with uncommitted edits" if manifest.dirty else ""
        advice = (
            f"The run needs commit {manifest.commit}{edits}: "
            "check that out, and pass the checkout as --source."
        )
    hashes = manifest.sources
    require(hashes, f"{files.MANIFEST} lists no source files")
    try:
        for name in dict.fromkeys([*hashes, *files.source_names(root / "kvcache")]):
            found = files.sha256(files.inside(root, name))
            require(found == hashes.get(name), f"the source {name} is not the one that ran")
    except DamagedArchiveError as error:
        raise DamagedArchiveError(f"{error}. {advice}") from None


def check_results(archive: Archive) -> Iterator[str]:
    manifest, results = archive.manifest, archive.results
    protocol, traces, prompts = manifest.protocol, results.traces, _checked_prompts(archive)
    for trace in traces:
        _check_trace(trace, prompts[trace.seed, trace.trace], manifest)
    for each in results.configurations:
        _check_working_set(each, prompts[each.seed, each.trace], manifest)

    requests = sum(len(trace.requests) for trace in traces)
    yield f"all {len(traces):,} traces and {requests:,} requests of the protocol are there"
    if replayed := [name for name in protocol.policies if name in REPLAYED]:
        yield f"{', '.join(replayed)}: replayed from scopes and tokens, and every counter agrees"
    if others := [name for name in protocol.policies if name not in REPLAYED]:
        yield (
            f"{', '.join(others)}: not replayed. Each event is legal (a hit was resident in its "
            "scope, and the budget held), and every counter agrees with the events"
        )
    count = check_arrays(archive.folder / files.ARRAYS, traces)
    yield f"{count:,} arrays give the recorded errors, all within {protocol.tolerance:g}"


def _checked_prompts(archive: Archive) -> dict[tuple[int, str], list[Prompt]]:
    """By seed and trace."""
    prompts = {}
    for each, declared in zip(archive.results.prompts, archive.manifest.prompts, strict=True):
        name, expected = each.trace, {declared.sha256}
        if name in REFERENCE_TRACES and not declared.notes:  # a note says it was shortened
            requests = reference_trace(name).requests
            asked = (Asked(one.scope, np.asarray(one.tokens).tolist()) for one in requests)
            expected.add(files.prompts_digest(asked))
        require(
            expected == {files.prompts_digest(each.requests)}
            and len(each.requests) == declared.requests,
            f"the requests of {name!r} are not those of the protocol",
        )
        prompts[each.seed, name] = number_prefixes(each.requests, archive.manifest.protocol.stride)
    return prompts


def _check_trace(trace: TraceRecord, prompts: list[Prompt], manifest: Manifest) -> None:
    protocol, model = manifest.protocol, manifest.model
    policy, records, stride = trace.policy, trace.requests, protocol.stride
    stores = REPLAYED.get(policy) or manifest.policies[policy].stores
    ledger = Ledger(prompts, stores, trace.budget, stride, model)
    room_pages = trace.budget // (stride * model.bytes_per_token)
    replayed = replay(policy, prompts, room_pages) if policy in REPLAYED else None
    for index, record in enumerate(records):
        try:
            outcome = ledger.follow(index, record)
            require(not replayed or outcome == next(replayed), "it differs from the LRU replay")
            for error in (record.error, record.logit_error or 0):
                require(0 <= error <= protocol.tolerance, f"its error, {error:.3g}, is too large")
        except DamagedArchiveError as error:
            place = place_of(trace, ("round", "seed", "budget", "trace", "policy"))
            raise DamagedArchiveError(f"{place}, request {index}: {error}") from None


def _check_working_set(
    configuration: ConfigurationRecord, prompts: list[Prompt], manifest: Manifest
) -> None:
    policy, claimed_bytes = configuration.policy, configuration.working_set_bytes
    if policy not in REPLAYED:
        return
    depth = {prefix: pages for each in prompts for pages, prefix in enumerate(each.prefixes, 1)}
    pages = sum(
        1 if REPLAYED[policy] == "pages" else depth[prefix]
        for outcome in replay(policy, prompts, sum(depth.values()))
        for prefix in outcome.admitted
    )
    size_bytes = pages * manifest.protocol.stride * manifest.model.bytes_per_token
    require(
        claimed_bytes == size_bytes,
        f"the working set of {policy} is {claimed_bytes!r}, but should be {size_bytes}",
    )
