"""Predicted waits under load, and how wrong such predictions are."""

from collections.abc import Hashable
from functools import partial

from asvtools.site import traces
from asvtools.site.blocks import (
    Answer,
    Block,
    Entry,
    Group,
    Section,
    Table,
    first_win,
    shown,
    shown_ms,
)
from asvtools.site.evidence import Evidence
from asvtools.site.runs import Run
from kvcache.policies.registry import DEFAULT_POLICY
from kvcache.report.summary import change

_FILES = "simulated.Files"
_P50, _P90, _HIT_RATE = "track_predicted_ttft_p50", "track_predicted_ttft_p90", "track_hit_rate"
_BY_PREFIX = "simulated.FilesByPrefix.track_predicted_first_token"
_SEEN, _UNSEEN, _FLEET = (
    f"scorecard.{study}.track_prediction_error"
    for study in ("Datasheet", "LeftOut", "PublishedFleet")
)


def _by_prefix(run: Run, trace: Hashable) -> tuple[dict[float, float], dict[float, float]]:
    cached_ms, none_ms = (
        run.curve(_BY_PREFIX, "cached_from", trace=trace, policy=each)
        for each in ("paged-lru", "none")
    )
    return {tokens: each for tokens, each in cached_ms.items() if tokens in none_ms}, none_ms


def _gain_by_prefix(run: Run, trace: Hashable) -> str:
    cached_ms, none_ms = _by_prefix(run, trace)
    ratios = {tokens: each / none_ms[tokens] for tokens, each in cached_ms.items()}
    if (tokens := first_win(ratios)) is None:
        return ""
    longest = max(ratios)
    start = f"from {tokens:,} cached tokens" if tokens else "at any cached length"
    most = f" With {longest:,} or more cached tokens, the wait is {change(ratios[longest])}."
    return f" Requests gain {start}.{most if longest else ''}"


def _known_error(evidence: Evidence) -> str:
    seen, unseen = (
        run and run.one(name, measurements="h100", measure="ttft_p50_s")
        for name in (_SEEN, _UNSEEN)
        for run in [evidence.fullest(name)]
    )
    if seen is None or unseen is None:
        return " No stored run gives this prediction's error."
    return (
        f" On a real H100, such medians were off by {seen:.0%}, or by {unseen:.0%} when the fit "
        "had not seen that GPU."
    )


def answer(evidence: Evidence) -> Answer | None:
    name = f"{_FILES}.{_P50}"
    for trace in evidence.values_of(name, "trace"):
        run = evidence.fullest(name, trace=trace)
        assert run
        case = {"trace": trace, "router": "kv-aware"}
        cached_ms, none_ms = (
            run.one(name, policy=each, **case) for each in (DEFAULT_POLICY, "none")
        )
        rate = run.one(f"{_FILES}.{_HIT_RATE}", policy=DEFAULT_POLICY, **case)
        if cached_ms and none_ms and rate is not None and not traces.is_made_up(trace):
            text = (
                f"With {trace} on four H100s, the cache serves {rate:.1%} of the prompt tokens, "
                f"and median TTFT is {change(cached_ms / none_ms)} ({shown_ms(cached_ms)} against "
                f"{shown_ms(none_ms)}).{_gain_by_prefix(run, trace)}{_known_error(evidence)}"
            )
            return Answer("Real traffic under load, predicted", text, run.label, "load")
    return None


def _scenarios(study: str, axes: tuple[str, str], trace: Hashable, run: Run) -> list[Block]:
    p50_ms, p90_ms, rates = (
        run.grouped(f"{study}.{name}", *axes, trace=trace) for name in (_P50, _P90, _HIT_RATE)
    )
    rows: list[list[str | Entry]] = []
    for key in sorted(p50_ms, key=lambda key: [each[1] for each in p50_ms].index(key[1])):
        none_ms = p50_ms.get(("none", key[1])) if key[0] != "none" else None
        rows.append(
            [
                f"{key[0]}, {key[1]}",
                shown(rates.get(key, [None])[0], "{:.1%}"),
                shown_ms(p50_ms[key][0]),
                shown_ms(p90_ms.get(key, [None])[0]),
                *([change(p50_ms[key][0] / none_ms[0]) if none_ms else ""] * (axes[0] == "policy")),
            ]
        )
    headings = [" and ".join(axes), "Hit rate", "Predicted TTFT: p50", "p90", "p50, against none"]
    blocks: list[Block] = [Table(headings[: 5 if axes[0] == "policy" else 4], rows)]
    cached_ms, without_ms = _by_prefix(run, trace)
    if study == _FILES and cached_ms:
        rows = [
            [f"from {tokens:,}", shown_ms(each), shown_ms(none), change(each / none)]
            for tokens, each in cached_ms.items()
            for none in [without_ms[tokens]]
        ]
        headings = ["Cached tokens", "Predicted p50: paged-lru, kv-aware", "none", "Against none"]
        blocks.append(Table(headings, rows))
    return [Group(blocks)]


def _load(evidence: Evidence) -> list[Block]:
    blocks: list[Block] = []
    for study, axes, setting in (
        (_FILES, ("policy", "router"), "on four replicas of Qwen3-8B on H100s"),
        ("simulated.OneReplica", ("policy", "kv_tokens"), "on one small, made-up GPU"),
        ("simulated.Fleet", ("router", "host_cache_gib"), "on four small, made-up GPUs"),
    ):
        name = f"{study}.{_P50}"
        for trace in evidence.values_of(name, "trace"):
            parts = evidence.present(name, partial(_scenarios, study, axes, trace), trace=trace)
            origin = traces.origin(trace) if study == _FILES else "made up by this suite"
            title = f"{trace} {setting} ({origin})"
            blocks.append(Group(parts, title, is_open=study == _FILES and not blocks))
    return blocks


def _scorecard(run: Run) -> list[Block]:
    rows = [
        [
            str(name),
            *(
                shown(run.one(errors, measurements=name, measure=measure), "{:.1%}")
                for errors in (_UNSEEN, _SEEN)
                for measure in ("ttft_p50_s", "ttft_p95_s")
            ),
        ]
        for name in run.by(_SEEN, "measurements") | run.by(_UNSEEN, "measurements")
    ]
    headings = ["GPU", "Left out of the fit: TTFT p50", "p95", "Seen by the fit: TTFT p50", "p95"]
    blocks: list[Block] = [Table(headings, rows)]
    if (error := run.one(_FLEET)) is not None:
        blocks.append(
            f"What a host tier adds to a fleet's throughput is off by {error:.0%}, against "
            "the gain that llm-d published. No fit has seen that figure."
        )
    return blocks


def sections(evidence: Evidence) -> list[Section]:
    return [
        Section(
            "load",
            "Under load",
            _load(evidence),
            "These times are predicted by `kvcache simulate`, not measured. Requests queue and "
            "share the GPU, as they do in vLLM. The scorecard gives the error.",
        ),
        Section(
            "scorecard",
            "Scorecard: how wrong the predictions are",
            evidence.present(_UNSEEN, _scorecard) or evidence.present(_SEEN, _scorecard),
            "The mean error against other people's measurements of vLLM, for predictions from a "
            "data sheet. The columns with the GPU left out of the fit say what to expect on yours. "
            "The measurements are from servetune, kv-routing-sim and LLMServingSim.",
        ),
    ]
