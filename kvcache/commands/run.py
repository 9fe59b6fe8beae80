"""`kvcache run`: time policies against recomputation, and keep the evidence."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

from msgspec.structs import asdict
from threadpoolctl import threadpool_limits

from kvcache.archive.format import FORMAT_VERSION, sha256
from kvcache.archive.provenance import provenance
from kvcache.archive.schema import Manifest, PolicyFacts, Protocol, Results
from kvcache.archive.write import list_prompts, write_archive
from kvcache.commands.report import RunReport, report_run
from kvcache.errors import InputError, whole_number
from kvcache.files import require_new, staged
from kvcache.measure.protocol import Runner, Seeded
from kvcache.measure.subject import decoder_subject, pretrained_subject
from kvcache.measure.working_set import working_set_tokens
from kvcache.parallel import Progress, no_progress
from kvcache.policies.registry import DEFAULT_POLICY, PAGED_POLICIES, canonical_name, find_policy
from kvcache.traces.load import is_generated, load_trace
from kvcache.traces.options import Reading
from kvcache.traces.reference import REFERENCE_TRACES
from kvcache.traces.shorten import as_prompts, check_count
from kvcache.traces.trace import Trace
from kvcache.traces.workloads import WORKLOADS
from kvcache.units import format_size

_REFERENCE_SEEDS, _REFERENCE_BUDGETS = (7, 11, 23), (8192, 12288, 16384)
_REFERENCE_POLICIES = ("all", "longest")
_MOST_DEFAULT_BYTES = 8 * 1024**3


def run_experiment(
    out: str | PathLike[str],
    *,
    seeds: Sequence[int] | None = None,
    budgets: Sequence[int] | None = None,
    traces: Sequence[str] | None = None,
    policies: Sequence[str] | None = None,
    repeats: int = 5,
    stride: int = 4,
    threads: int | None = None,
    dim: int | None = None,
    layers: int | None = None,
    vocab: int | None = None,
    model: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    max_tokens: int | None = None,
    tokens_per_block: int | None = None,
    reading: Reading | None = None,
    progress: Progress = no_progress,
) -> RunReport:
    """With only `out`, this is the reference experiment. The arguments are the flags."""
    require_new(out := Path(out))
    foreign = (
        {"dim": dim, "layers": layers, "vocab": vocab}
        if model
        else {"device": device, "dtype": dtype}
    )
    for flag in filter(foreign.get, foreign):
        raise InputError(f"--{flag} is for a run {'without' if model else 'with'} --model")
    seeds = list(dict.fromkeys(seeds or _REFERENCE_SEEDS[: 1 if model else None]))
    names = list(dict.fromkeys(traces or (["agent"] if model else REFERENCE_TRACES)))
    is_reference = not (model or dim or layers) and set(names) <= REFERENCE_TRACES.keys()
    usual = _REFERENCE_POLICIES if is_reference else [DEFAULT_POLICY] if model else PAGED_POLICIES
    facts = {canonical_name(name): _facts_of(name) for name in ["none", *(policies or usual)]}

    reading = reading or Reading()
    loaded: dict[Seeded, Trace] = {}
    for name in names:
        if name in WORKLOADS:
            check_count(name, reading.requests or 0, max_tokens)
        for seed in seeds:
            if seed == seeds[0] or is_generated(name):
                own = replace(reading, seed=seed, tokenizer=reading.tokenizer or model)
                trace = as_prompts(
                    load_trace(name, own, 16 if model else 150), max_tokens, tokens_per_block
                )
            loaded[Seeded(seed, name)] = trace
    if model:
        subject = pretrained_subject(loaded.values(), model, device or "cpu", dtype)
    else:
        subject = decoder_subject(loaded.values(), dim or 16, layers or 2, vocab)
    repeats, stride = whole_number("repeats", repeats, 1), whole_number("stride", stride, 1)
    if not budgets and not is_reference:
        budgets = _fitting_budgets(
            loaded.values(), list(facts), stride, subject.facts.bytes_per_token
        )
    budgets = list(dict.fromkeys(budgets or _REFERENCE_BUDGETS))
    protocol = Protocol(seeds, budgets, names, list(facts), repeats, stride, subject.tolerance)

    runner = Runner(protocol, subject.new_model, loaded)
    with staged(out) as folder, threadpool_limits(threads or (None if model else 1)):
        origin = provenance()
        with progress("Measuring", runner.steps) as advance:
            measured = runner.run(advance)
        prompts = [list_prompts(*name, trace) for name, trace in loaded.items()]
        results = Results(
            [listed for listed, _ in prompts], measured.traces, measured.configurations
        )
        manifest = Manifest(
            **asdict(origin),
            format_version=FORMAT_VERSION,
            protocol=protocol,
            model=subject.facts,
            policies=facts,
            prompts=[described for _, described in prompts],
            files={},
        )
        write_archive(folder, manifest, results, measured.arrays)
    return report_run(out)


def _facts_of(name: str) -> PolicyFacts:
    policy = find_policy(name)
    return PolicyFacts(policy.stores, sha256(policy.file) if policy.file else None)


def _fitting_budgets(
    traces: Collection[Trace], policies: list[str], stride: int, bytes_per_token: int
) -> list[int]:
    """An ample budget for each way of storing that runs, and an eighth of the smallest."""
    ways = {"paged-lru" if find_policy(name).stores == "pages" else name for name in policies}
    ample = {
        1
        << max(
            8,
            bytes_per_token
            * max(working_set_tokens(each.requests, way, stride) for each in traces),
        ).bit_length()
        for way in ways - {"none"} or ways
    }
    if max(ample) > _MOST_DEFAULT_BYTES:
        raise InputError(
            f"to hold all that it stores, a policy here needs up to {format_size(max(ample))}. "
            "Give --budgets that this machine can hold, or fewer --requests"
        )
    return [min(ample) // 8, *sorted(ample)]
