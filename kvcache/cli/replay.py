"""`kvcache replay`."""

import csv
import gc
import json
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from kvcache.cli.flags import POLICIES_HELP, at_least, list_of, size_bytes
from kvcache.cli.inputs import find_trace
from kvcache.cli.terminal import print_table, progress, say
from kvcache.errors import InputError
from kvcache.files import write_whole
from kvcache.measure.replay import OPTIMAL, Replay
from kvcache.models.sizing import KV_DTYPE_BYTES, KvSize, kv_size
from kvcache.policies.paged import PagedPolicy
from kvcache.policies.registry import POLICIES, find_policy
from kvcache.units import format_size, printable

_GOAL_SHARE = 0.9
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def add_flags(replay: ArgumentParser) -> None:
    add = replay.add_argument
    add("traces", nargs="+", metavar="TRACE", help="files, folders, - or a workload's name")
    add("--bytes-per-token", type=size_bytes, metavar="N", help="KV bytes for one token")
    add("--model", help="a Hugging Face name, a folder or a config.json: its size and tokenizer")
    add("--kv-dtype", choices=list(KV_DTYPE_BYTES), help="with --model (the config's)")
    add("--budgets", type=list_of(size_bytes), help="(powers of two, up to the working set)")
    add("--policies", type=list_of(str), help=f"{POLICIES_HELP} (the paged ones, and optimal)")
    add("--block-size", type=at_least(1), help="tokens in a block, if the file does not tell")
    add("--stride", type=at_least(1), help="tokens in a page, for traces of tokens or text (16)")
    add("--warmup", type=float, default=0.0, help="the share of requests not counted (0)")
    add("--requests", type=at_least(1), help="the first N; for a workload, how many (2000)")
    add("--seed", type=at_least(0), default=7, help="for a workload (7)")
    add("--jobs", type=at_least(1), help="processes for a long sweep (all cores)")
    add("--plot", type=Path, metavar="FILE", help="also draw the curves: .png, .svg or .pdf")
    add = replay.add_mutually_exclusive_group().add_argument
    add("--json", action="store_true", help="print JSON")
    add("--csv", action="store_true", help="print CSV")


def main(arguments: Namespace) -> int:
    paged = [name for name, kind in POLICIES.items() if issubclass(kind, PagedPolicy)]
    policies = arguments.policies or [*paged, OPTIMAL]
    _check_flags(arguments, policies)
    size = _kv_size(arguments)
    replay = _load(arguments, size.bytes_per_token)
    jobs = [
        (policy, budget_bytes)
        for policy in policies
        for budget_bytes in sorted(arguments.budgets or replay.default_budgets())
    ]
    with progress("Replaying", len(jobs)) as advance:
        hit_tokens = replay.hit_tokens(jobs, arguments.jobs, advance)
    answer = _answer(replay, size, hit_tokens)
    if arguments.json:
        print(json.dumps(answer, indent=1))
    elif arguments.csv:
        _print_csv(answer)
    else:
        _print_summary(answer)
    if arguments.plot:
        _draw(answer, arguments.plot)
    return 0


def _check_flags(arguments: Namespace, policies: list[str]) -> None:
    """Before the trace is read, which can take a while."""
    for policy in policies:
        if policy != OPTIMAL:
            find_policy(policy)
    if plot := arguments.plot:
        if plot.suffix.lower() not in _PLOT_SUFFIXES:
            raise InputError(f"--plot {plot} must end in one of {', '.join(_PLOT_SUFFIXES)}")
        if not plot.parent.is_dir():
            raise InputError(f"--plot {plot}: there is no folder {plot.parent}")


def _kv_size(arguments: Namespace) -> KvSize:
    if arguments.bytes_per_token is not None:
        if arguments.kv_dtype:
            raise InputError("--kv-dtype has no effect beside --bytes-per-token")
        return KvSize(arguments.bytes_per_token, "as given")
    if arguments.model:
        return kv_size(arguments.model, arguments.kv_dtype)
    raise InputError("give --bytes-per-token or --model, so that budgets can be counted in bytes")


def _load(arguments: Namespace, bytes_per_token: int) -> Replay:
    gc.disable()  # all that is made here stays, so collections would only cost time
    try:
        with progress("Reading", 2) as advance:
            trace = find_trace(arguments.traces, arguments, arguments.seed, default_count=2000)
            if trace.block_size and arguments.stride:
                raise InputError("--stride is for tokens or text: here a page is one block")
            advance()
            return Replay(trace, bytes_per_token, arguments.stride or 16, arguments.warmup)
    finally:
        gc.freeze()
        gc.enable()


def _answer(replay: Replay, size: KvSize, hit_tokens: dict[tuple[str, int], int]) -> dict[str, Any]:
    trace, reuse = replay.trace, replay.reuse
    goal_tokens = _GOAL_SHARE * reuse.ceiling_tokens
    reaching = {
        policy: min(
            (job[1] for job, hit in hit_tokens.items() if job[0] == policy and hit >= goal_tokens),
            default=None,
        )
        for policy, _ in hit_tokens
    }
    reaching["paged-lru"] = reuse.lru_pages_for(goal_tokens) * replay.page_bytes
    return {
        "trace": trace.name,
        "format": trace.format,
        "notes": list(trace.notes),
        "requests": len(trace.requests),
        "warmup_requests": replay.warmup_requests,
        "scopes": len({request.scope for request in trace.requests}),
        "block_size": reuse.page_tokens,
        "bytes_per_token": size.bytes_per_token,
        "bytes_per_token_from": size.derivation,
        "working_set_bytes": replay.working_set_bytes,
        "ceiling": reuse.ceiling_tokens / reuse.total_tokens,
        "budget_bytes_for_90_percent_of_ceiling": reaching,
        "results": [
            {
                "policy": policy,
                "budget_bytes": budget_bytes,
                "hit_tokens": tokens,
                "total_tokens": reuse.total_tokens,
                "hit_rate": tokens / reuse.total_tokens,
            }
            for (policy, budget_bytes), tokens in hit_tokens.items()
        ],
    }


def _curves(answer: dict[str, Any]) -> dict[str, list[tuple[int, float]]]:
    curves: dict[str, list[tuple[int, float]]] = {}
    for row in answer["results"]:
        curves.setdefault(row["policy"], []).append((row["budget_bytes"], row["hit_rate"]))
    return curves


def _print_csv(answer: dict[str, Any]) -> None:
    writer = csv.DictWriter(sys.stdout, [*answer["results"][0], "ceiling"], lineterminator="\n")
    writer.writeheader()
    for row in answer["results"]:
        policy = printable(row["policy"])
        if policy.startswith(("=", "+", "-", "@")):  # a spreadsheet would run it as a formula
            policy = f"'{policy}"
        writer.writerow({**row, "policy": policy, "ceiling": answer["ceiling"]})
    for note in answer["notes"]:
        print(printable(note), file=sys.stderr)


def _print_summary(answer: dict[str, Any]) -> None:
    warmup = answer["warmup_requests"]
    say(
        f"Trace        {answer['trace']} ({answer['format']})",
        f"Requests     {answer['requests']:,}"
        + (f", the first {warmup:,} not counted" if warmup else ""),
        f"Block size   {answer['block_size']:,} tokens",
        f"Scopes       {answer['scopes']:,}",
        f"KV a token   {answer['bytes_per_token']:,} bytes: {answer['bytes_per_token_from']}",
        f"Working set  {format_size(answer['working_set_bytes'])}",
        *answer["notes"],
        "",
        "Token hit rate, which is work saved and not time saved:",
    )
    curves = _curves(answer)
    rows = [
        [format_size(row[0][0]), *(f"{rate:.2%}" for _, rate in row), f"{answer['ceiling']:.2%}"]
        for row in zip(*curves.values(), strict=True)
    ]
    print_table(["budget", *curves, "ceiling"], rows, text_columns=set())
    if not answer["ceiling"]:
        say("", "No request reuses a page, so no budget helps.")
        return
    say("", f"The budget that reaches 90% of the ceiling ({_GOAL_SHARE * answer['ceiling']:.2%}):")
    for policy, budget_bytes in answer["budget_bytes_for_90_percent_of_ceiling"].items():
        if budget_bytes is None:
            say(f"  {policy}: none of those above")
        else:
            how = "the least that does" if policy == "paged-lru" else "the least of those above"
            say(f"  {policy}: {format_size(budget_bytes)}, {how}")


def _draw(answer: dict[str, Any], path: Path) -> None:
    from kvcache.report import plots

    figure = plots.hit_rate_curves(_curves(answer), answer["ceiling"], answer["trace"])
    write_whole(path, plots.render(figure, path.suffix[1:].lower()))
