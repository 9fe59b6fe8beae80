"""`kvcache live`: measure a real server, with its cache and with the cache defeated."""

from collections.abc import Callable
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np

from kvcache.errors import InputError, positive, whole_number
from kvcache.files import require_new
from kvcache.live import summary
from kvcache.live.client import Client
from kvcache.live.loop import run_to_end
from kvcache.live.outputs import sample_of
from kvcache.live.results import AgainstPrediction, CountMismatch, LiveRun
from kvcache.live.rounds import Measured, measure
from kvcache.live.server import Server, describe
from kvcache.parallel import Progress, collector_paused, no_progress
from kvcache.serving.figures import Lengths
from kvcache.serving.scenario import Scenario
from kvcache.serving.served import Served
from kvcache.serving.setup import Hardware, Setup, set_up
from kvcache.serving.sweep import Study, predict
from kvcache.serving.traffic import require_one_load, with_arrivals, with_reply_lengths
from kvcache.traces.load import Logs, load_trace
from kvcache.traces.options import ROUGH_TOKENIZER, Reading
from kvcache.traces.trace import Trace
from kvcache.units import format_seconds

MOST_UNASKED_REQUESTS, MOST_UNASKED_TOKENS = 10_000, 10_000_000
_MOST_TOKENS_A_PASS = 500_000_000  # a pass is written out before it starts
_USUAL_REPLY_TOKENS, _MISMATCHES_SHOWN = 16, 10


def measure_server(
    url: str,
    logs: Logs,
    *,
    model: str | None = None,
    speed: float | None = None,
    concurrency: int | None = None,
    rate: float | None = None,
    reply_tokens: int | None = None,
    max_reply_tokens: int | None = None,
    rounds: int = 3,
    timeout_s: float = 600,
    profile: str | PathLike[str] | None = None,
    kv_tokens: int | None = None,
    yes: bool = False,
    reading: Reading | None = None,
    out: str | PathLike[str] | None = None,
    announce: Callable[[str], None] = lambda _: None,
    progress: Progress = no_progress,
) -> LiveRun:
    """The arguments are the flags. On Ctrl-C it returns what it has measured, marked as partial."""
    reading = reading or Reading()
    if out:
        require_new(Path(out))
    require_one_load(concurrency, speed, rate)
    whole_number("rounds", rounds, 1)
    client = Client(url, positive("timeout", timeout_s))
    server = run_to_end(_described(client, model))
    setup = set_up(Hardware(profile=profile, kv_tokens=kv_tokens), ["auto"]) if profile else None
    # Only a prediction needs the prompts' true tokens.
    tokenizer = reading.tokenizer or (server.model if setup else ROUGH_TOKENIZER)
    trace = load_trace(logs, replace(reading, tokenizer=tokenizer, keep_text=True))
    if rate is not None:
        trace = with_arrivals(trace, positive("rate", rate), reading.seed)
    elif not concurrency and trace.requests[0].arrival_s is None:
        if speed is not None:
            raise InputError(f"--speed scales a log's times, and {trace.name} has none")
        concurrency = 1
    trace = _with_replies_to_ask_for(trace, reply_tokens, max_reply_tokens)
    load = Scenario(
        "paged-lru",
        speed=1.0 if speed is None else positive("speed", speed),
        concurrency=None if concurrency is None else whole_number("concurrency", concurrency, 1),
    )
    _state_the_size(client, trace, load, rounds, yes, announce)
    study = Study(trace, Lengths.of(trace), setup.deployments, (), None) if setup else None
    expected = (
        study.serve(load).served if study else None
    )  # first, in case the profile can't serve it

    measured, partial = Measured(), False
    try:
        # A collection in mid-pass would stall the client, and count as the server's time.
        with collector_paused(), progress("Measuring", 2 * rounds * len(trace.requests)) as advance:
            run_to_end(measure(client, server, trace, load, rounds, measured, advance))
    except KeyboardInterrupt:
        if not any(each.answers for each in measured.passes):
            raise
        partial = True

    passes = measured.passes
    sides = [summary.side_of(passes, trace, load, defeated) for defeated in (True, False)]
    counted = summary.counts_hits(passes)
    served = [summary.served_in(each, len(trace.requests), counted) for each in passes]
    own_load, whole = summary.client_load(passes, sides), summary.whole_rounds(passes)
    missed = summary.really_missed(sides[0], trace)
    objections = summary.objections(sides, own_load, missed, len(whole))
    judged = [] if objections else whole
    run = LiveRun(
        trace=trace.name,
        format=trace.format,
        requests=len(trace.requests),
        skipped=sum(trace.skipped.values()),
        url=client.root,
        model=server.model,
        times="measured",
        rounds=len(whole),
        partial=partial,
        verified=missed,
        verdict=summary.verdict_on(judged, lambda each: each.first_token_s - each.sent_s),
        total_time_verdict=summary.verdict_on(judged, lambda each: each.end_s - each.sent_s),
        no_verdict_because=objections,
        client=own_load,
        outputs=measured.outputs,
        predicted=_against(study, setup, load, expected, served[0])
        if study and setup and expected
        else None,
        notes=[
            *_notes(trace, measured, counted, sides[0].hit_rate is not None),
            *(setup.accuracy.notes if setup else ()),
        ],
        results=sides,
    )
    if out:
        from kvcache.report.live_folder import write_live  # matplotlib is slow to import

        write_live(Path(out), run, passes, served, expected)
    return run


async def _described(client: Client, model: str | None) -> Server:
    async with client:
        return await describe(client, model)


def _with_replies_to_ask_for(trace: Trace, usual: int | None, most: int | None) -> Trace:
    """The server writes its own replies, so only their lengths are kept."""
    if usual is None and all(each.reply_length is None for each in trace.requests):
        usual = _USUAL_REPLY_TOKENS
    trace = with_reply_lengths(trace, usual)
    limit = 2**40 if most is None else whole_number("max_reply_tokens", most, 1)
    requests = [
        replace(each, reply=None, reply_length=min(each.reply_length or 1, limit))
        for each in trace.requests
    ]
    return replace(trace, requests=requests)


def _state_the_size(
    client: Client,
    trace: Trace,
    load: Scenario,
    rounds: int,
    yes: bool,
    announce: Callable[[str], None],
) -> None:
    own, sample = Lengths.of(trace), Lengths.of(sample_of(trace))
    if own.prompts.sum() > _MOST_TOKENS_A_PASS:
        raise InputError(
            f"{trace.name} is past the limit of {_MOST_TOKENS_A_PASS:,} prompt tokens: give "
            "--requests"
        )
    requests = 2 * (rounds * len(own.prompts) + len(sample.prompts)) + 1
    prompts = 2 * (rounds * own.prompts.sum() + sample.prompts.sum()) + own.prompts.min()
    replies = 2 * (rounds * own.replies.sum() + sample.replies.sum()) + 1
    size = (
        f"{requests:,} requests to {client.root}, with about {prompts:,} prompt tokens and "
        f"{replies:,} reply tokens"
    )
    if not load.concurrency and (span_s := (trace.requests[-1].arrival_s or 0) / load.speed):
        size += f", over at least {format_seconds(2 * rounds * span_s, 2)}"
    if not yes and (requests > MOST_UNASKED_REQUESTS or prompts + replies > MOST_UNASKED_TOKENS):
        raise InputError(
            f"this would send {size}. Above {MOST_UNASKED_REQUESTS:,} requests or "
            f"{MOST_UNASKED_TOKENS:,} tokens, confirm that with --yes, or give fewer --requests"
        )
    announce(f"Sending {size}.")


def _against(
    study: Study, setup: Setup, load: Scenario, expected: Served, real: Served
) -> AgainstPrediction:
    gaps = np.abs(real.cached_tokens - expected.cached_tokens)
    differing = np.flatnonzero(gaps > 0)
    largest = differing[np.argsort(-gaps[differing], kind="stable")][:_MISMATCHES_SHOWN].tolist()
    return AgainstPrediction(
        [predict(study, each, setup.accuracy.factor) for each in (load.without_cache(), load)],
        int(np.isfinite(gaps).sum()),
        len(differing),
        [
            CountMismatch(at, int(real.cached_tokens[at]), int(expected.cached_tokens[at]))
            for at in largest
        ],
    )


def _notes(trace: Trace, measured: Measured, counted: bool, has_hit_rate: bool) -> list[str]:
    notes = trace.notes_without_text
    if trace.requests[0].text:
        notes.append(
            "Each prompt starts with a tag of 12 digits, which is new for each pass with the "
            "cache, and for each request without it."
        )
    else:
        kind = (
            "tokens"
            if measured.dialect.takes_ids
            else "words, since the server takes no token ids,"
        )
        notes.append(f"Prompts were made-up {kind} with the log's lengths and sharing.")
    notes.append(
        "The server wrote its own replies, so a later turn could not hit on them as it would in "
        "real use."
    )
    if not measured.dialect.takes_extras:
        notes.append(
            "The server refuses ignore_eos, so replies may end early. --max-reply-tokens 1 "
            "avoids that."
        )
    if has_hit_rate and not counted:
        notes.append("Hit rates come from the server's /metrics, and so include any other traffic.")
    return notes
