"""`kvcache calibrate`: learn a server's costs, as the profile that `simulate` takes."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from time import perf_counter

from kvcache.errors import InputError, positive, whole_number
from kvcache.files import write_whole
from kvcache.live.client import Client
from kvcache.live.fitting import Fitter, errors_on, page_tokens_of
from kvcache.live.loop import run_to_end
from kvcache.live.payloads import find_writer
from kvcache.live.probes import LONGEST_TOKENS, MOST_REQUESTS, Probe, Prober, drift_between
from kvcache.live.results import Calibration
from kvcache.live.server import Server, describe
from kvcache.parallel import Progress, collector_paused, no_progress
from kvcache.traces.trace import Request, Trace

_MOST_SERIES_S, _NOTABLE_DRIFT = 40, 0.1


@dataclass(frozen=True)
class _Probed:
    server: Server
    to_fit: list[Probe]
    held_out: list[Probe]
    drift: float  # between two series of the same probes, as a share


def calibrate_server(
    url: str,
    out: str | PathLike[str],
    *,
    model: str | None = None,
    kv_tokens: int | None = None,
    step_tokens: int | None = None,
    max_requests: int | None = None,
    timeout_s: float = 120,
    announce: Callable[[str], None] = lambda _: None,
    progress: Progress = no_progress,
) -> Calibration:
    """The server should be idle. The arguments are the flags."""
    path, started_s = Path(out), perf_counter()
    if path.exists() or not path.parent.is_dir():
        raise InputError(f"--out {path} must be a new file, in a folder that exists")
    flags = {"kv_tokens": kv_tokens, "step_tokens": step_tokens, "max_requests": max_requests}
    given = {
        name: whole_number(name, value, 1) for name, value in flags.items() if value is not None
    }
    client = Client(url, positive("timeout", timeout_s))
    announce(
        f"Sending fewer than {MOST_REQUESTS} requests to {client.root}, with fewer than "
        f"{36 * LONGEST_TOKENS:,} tokens in all."
    )
    with collector_paused(), progress("Probing", 1):
        probed = run_to_end(_probe(client, model, given))
    server, notes = probed.server, []
    counts = [each.cached_tokens for probe in probed.to_fit for each in probe.answers]
    policy = "none" if set(counts) == {0} else "paged-lru"
    if policy == "none":
        notes.append("The server reused nothing, so its prefix cache seems to be off.")
    if probed.drift > _NOTABLE_DRIFT:
        notes.append(
            f"The same probes took times that differ by {probed.drift:.0%}, so the server's speed "
            "is not steady. Something else may be using it."
        )
    if not server.page_tokens:
        server = replace(server, page_tokens=page_tokens_of(probed.to_fit))
    if not server.kv_tokens:
        notes.append(
            "The server does not report the size of its KV pool, so simulate will need --kv-tokens."
        )
    if server.kind == "llamacpp":
        notes.append(
            "llama.cpp caches one prompt for each slot, so simulate will predict more hits than "
            "it gets."
        )
    if not (server.step_tokens and server.max_requests):
        notes.append(
            "Limits that the server does not report were chosen to fit the probes. If you know "
            "them, give --step-tokens and --max-requests."
        )
    with progress("Fitting", 1):
        profile = Fitter(probed.to_fit, policy).fit(server)
    errors = errors_on(probed.held_out, profile, policy)
    profile = replace(profile, error=round(errors.covering, 4))
    kept = {
        name: value
        for name, value in vars(profile).items()
        if value or name in ("overlap", "additive")
    }
    write_whole(path, f"{json.dumps(kept, indent=1)}\n".encode())
    return Calibration(
        client.root,
        server.model,
        profile,
        len(probed.to_fit),
        len(probed.held_out),
        errors.ttft,
        errors.total,
        perf_counter() - started_s,
        notes,
    )


async def _probe(client: Client, model: str | None, given: dict[str, int]) -> _Probed:
    async with client:
        server = replace(await describe(client, model), **given)  # type: ignore[arg-type]
        writer = await find_writer(client, server, Trace("probe", [Request("probe", [0] * 16)]))
        prober = Prober(client, writer, server)
        longest = await prober.longest_tokens()
        started_s = perf_counter()
        first = await prober.to_fit(longest)
        has_time = perf_counter() - started_s < _MOST_SERIES_S
        held_out = await prober.to_score(longest)
        # A server's speed can drift, so the series is sent on both sides of the held-out probes.
        second = await prober.to_fit(longest) if has_time else []
        return _Probed(server, [*first, *second], held_out, drift_between(first, second))
