"""Measurements of real servers, and what the simulator predicts for each.

The files are other people's, so they stay outside the project. KVCACHE_MEASURED names their
folder, and docs/scorecard.md their sources.
"""

import csv
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from . import adapter

SETS = ["h100", "t4", "rtx4090", "rtxpro6000", "rtxpro6000 x2"]
_SHAPES = Path(__file__).parent / "shapes"


@dataclass(frozen=True)
class Times:
    ttft_p50_s: float
    ttft_p95_s: float
    output_token_p50_s: float


@dataclass(frozen=True)
class Measured:
    name: str
    gpu: str
    gpus: int
    model: Any
    trace: Any
    policy: str
    kv_tokens: int | None
    step_tokens: int
    max_requests: int
    inside_engine: bool  # its times leave out the server's front end
    times: Times


def times_of(trace: Any, ttft_s: Any, total_s: Any) -> Times:
    later_tokens = np.array([each.reply_length for each in trace.requests]) - 1
    each_s = (np.array(total_s) - ttft_s)[later_tokens > 0] / later_tokens[later_tokens > 0]
    p50_s, p95_s = np.nanpercentile(ttft_s, [50, 95]).tolist()
    return Times(p50_s, p95_s, float(np.nanmedian(each_s)))


def _rows(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def _model(name: str, gpus: int = 1) -> Any:
    return adapter.module("shapes.model").load_shape(str(_SHAPES / f"{name}.json"), gpus)


def measured_runs(name: str) -> list[Measured]:
    adapter.module("serving.scenario")
    if not os.environ.get("KVCACHE_MEASURED"):
        raise NotImplementedError("KVCACHE_MEASURED is not set")
    # asv runs each benchmark in a scratch folder, so a relative path starts at the checkout.
    folder = adapter.ROOT / os.environ["KVCACHE_MEASURED"]
    return list(_h100(folder / "h100")) if name == "h100" else [_one_run(folder, name)]


def _h100(folder: Path) -> Iterator[Measured]:
    for row in _rows(folder / "runs.csv"):
        if policy := {"on": "paged-lru", "off": "none"}.get(row["config"]):
            trace = adapter.read_trace(str(folder / f"rate-{row['rate']}.jsonl.gz"))
            times = Times(
                *(float(row[f"{each}_ms"]) / 1000 for each in ("ttft_p50", "ttft_p95", "tpot_p50"))
            )
            name = f"cache {row['config']}, {row['rate']} a second"
            yield Measured(
                name,
                "h100",
                1,
                _model("qwen3-8b"),
                trace,
                policy,
                kv_tokens=388_912,
                step_tokens=8192,
                max_requests=1024,
                inside_engine=False,
                times=times,
            )


def _one_run(folder: Path, name: str) -> Measured:
    if name == "t4":
        log, results, model, suffix = "t4/trace", "t4/requests", "qwen3-4b", "_concurrent_s"
    elif name == "rtxpro6000 x2":
        log, results, model, suffix = (
            "sharegpt/qwen",
            "sharegpt/rtxpro6000x2-qwen3-32b",
            "qwen3-32b",
            "_s",
        )
    else:
        log, results, model, suffix = (
            "sharegpt/llama",
            f"sharegpt/{name}-llama-8b",
            "llama-8b",
            "_s",
        )
    trace, rows = (
        adapter.read_trace(str(folder / f"{log}.jsonl.gz")),
        _rows(folder / f"{results}.csv"),
    )
    ttft_s, total_s = (
        [float(row[column + suffix]) for row in rows] for column in ("ttft", "total")
    )
    gpu, _, pair = name.partition(" ")
    return Measured(
        name,
        gpu,
        2 if pair else 1,
        _model(model, 2 if pair else 1),
        trace,
        "paged-lru",
        kv_tokens={"t4": 8176, "rtx4090": 41_392}.get(gpu),
        step_tokens=2048,
        max_requests=128 if gpu == "rtxpro6000" else 256,
        inside_engine=gpu != "t4",
        times=times_of(trace, ttft_s, total_s),
    )


def datasheet_profile(run: Measured, constants: Any = None) -> Any:
    sheet = adapter.module("serving.datasheet")
    gpu = adapter.module("serving.gpus").find_gpu(run.gpu)
    profile = sheet.profile_of(run.model, gpu, constants or sheet.FITTED)
    return replace(profile, request_s=0, prompt_token_s=0) if run.inside_engine else profile


def predicted(run: Measured, profile: Any, slowdown: float = 1) -> Times:
    scenarios = adapter.module("serving.scenario")
    limits = adapter.module("serving.engine").Limits(run.step_tokens, run.max_requests)
    if run.kv_tokens:
        pool_bytes = run.kv_tokens * run.model.kv.bytes_per_token
    else:
        gpu = adapter.module("serving.gpus").find_gpu(run.gpu)
        pool_bytes = adapter.module("serving.datasheet").pool_bytes(run.model, gpu, limits)
    deployment = scenarios.Deployment(profile, run.model.kv, pool_bytes, limits)
    served = scenarios.serve(run.trace, deployment, scenarios.Scenario(run.policy), slowdown).served
    return times_of(run.trace, served.ttft_s, served.total_s)


def mean_error(runs: list[Measured], predictions: list[Times], measure: str) -> float:
    """Of the absolute differences, each as a share of what was measured."""
    pairs = zip(runs, predictions, strict=True)
    return float(
        np.mean(
            [abs(getattr(own, measure) / getattr(run.times, measure) - 1) for run, own in pairs]
        )
    )
