"""`kvcache calibrate`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from kvcache.cli.flags import add_server_flags, at_least, flags_for
from kvcache.cli.terminal import announce, print_json, progress, say
from kvcache.commands.calibrate import calibrate_server
from kvcache.units import format_seconds


def add_flags(parser: ArgumentParser) -> None:
    parser.description = "Probe an idle server, and write the profile that simulate takes."
    add_server_flags(parser, timeout_s=120)
    add = parser.add_argument
    add("--out", type=Path, metavar="FILE", required=True, help="a new JSON file")
    add(
        "--kv-tokens",
        type=at_least(1),
        metavar="N",
        help="tokens in the KV pool (default: what the server reports)",
    )
    add(
        "--step-tokens",
        type=at_least(1),
        metavar="N",
        help="most tokens in a step (default: reported by the server, or fitted)",
    )
    add(
        "--max-requests",
        type=at_least(1),
        metavar="N",
        help="most requests in a step (default: reported, or fitted)",
    )


def main(arguments: Namespace) -> int:
    found = calibrate_server(
        **flags_for(calibrate_server, arguments), announce=announce, progress=progress
    )
    if arguments.json:
        print_json(found)
        return 0
    profile = found.profile
    pool = f"{profile.kv_tokens:,} tokens" if profile.kv_tokens else "unknown"
    say(
        f"One decode step  {format_seconds(profile.linear_s(1) + profile.chunk_s)}",
        f"Prefill          {1 / profile.token_s:,.0f} tokens a second, before attention",
        f"Each request     {format_seconds(profile.request_s)} outside the engine",
        f"Each step        has at most {profile.step_tokens:,} tokens, for a batch of up to "
        f"{profile.max_requests:,}",
        f"KV pool          {pool}, in pages of {profile.page_tokens or 'unknown size'}",
        "",
        *found.notes,
        f"The profile was fitted to {found.fitted_probes} probes. On {found.held_out_probes} "
        f"others, its mean error is {found.ttft_error:.1%} in TTFT and "
        f"{found.total_time_error:.1%} in total time.",
        f"Eight in ten of those errors are within {profile.error:.1%}, and simulate's ranges "
        "use that.",
        f"This took {found.elapsed_s:.0f} s. Next, run: kvcache simulate LOG --profile "
        f"{arguments.out}",
    )
    return 0
