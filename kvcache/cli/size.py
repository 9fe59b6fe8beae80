"""`kvcache size`."""

from argparse import ArgumentParser, Namespace

from kvcache.cli.flags import add_model_flags, add_shared, flags_for
from kvcache.cli.terminal import print_json, say
from kvcache.commands.size import size_model
from kvcache.units import format_size


def add_flags(parser: ArgumentParser) -> None:
    add_model_flags(parser, positional=True)
    parser.add_argument("--gpu", metavar="NAME", help="also say how many tokens fit, as on h100")
    add_shared(parser.add_argument, "--json")


def main(arguments: Namespace) -> int:
    size = size_model(**flags_for(size_model, arguments))
    if arguments.json:
        print_json(size)
        return 0
    say(
        f"Model        {size.model} ({size.family})",
        f"KV a token   {size.bytes_per_token:,} bytes ({format_size(size.bytes_per_token)})"
        + (f", summed over {size.tp} GPUs" if size.tp > 1 else ""),
        f"             = {size.bytes_per_token_from}",
    )
    if size.checkpoint_bytes:
        say(
            f"Checkpoint   {size.checkpoint_bytes:,} bytes ({format_size(size.checkpoint_bytes)})",
            f"             = {size.checkpoint_bytes_from}",
            "             A hit needs one of these, besides the KV of its tokens.",
        )
    say(f"Page         {size.page_tokens:,} tokens")
    if size.weights_bytes:
        say(
            f"Weights      {format_size(size.weights_bytes)}",
            f"KV pool      about {size.kv_tokens:,} tokens on {size.tp} × {size.gpu}",
            "             = 90% of the memory, less the weights and the engine's workspace",
        )
    return 0
