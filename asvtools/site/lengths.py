"""From what length a hit pays, on the NumPy decoder and on pretrained models."""

import re
from functools import partial

from matplotlib.figure import Figure

from asvtools.site import grids
from asvtools.site.blocks import (
    Answer,
    Block,
    Entry,
    Group,
    Plot,
    Section,
    Table,
    first_win,
    shown,
    shown_ms,
)
from asvtools.site.evidence import Evidence
from asvtools.site.runs import Run
from kvcache.policies.registry import DEFAULT_POLICY
from kvcache.report import plots
from kvcache.report.summary import change

_STUDY = "break_even.BreakEven"
HIT, _MISS = f"{_STUDY}.track_hit_vs_none", f"{_STUDY}.track_miss_vs_none"
_HIT_MS, _NONE_MS = f"{_STUDY}.track_paired_time", f"{_STUDY}.track_paired_none_time"
_HEADINGS = ["Stored prefix", "A hit", "Without the cache", "Ratio", "A miss's ratio"]


def _wins_from(ratios: dict[float, float]) -> str:
    if (tokens := first_win(ratios)) is None:
        return f"a hit does not win at {max(ratios):,} tokens, the longest prefix tried"
    shortest = ", the shortest tried" if tokens == min(ratios) else ""
    return f"a hit wins from a prefix of {tokens:,} tokens{shortest}"


def _at(tokens: float, ratio: float, hit_ms: float | None, none_ms: float | None) -> str:
    times = f" ({shown_ms(hit_ms)} against {shown_ms(none_ms)})" if hit_ms and none_ms else ""
    return f"With {tokens:,} tokens stored, the wait is {change(ratio)}{times}"


def _on_the_grid(run: Run) -> str:
    ranges, words = [], set()
    for policy in ("paged-lru", DEFAULT_POLICY):
        own = (line for line in grids.summaries(run, grids.PAGED) if line.policy == policy)
        if verdicts := [line.verdict for line in own if line.verdict]:
            ratios = [each.ratio for each in verdicts]
            name = f"the default, `{policy}`," if policy == DEFAULT_POLICY else f"`{policy}`"
            ranges.append(f"{name} takes {min(ratios):.2f} to {max(ratios):.2f} times as long")
            words |= {each.word for each in verdicts}
    if not ranges:
        return ""
    outcome = "wins" if words == {"faster"} else "can win" if "faster" in words else "gains nothing"
    return f"On prompts of 12 tokens the cache {outcome}: {', and '.join(ranges)}."


def toy_answer(evidence: Evidence) -> Answer | None:
    sentences, runs = [], []
    if (run := evidence.fullest(HIT)) and run.matching(HIT):
        width = min(run.curve(HIT, "width"))
        hits, misses = (run.curve(name, "prefix", width=width) for name in (HIT, _MISS))
        tokens = max((each for each in hits if each <= 1024), default=min(hits))
        times_ms = (run.one(name, width=width, prefix=tokens) for name in (_HIT_MS, _NONE_MS))
        miss = f", and on a miss it is {change(misses[tokens])}" if tokens in misses else ""
        sentences += [
            f"With `paged-lru`, {_wins_from(hits)}.",
            f"{_at(tokens, hits[tokens], *times_ms)}{miss}.",
        ]
        runs.append(run)
    if run := evidence.fullest(f"{grids.PAGED}.{grids.RATIO}"):
        sentences.append(_on_the_grid(run))
        runs.append(run)
    origin = " and ".join(dict.fromkeys(run.label for run in runs))
    anchor = "lengths" if evidence.fullest(HIT) else "paged"
    return Answer("A toy decoder, measured", " ".join(sentences), origin, anchor) if runs else None


def _pretrained(evidence: Evidence) -> list[str]:
    return [name for name in evidence.benchmarks if re.fullmatch(r"first_token\..*vs_none", name)]


def _times_ms(run: Run, ratio: str, method: str) -> dict[float, float]:
    return run.curve(ratio.replace("time_vs_none", "first_token"), "prefix", method=method)


def model_answers(evidence: Evidence) -> list[Answer]:
    answers, hit = [], f"{DEFAULT_POLICY} hit"
    for name in _pretrained(evidence):
        if (run := evidence.fullest(name)) and (hits := run.curve(name, "prefix", method=hit)):
            tokens = max(hits)
            times_ms = (_times_ms(run, name, method).get(tokens) for method in (hit, "none"))
            misses = run.curve(name, "prefix", method=f"{DEFAULT_POLICY} miss").values()
            text = (
                f"With `{DEFAULT_POLICY}`, {_wins_from(hits)}. "
                f"{_at(tokens, hits[tokens], *times_ms)}."
            )
            text += f" On a miss, at worst, it is {change(max(misses))}." if misses else ""
            subject = f"A real model, measured: {evidence.study_title(name)}"
            answers.append(Answer(subject, text, run.label, "models"))
    return answers


def break_even_plot(run: Run, compact: bool = True) -> Figure:
    widths = list(run.curve(HIT, "width"))
    curves = {f"hit, width {each}": run.curve(HIT, "prefix", width=each) for each in widths}
    # Misses cost the most at the narrowest width, so that one stands for them all.
    curves[f"miss, width {widths[0]}"] = run.curve(_MISS, "prefix", width=widths[0])
    points = {label: list(curve.items()) for label, curve in curves.items() if curve}
    return plots.break_even_curves(points, "paged-lru on the NumPy decoder", compact)


def _row(tokens: float, ratio: float, *others: float | None) -> list[str | Entry]:
    hit_ms, none_ms, miss = others
    return [
        f"{tokens:,}",
        shown_ms(hit_ms),
        shown_ms(none_ms),
        f"{ratio:.2f}",
        shown(miss, "{:.2f}"),
    ]


def _toy(run: Run) -> list[Block]:
    if not run.matching(HIT):
        return ["Every configuration failed."]
    tables = []
    for width in run.curve(HIT, "width"):
        hits = run.curve(HIT, "prefix", width=width)
        rows = [
            _row(
                tokens,
                ratio,
                *(run.one(name, width=width, prefix=tokens) for name in (_HIT_MS, _NONE_MS, _MISS)),
            )
            for tokens, ratio in hits.items()
        ]
        tables.append(Group([Table(_HEADINGS, rows)], f"At width {width}, {_wins_from(hits)}"))
    return [Plot(break_even_plot(run), "Time of a hit against prefix length, by width"), *tables]


def _model(evidence: Evidence, name: str, run: Run) -> list[Block]:
    methods = [str(each) for each in run.by(name, "method")]
    curves = {each: list(run.curve(name, "prefix", method=each).items()) for each in methods}
    curves.pop("none", None)
    prefixes = list(run.curve(name, "prefix"))
    rows = [
        [method, *(shown_ms(_times_ms(run, name, method).get(each)) for each in prefixes)]
        for method in methods
    ]
    plot = plots.break_even_curves(curves, evidence.study_title(name))
    table = Table(["TTFT, by stored prefix", *(f"{each:,}" for each in prefixes)], rows)
    return [Group([Plot(plot, "Time to first token against prefix length"), table])]


def sections(evidence: Evidence) -> list[Section]:
    models = [
        block
        for name in _pretrained(evidence)
        for block in evidence.present(name, partial(_model, evidence, name), "prefix")
    ]
    return [
        Section(
            "lengths",
            "From what length a hit pays",
            evidence.present(HIT, _toy, "prefix"),
            "One request with a stored prefix and 32 new tokens, on the toy decoder.",
        ),
        Section(
            "models",
            "Real models",
            models,
            "The same request on a pretrained model. The recipe is transformers' own way to reuse "
            "a prefix, and the bare suffix is the least that a hit could cost.",
        ),
    ]
