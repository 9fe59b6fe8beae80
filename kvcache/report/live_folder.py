"""What `live --out` writes. None of it holds prompt text."""

import csv
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from kvcache.files import staged, to_json, write_whole
from kvcache.live.passes import Pass
from kvcache.live.results import LiveRun
from kvcache.report import html, live_words, plots
from kvcache.report.folders import PAGE, REQUESTS, SUMMARY, cells
from kvcache.serving.served import Served

_AXES = ("policy", "replicas", "router", "host_cache_bytes", "speed", "concurrency")
_COLUMNS = ("arrival_s", "cached_tokens", "ttft_s", "total_s")
_PERCENTILES = [*range(5, 100, 5), 99]


def write_live(
    out: Path,
    run: LiveRun,
    passes: Sequence[Pass],
    served: Sequence[Served],
    expected: Served | None,
) -> None:
    curves = {}
    for side in (each for each in run.results if each.requests):
        own = [
            each.ttft_s
            for each, record in zip(served, passes, strict=True)
            if record.defeated == (side.policy == "none")
        ]
        times_s = np.nanpercentile(np.concatenate(own), _PERCENTILES).tolist()
        curves[live_words.NAMES[side.policy]] = list(zip(_PERCENTILES, times_s, strict=True))
    plot = plots.ttft_by_percentile(curves) if curves else None
    page = html.fill(html.TEMPLATES / "live.html", run=run, words=live_words, plot=plot)
    with staged(out) as folder, (folder / REQUESTS).open("w", encoding="utf-8", newline="") as file:
        write_whole(folder / PAGE, page)
        write_whole(folder / SUMMARY, to_json(run).encode())
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(
            [
                *_AXES,
                "round",
                "request",
                *_COLUMNS,
                "outcome",
                "status",
                "late_s",
                "predicted_cached_tokens",
            ]
        )
        predicted = cells(expected.cached_tokens, whole=True) if expected else []
        for record, own_served in zip(passes, served, strict=True):
            axes = [getattr(run.results[not record.defeated], name) for name in _AXES]
            columns = [
                cells(getattr(own_served, name), whole=not name.endswith("_s")) for name in _COLUMNS
            ]
            for at, answer in sorted(record.answers.items()):
                guess = predicted[at] if predicted and not record.defeated else None
                figures = [column[at] for column in columns]
                writer.writerow(
                    [
                        *axes,
                        record.round,
                        at,
                        *figures,
                        answer.fate,
                        answer.status,
                        round(answer.late_s, 6),
                        guess,
                    ]
                )
