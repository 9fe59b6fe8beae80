"""`kvcache run`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from kvcache.cli.flags import POLICIES_HELP, at_least, flags_for, list_of, size_bytes
from kvcache.cli.reading import add_reading_flags, reading_of
from kvcache.cli.report import print_report
from kvcache.cli.terminal import progress, say
from kvcache.commands.run import run_experiment


def add_flags(run: ArgumentParser) -> None:
    run.description = "With no other flag than --out, this runs the reference experiment."
    add = run.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="a new folder for the results")
    add(
        "--seeds",
        type=list_of(at_least(0)),
        help="seeds for the weights and the workloads (default: 7,11,23)",
    )
    add(
        "--budgets",
        type=list_of(size_bytes),
        help="sizes of the cache (default: 8KiB,12KiB,16KiB, or chosen to suit the trace)",
    )
    add("--traces", type=list_of(str), help="reference traces, workloads, files or folders")
    add("--policies", type=list_of(str), help=f"{POLICIES_HELP}; none always runs")
    add("--repeats", type=at_least(1), default=5, help="timed rounds (default: 5)")
    add("--stride", type=at_least(1), default=4, help="tokens in a page (default: 4)")
    add(
        "--threads",
        type=at_least(1),
        help="threads for matrix products (default: 1, or all with --model)",
    )

    add = run.add_argument_group("the NumPy decoder").add_argument
    add("--dim", type=at_least(1), help="its width (default: 16)")
    add("--layers", type=at_least(1), help="its depth (default: 2)")
    add("--vocab", type=at_least(1), help="its vocabulary (default: 32, or what the traces need)")

    add = run.add_argument_group("a pretrained model, with kvcache[pretrained]").add_argument
    add("--model", help="a Hugging Face name, a folder, or a config.json for random weights")
    add("--device", help="cpu or cuda (default: cpu)")
    add(
        "--dtype",
        choices=["float32", "float16", "bfloat16"],
        help="of weights and KV (default: float32, or bfloat16 on cuda)",
    )

    add = run.add_argument_group("shortening a trace").add_argument
    add("--max-tokens", type=at_least(1), help="cut each prompt to this length")
    add("--tokens-per-block", type=at_least(4), help="shrink each block to this many tokens")
    add_reading_flags(run)


def main(arguments: Namespace) -> int:
    flags = flags_for(run_experiment, arguments)
    report = run_experiment(**flags, reading=reading_of(arguments), progress=progress)
    manifest = report.manifest
    arrays = 2 * report.timed_requests // manifest.protocol.repeats
    say(
        f"{report.timed_traces:,} traces, {report.timed_requests:,} requests and "
        f"{arrays:,} arrays, on {manifest.model.name}.",
        *dict.fromkeys(f"{each.trace}: {note}" for each in manifest.prompts for note in each.notes),
    )
    return print_report(report)
