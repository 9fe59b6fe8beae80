"""`kvcache run`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from kvcache.archive.format import prompts_digest
from kvcache.archive.provenance import provenance
from kvcache.archive.write import require_new, staged, write_archive
from kvcache.cli.flags import POLICIES_HELP, at_least, list_of, size_bytes
from kvcache.cli.inputs import find_trace, is_generated
from kvcache.cli.report import report
from kvcache.cli.terminal import progress, say
from kvcache.errors import InputError
from kvcache.measure.protocol import Protocol, Runner
from kvcache.measure.working_set import working_set_tokens
from kvcache.models.decoder import Decoder
from kvcache.models.model import Model
from kvcache.policies.registry import DEFAULT_POLICY, describe_policy
from kvcache.tokens import encode
from kvcache.traces.reference import REFERENCE_TRACES
from kvcache.traces.shorten import as_prompts
from kvcache.traces.trace import Trace

Traces = dict[tuple[int, str], Trace]  # by seed and name

_REFERENCE_BUDGETS = [8192, 12288, 16384]
_MAX_DECODER_WEIGHTS = 2**28


@dataclass(frozen=True)
class _Defaults:
    seeds: list[int]
    traces: list[str]
    policies: list[str]
    workload_requests: int
    threads: int | None


_FOR_DECODER = _Defaults([7, 11, 23], list(REFERENCE_TRACES), ["all", "longest"], 150, 1)
_FOR_PRETRAINED = _Defaults([7], ["agent"], [DEFAULT_POLICY], 16, None)


@dataclass(frozen=True)
class _Subject:
    new_model: Callable[[int], Model]
    tolerance: float
    max_tokens: int | None
    description: dict[str, Any]  # what the audit and the report need to know


def add_flags(run: ArgumentParser) -> None:
    run.description = "With no other flag than --out, this runs the reference experiment."
    add = run.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="a new folder for the results")
    add("--seeds", type=list_of(at_least(0)), help="for weights and workloads (7,11,23)")
    add("--budgets", type=list_of(size_bytes), help="(8KiB,12KiB,16KiB, or from the working set)")
    add("--traces", type=list_of(str), help="reference traces, workloads, files or folders")
    add("--policies", type=list_of(str), help=f"{POLICIES_HELP}; none always runs")
    add("--repeats", type=at_least(1), default=5, help="timed rounds (5)")
    add("--stride", type=at_least(1), default=4, help="tokens between boundaries (4)")
    add("--threads", type=at_least(1), help="for matrix products (1; all with --model)")

    add = run.add_argument_group("the NumPy decoder").add_argument
    add("--dim", type=at_least(1), help="its width (16)")
    add("--layers", type=at_least(1), help="its depth (2)")
    add("--vocab", type=at_least(1), help="its vocabulary (32, or what the traces need)")

    add = run.add_argument_group("a pretrained model, with kvcache[pretrained]").add_argument
    add("--model", help="a Hugging Face name, a folder, or a config.json for random weights")
    add("--device", help="cpu or cuda (cpu)")
    add("--dtype", choices=["float32", "float16", "bfloat16"], help="(float32; bfloat16 on cuda)")

    add = run.add_argument_group("reading and shortening a trace").add_argument
    add("--requests", type=at_least(1), help="the first N; for a workload, how many to make")
    add("--max-tokens", type=at_least(1), help="cut each prompt to this length")
    add("--block-size", type=at_least(1), help="tokens in a block, if the file does not tell")
    add("--tokens-per-block", type=at_least(4), help="shrink each block to this many tokens")


def main(arguments: Namespace) -> int:
    require_new(arguments.out)
    for flag in ("dim", "layers", "vocab") if arguments.model else ("device", "dtype"):
        if getattr(arguments, flag):
            raise InputError(
                f"--{flag} is for a run {'without' if arguments.model else 'with'} --model"
            )
    defaults = _FOR_PRETRAINED if arguments.model else _FOR_DECODER
    seeds, names = arguments.seeds or defaults.seeds, arguments.traces or defaults.traces
    stride = arguments.stride
    chosen = dict.fromkeys(["none", *(arguments.policies or defaults.policies)])
    policies = {name: describe_policy(name) for name in chosen}
    traces = _load_traces(arguments, seeds, names, defaults.workload_requests)
    subject = _pretrained(arguments, traces) if arguments.model else _decoder(arguments, traces)
    model = subject.new_model(seeds[0])
    _check_prompts(traces, model.vocab, subject.max_tokens)
    budgets = arguments.budgets or _default_budgets(arguments, traces, stride, model)
    protocol = Protocol(
        seeds, budgets, names, list(policies), arguments.repeats, stride, subject.tolerance
    )

    runner = Runner(protocol, subject.new_model, traces)
    prompts, summaries = _list_prompts(traces)
    with staged(arguments.out) as folder, threadpool_limits(arguments.threads or defaults.threads):
        manifest = {
            "protocol": asdict(protocol),
            "model": {**subject.description, "bytes_per_token": model.bytes_per_token},
            "policies": policies,
            "prompts": summaries,
            **provenance(),
        }
        with progress("Measuring", runner.steps) as advance:
            measured = runner.run(advance)
        results = {
            "prompts": prompts,
            "traces": measured.traces,
            "configurations": measured.configurations,
        }
        write_archive(folder, manifest, results, measured.arrays)
    requests = sum(len(trace["requests"]) for trace in measured.traces)
    say(
        f"{len(measured.traces):,} traces, {requests:,} requests and "
        f"{len(measured.arrays):,} arrays, on {subject.description['name']}.",
        *dict.fromkeys(
            f"{name}: {note}" for (_, name), each in traces.items() for note in each.notes
        ),
    )
    return report(arguments.out)


def _load_traces(arguments: Namespace, seeds: list[int], names: list[str], count: int) -> Traces:
    traces: Traces = {}
    for name in names:
        for seed in seeds:
            if seed == seeds[0] or is_generated(name):
                found = find_trace([name], arguments, seed, count)
                trace = as_prompts(found, arguments.max_tokens, arguments.tokens_per_block)
            traces[seed, name] = trace
    return traces


def _decoder(arguments: Namespace, traces: Traces) -> _Subject:
    dim, layers = arguments.dim or 16, arguments.layers or 2
    largest = max(np.max(each.tokens) for trace in traces.values() for each in trace.requests)
    vocab = arguments.vocab or max(32, int(largest) + 1)
    if (vocab + 3 * layers * dim) * dim > _MAX_DECODER_WEIGHTS:
        raise InputError(
            f"a decoder of width {dim}, {layers} layers and a vocabulary of {vocab:,} "
            f"is past the limit of {_MAX_DECODER_WEIGHTS:,} weights"
        )
    description = {
        "name": f"the NumPy decoder (width {dim}, {layers} layers, vocabulary {vocab})",
        "rows_per_token": 3 * layers,
        "padded_lengths": [],
    }
    tolerance = Decoder(0, dim, layers, 1).tolerance
    return _Subject(lambda seed: Decoder(seed, dim, layers, vocab), tolerance, None, description)


def _pretrained(arguments: Namespace, traces: Traces) -> _Subject:
    from kvcache.pretrained import PretrainedModel

    device = arguments.device or "cpu"
    dtype = arguments.dtype or ("bfloat16" if device.startswith("cuda") else "float32")
    model = PretrainedModel(arguments.model, device, dtype)
    model.reserve(min(model.max_tokens, max(max(each.lengths) for each in traces.values())))
    description = {
        "name": model.description,
        "identity": model.identity,
        "rows_per_token": 3 * model.layers,
        "padded_lengths": list(model.padded_lengths),
    }
    # Loading takes long and the model never changes, so every trace uses this one.
    return _Subject(lambda _: model, model.tolerance, model.max_tokens, description)


def _check_prompts(traces: Traces, vocab: int, max_tokens: int | None) -> None:
    for (_, name), trace in traces.items():
        for number, request in enumerate(trace.requests, 1):
            tokens = request.tokens
            try:
                encode(tokens, vocab)
            except InputError as error:
                raise InputError(f"{name}, request {number}: {error}") from None
            if max_tokens and len(tokens) > max_tokens:
                raise InputError(
                    f"{name}, request {number}: {len(tokens):,} tokens are past the model's "
                    f"limit of {max_tokens:,}; cut prompts with --max-tokens"
                )


def _default_budgets(arguments: Namespace, traces: Traces, stride: int, model: Model) -> list[int]:
    """The reference's budgets for its own setting. Otherwise a tight one and an ample one."""
    resized = arguments.model or arguments.dim or arguments.layers
    if not resized and all(name in REFERENCE_TRACES for _, name in traces):
        return _REFERENCE_BUDGETS
    needed_bytes = model.bytes_per_token * max(
        working_set_tokens(trace.requests, "paged-lru", stride) for trace in traces.values()
    )
    ample_bytes = 1 << max(needed_bytes, 8).bit_length()
    return [ample_bytes // 8, ample_bytes]


def _list_prompts(traces: Traces) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The prompts for the results, and what the manifest says of them."""
    prompts, summaries = [], []
    for (seed, name), trace in traces.items():
        requests = [
            {"scope": request.scope, "tokens": np.asarray(request.tokens).tolist()}
            for request in trace.requests
        ]
        prompts.append({"seed": seed, "trace": name, "requests": requests})
        summaries.append(
            {
                "seed": seed,
                "trace": name,
                "format": trace.format,
                "notes": list(trace.notes),
                "requests": len(requests),
                "sha256": prompts_digest(requests),
            }
        )
    return prompts, summaries
