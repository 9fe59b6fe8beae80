"""`kvcache simulate`."""

from argparse import ArgumentParser, Namespace

from kvcache.cli.flags import (
    POLICIES_HELP,
    add_shared,
    add_sweep_flags,
    at_least,
    flags_for,
    list_of,
    rate_bytes,
    seconds,
)
from kvcache.cli.reading import add_reading_flags, reading_of
from kvcache.cli.terminal import print_json, print_table, progress, say
from kvcache.commands.simulate import simulate_log
from kvcache.report import sentences
from kvcache.serving.compare import compare
from kvcache.serving.results import Prediction, Simulation
from kvcache.serving.routers import ROUTERS
from kvcache.serving.setup import Hardware
from kvcache.traces.groups import group_name

_GROUPS_SHOWN = 10


def add_flags(parser: ArgumentParser) -> None:
    parser.description = (
        "Predict how long a log's requests wait in an engine like vLLM, with the cache and without."
    )
    add = parser.add_argument
    add_shared(add, "logs")
    add(
        "--target",
        metavar="p99=2s",
        help="find the most load and the fewest replicas that meet this TTFT",
    )
    add_shared(add, "--json")
    add_sweep_flags(parser)

    add = parser.add_argument_group("a replica: --model and --gpu, or --profile").add_argument
    add("--model", help="a Hugging Face name, a folder or a config.json")
    add_shared(add, "--gpu")
    add("--tp", type=at_least(1), default=1, metavar="N", help="GPUs in a replica (default: 1)")
    add_shared(add, "--profile", "--kv-tokens")
    add(
        "--step-tokens",
        type=at_least(1),
        metavar="N",
        help="most tokens in a step (default: as in vLLM)",
    )
    add(
        "--max-requests",
        type=at_least(1),
        metavar="N",
        help="most requests in a step (default: as in vLLM)",
    )
    add_shared(add, "--stride")

    add = parser.add_argument_group(
        "axes: every combination runs, and the first values stand for today"
    ).add_argument
    add(
        "--policies",
        type=list_of(str),
        help=f"{POLICIES_HELP}; none always runs (default: paged-lru)",
    )
    add(
        "--replicas",
        type=list_of(at_least(1)),
        metavar="1,4",
        help="copies of the server (default: 1)",
    )
    add("--routers", type=list_of(str), help=f"{', '.join(ROUTERS)}, or file.py:Class")
    add(
        "--host-cache",
        type=list_of(str),
        metavar="0,512GB",
        help="host memory for each replica (default: 0)",
    )
    add(
        "--disk-cache",
        type=list_of(str),
        metavar="0,4TB",
        help="disk for each replica (default: 0)",
    )
    add(
        "--kv-dtype",
        type=list_of(str),
        metavar="auto,fp8",
        help="types of the KV (default: auto, which is 16 bits unless the checkpoint says 8)",
    )
    add(
        "--speed",
        type=list_of(float),
        metavar="1,2",
        help="how many times as fast as the log's clock (default: 1)",
    )
    add(
        "--concurrency",
        type=list_of(at_least(1)),
        metavar="N",
        help="clients that each wait for a reply, in place of the clock",
    )

    add = parser.add_argument_group("what a log may lack").add_argument
    add_shared(add, "--rate", "--reply-tokens")

    add = parser.add_argument_group("tiers").add_argument
    add(
        "--host-link",
        type=rate_bytes,
        metavar="25GB/s",
        help=(
            "the speed of a load from the host (default: three quarters of the GPUs' links to "
            "the host)"
        ),
    )
    add(
        "--disk-link",
        type=rate_bytes,
        metavar="3GB/s",
        help="the speed of a load from disk (default: 3GB/s)",
    )
    for tier in ("host", "disk"):
        latency_s = getattr(Hardware, f"{tier}_latency_s")
        add(
            f"--{tier}-latency",
            type=seconds,
            dest=f"{tier}_latency_s",
            default=latency_s,
            metavar="TIME",
            help=f"the fixed time of each load (default: {latency_s * 1000:g}ms)",
        )
        add(
            f"--{tier}-policy",
            default=Hardware.host_policy,
            metavar="POLICY",
            help="what that tier evicts (default: paged-lru)",
        )
    add_reading_flags(parser)


def main(arguments: Namespace) -> int:
    simulation = simulate_log(
        hardware=Hardware(**flags_for(Hardware, arguments)),
        **flags_for(simulate_log, arguments),
        reading=reading_of(arguments),
        progress=progress,
    )
    (print_json if arguments.json else _print_summary)(simulation)
    if arguments.out and not arguments.json:
        say("", f"See {arguments.out / 'report.html'}")
    return 0


def _print_summary(simulation: Simulation) -> None:
    rate = f", {simulation.requests_per_s:,.3g} a second" if simulation.requests_per_s else ""
    say(
        f"Trace        {simulation.trace} ({simulation.format})",
        f"Requests     {simulation.requests:,}{rate}",
        f"Replica      {simulation.deployment}",
        f"Today        {sentences.today_in_words(simulation)}",
        "",
        "Predicted time to first token (TTFT), with its range:",
    )
    names, results, time = (
        sentences.labels(simulation),
        simulation.results,
        sentences.time_with_range,
    )
    tiers = any(each.host_cache_bytes or each.disk_cache_bytes for each in results)

    def hits(row: Prediction) -> list[str]:
        rates = [row.hit_rate, *([row.host_hit_rate, row.disk_hit_rate] if tiers else [])]
        return [f"{each:.1%}" for each in rates]

    def wait(row: Prediction) -> list[str]:
        parts_s = [row.queue_mean_s, *([row.load_mean_s] if tiers else []), row.prefill_mean_s]
        return [f"{each / row.ttft_mean_s:.0%}" for each in parts_s]

    print_table(
        ["scenario", "hit rate", *(["of host", "of disk"] if tiers else []), "p50", "p90", "p99"],
        (
            [names[row.scenario], *hits(row), *(time(row, f"ttft_p{at}_s") for at in (50, 90, 99))]
            for row in results
        ),
        text_columns={0},
    )
    say("", "Predicted whole replies, throughput, and the share of TTFT that each part takes:")
    print_table(
        [
            "scenario",
            "total p50",
            "each token",
            "requests/s",
            "preempted",
            "queue",
            *(["load"] if tiers else []),
            "prefill",
        ],
        (
            [
                names[row.scenario],
                time(row, "total_p50_s"),
                time(row, "output_token_p50_s"),
                f"{row.requests_per_s:,.3g}",
                f"{row.preemptions:,}",
                *wait(row),
            ]
            for row in results
        ),
        text_columns={0},
    )
    if simulation.target:
        say("", f"For a target of {simulation.target}:")
        print_table(
            ["scenario", "met", "most load", "fewest replicas"],
            (
                [
                    names[row.scenario],
                    "yes" if own.meets_target else "no",
                    sentences.most_load(row),
                    str(own.min_replicas or "none"),
                ]
                for row in results
                if (own := row.capacity)
            ),
            text_columns={0},
        )
    if groups := compare(results).today.groups:
        say("", "Today's largest groups:")
        print_table(
            ["field", "value", "requests", "hit rate"],
            (
                [
                    each.field,
                    group_name(each.value),
                    f"{each.requests:,}",
                    f"{each.hit_rate:.1%}",
                ]
                for each in groups[:_GROUPS_SHOWN]
            ),
            text_columns={0, 1},
        )
    say("", *simulation.notes, *simulation.assumptions, *sentences.caveats(simulation))
    say("", *sentences.headline(simulation), *sentences.router_lines(simulation))
