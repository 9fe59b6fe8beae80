"""Every flag of the command line."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvcache.errors import InputError
from kvcache.models.sizing import KV_DTYPE_BYTES
from kvcache.text import parse_size

_POLICIES_HELP = "names, or file.py:Class for your own"


def _at_least(minimum: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not text.strip().isdecimal() or not minimum <= int(text) < 2**40:
            raise ArgumentTypeError(f"expected a whole number of at least {minimum}, not {text!r}")
        return int(text)

    return convert


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except InputError as error:
        raise ArgumentTypeError(str(error)) from None


def _list_of(convert: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    def split(text: str) -> list[Any]:
        parts = [part.strip() for part in text.split(",")]
        if not all(parts):
            raise ArgumentTypeError(f"the list {text!r} has an empty item")
        return list(dict.fromkeys(map(convert, parts)))

    return split


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="kvcache",
        description="Does a prefix KV cache make LLM requests wait less?",
        epilog="Lists are comma-separated. Sizes are bytes, or take a unit, as in 16KiB.",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    _add_run(commands.add_parser("run", help="time policies against recomputation, with evidence"))
    audit = commands.add_parser("audit", help="check a run independently")
    audit.add_argument("folder", type=Path, metavar="DIR")
    audit.add_argument("--source", type=Path, help="a checkout of the commit that made the run")
    report = commands.add_parser("report", help="write a run's report.html")
    report.add_argument("folder", type=Path, metavar="DIR")
    _add_replay(commands.add_parser("replay", help="hit rate against budget, for a request log"))
    return parser


def _add_run(run: ArgumentParser) -> None:
    run.description = "With no other flag than --out, this runs the reference experiment."
    add = run.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="a new folder for the results")
    add("--seeds", type=_list_of(_at_least(0)), help="for weights and workloads (7,11,23)")
    add("--budgets", type=_list_of(_size), help="(8KiB,12KiB,16KiB, or from the working set)")
    add("--traces", type=_list_of(str), help="reference traces, workloads, files or folders")
    add("--policies", type=_list_of(str), help=f"{_POLICIES_HELP}; none always runs")
    add("--repeats", type=_at_least(1), default=5, help="timed rounds (5)")
    add("--stride", type=_at_least(1), default=4, help="tokens between boundaries (4)")
    add("--threads", type=_at_least(1), help="for matrix products (1; all with --model)")

    add = run.add_argument_group("the NumPy decoder").add_argument
    add("--dim", type=_at_least(1), help="its width (16)")
    add("--layers", type=_at_least(1), help="its depth (2)")
    add("--vocab", type=_at_least(1), help="its vocabulary (32, or what the traces need)")

    add = run.add_argument_group("a pretrained model, with kvcache[pretrained]").add_argument
    add("--model", help="a Hugging Face name, a folder, or a config.json for random weights")
    add("--device", help="cpu or cuda (cpu)")
    add("--dtype", choices=["float32", "float16", "bfloat16"], help="(float32; bfloat16 on cuda)")

    add = run.add_argument_group("reading and shortening a trace").add_argument
    add("--requests", type=_at_least(1), help="the first N; for a workload, how many to make")
    add("--max-tokens", type=_at_least(1), help="cut each prompt to this length")
    add("--block-size", type=_at_least(1), help="tokens in a block, if the file does not tell")
    add("--tokens-per-block", type=_at_least(4), help="shrink each block to this many tokens")


def _add_replay(replay: ArgumentParser) -> None:
    add = replay.add_argument
    add("traces", nargs="+", metavar="TRACE", help="files, folders, - or a workload's name")
    add("--bytes-per-token", type=_size, metavar="N", help="KV bytes for one token")
    add("--model", help="a Hugging Face name, a folder or a config.json: its size and tokenizer")
    add("--kv-dtype", choices=list(KV_DTYPE_BYTES), help="with --model (the config's)")
    add("--budgets", type=_list_of(_size), help="(powers of two, up to the working set)")
    add("--policies", type=_list_of(str), help=f"{_POLICIES_HELP} (the paged ones, and optimal)")
    add("--block-size", type=_at_least(1), help="tokens in a block, if the file does not tell")
    add("--stride", type=_at_least(1), help="tokens in a page, for traces of tokens or text (16)")
    add("--warmup", type=float, default=0.0, help="the share of requests not counted (0)")
    add("--requests", type=_at_least(1), help="the first N; for a workload, how many (2000)")
    add("--seed", type=_at_least(0), default=7, help="for a workload (7)")
    add("--jobs", type=_at_least(1), help="processes for a long sweep (all cores)")
    add("--plot", type=Path, metavar="FILE", help="also draw the curves: .png, .svg or .pdf")
    add = replay.add_mutually_exclusive_group().add_argument
    add("--json", action="store_true", help="print JSON")
    add("--csv", action="store_true", help="print CSV")
