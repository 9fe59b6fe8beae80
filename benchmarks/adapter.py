"""The suite's only way into kvcache's internals, which differ between the commits that it runs on.

Each function skips its benchmark on a commit that lacks the feature. "Released" below means the
layout of version 0.1, in which a request was a pair and a block trace had one extra id a prompt.
"""

import importlib
import runpy
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

import kvcache

ROOT = Path(__file__).resolve().parent.parent


def has_module(name: str) -> bool:
    return Path(kvcache.__file__).parent.joinpath(*name.split(".")).with_suffix(".py").exists()


def module(name: str) -> Any:
    """Import a module of kvcache. Skip if this commit lacks it; fail if it is there but broken."""
    if not has_module(name):
        raise NotImplementedError(f"this commit has no kvcache.{name}")
    return importlib.import_module(f"kvcache.{name}")


def request_maker() -> Callable[[str, Any], Any]:
    """What makes a request from a scope and tokens."""
    maker: Callable[[str, Any], Any] = module("traces.trace").Request
    return maker


def is_generated(name: str) -> bool:
    return name in module("traces.named").TRACE_NAMES


def named_trace(name: str, seed: int = 7, **size: int) -> Any:
    if not is_generated(name):
        raise NotImplementedError(f"this commit has no trace {name!r}")
    return module("traces.named").named_trace(name, seed, **size)


def endless_chat() -> Iterator[Any]:
    requests: Iterator[Any] = module("traces.workloads").chat(np.random.default_rng(7))
    return requests


def read_trace(path: str, **reading: object) -> Any:
    """`reading` has the fields of `kvcache.Reading`."""
    read = module("traces.read").read_trace
    if has_module("traces.options"):
        return read([path], kvcache.Reading(**reading))  # type: ignore[arg-type]
    if reading.keys() - {"requests"}:
        raise NotImplementedError("this commit has no settings for reading a log")
    return module("traces.shorten").first_requests(read([path]), reading.get("requests"))


def as_prompts(trace: Any, max_tokens: int | None, tokens_per_block: int) -> Any:
    return module("traces.shorten").as_prompts(trace, max_tokens, tokens_per_block)


def blocks_as_tokens(trace: Any) -> Iterator[Any]:
    """A block trace's requests, with a different int64 token for each position of each block."""
    released = hasattr(trace, "blocks")
    size = trace.blocks and trace.blocks.size_tokens if released else trace.block_size
    if not size:
        raise NotImplementedError("not a trace of blocks")
    make, offsets = request_maker(), np.arange(size)

    def as_tokens(request: Any, length: int) -> Any:
        ids = np.asarray(request.tokens, np.int64)
        # The id 0 stands for the tokens past the listed blocks.
        ids = ids if released else np.append(ids, 0)
        tokens = np.add.outer(ids % 2**32 * size, offsets).ravel()[: max(length, 1)]
        return make(request.scope, tokens)

    return map(as_tokens, trace.requests, trace.lengths)


def counting_model() -> Any:
    """One byte a token, and no arrays."""
    return module("models.counting").CountingModel(1)


def experiment(model: Any, requests: list[Any], policy: str, budget: int, stride: int) -> Any:
    return module("measure.experiment").Experiment(model, requests, policy, budget, stride)


def serve(store: Any, model: Any, requests: Any) -> Iterator[tuple[Any, int]]:
    """Each request's info, and the nanoseconds that it took."""
    served = module("measure.loop").serve(store, model, requests)
    return ((info, elapsed_ns) for _, info, elapsed_ns in served)


@cache
def _from_checkout(path: str) -> Any:
    """Every commit is timed by the same code. The gate's copy of the suite has no checkout."""
    if (own := ROOT / f"kvcache/{path}.py").exists():
        return SimpleNamespace(**runpy.run_path(str(own)))
    return module(path.replace("/", "."))


def turns() -> Any:
    return _from_checkout("measure/turns")


def pair_in_turns(
    measured: Callable[[], float], baseline: Callable[[], float], duration_s: float = 0.03
) -> Any:
    """The typical time of each, and their ratio."""
    stats = _from_checkout("stats")
    times_ns = turns().in_turns({"measured": measured, "baseline": baseline}, 5, duration_s)
    return stats.typical_pair(list(map(stats.Pair, times_ns["measured"], times_ns["baseline"])))


def ratio_in_turns(
    measured: Callable[[], float], baseline: Callable[[], float], duration_s: float = 0.03
) -> float:
    return float(pair_in_turns(measured, baseline, duration_s).ratio)


def load_early(*names: str) -> None:
    """What is loaded before asv forks is not loaded again by each of thousands of processes."""
    importlib.import_module("numpy.random")
    for name in filter(has_module, names):
        module(name)
    with suppress(NotImplementedError):
        turns(), _from_checkout("stats")


def prefix_probe(model: Any, policy: str, prefix_tokens: int, stride: int) -> Any:
    """A probe with a 32-token suffix, whose hits have been checked against recomputation."""
    probe = module("measure.probe").PrefixProbe(model, policy, prefix_tokens, 32, stride=stride)
    probe.check(model.tolerance)
    return probe


def phase_timer() -> Callable[[Any], dict[str, int]]:
    """What gives an experiment's nanoseconds in each phase."""
    timer: Callable[[Any], dict[str, int]] = module("measure.phases").phases_ns
    return timer


def pretrained_model(source: str, device: str, dtype: str) -> Any:
    return module("pretrained.model").PretrainedModel(source, device, dtype)


def recipe(model: Any, prefix: Any) -> Any:
    return module("pretrained.recipe").Recipe(model, prefix)


def hit_and_total_tokens(
    trace: Any, policy: str, bytes_per_token: int, budget_bytes: int
) -> tuple[int, int]:
    """Over the second half of the requests, prompts only, with the policy really running."""
    if not has_module("replay.sweep"):
        old = module("measure.replay").Replay(trace, bytes_per_token, warmup=0.5)
        return old.simulate(policy, budget_bytes), old.reuse.total_tokens
    shape = module("shapes.kv").KvShape(bytes_per_token)
    replay = module("replay.sweep").Replay(trace, shape, warmup=0.5, cache_replies=False)
    hits = (replay.hits if policy == "optimal" else replay.serve)(policy, budget_bytes)
    return replay.counted(hits), replay.total_tokens
