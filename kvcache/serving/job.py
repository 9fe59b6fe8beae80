"""A request on its way through an engine."""

from math import nan

from kvcache.index.interface import Lease, Prompt
from kvcache.traces.trace import Request


class Job:
    __slots__ = (
        "arrival_s",
        "cached_tokens",
        "computed",
        "context_offset",
        "disk_tokens",
        "expected_hit",
        "finish_s",
        "first_token_s",
        "generated",
        "host_tokens",
        "known",
        "last_step",
        "lease",
        "load_s",
        "number",
        "preemptions",
        "prompt",
        "reply_length",
        "request",
        "start_s",
    )

    lease: Lease
    computed: int  # tokens whose KV it has, or that a step in flight is computing
    context_offset: int  # while it decodes, its context in a step is this plus the step's number

    def __init__(self, number: int, request: Request, prompt: Prompt, arrival_s: float) -> None:
        self.number, self.request, self.prompt, self.arrival_s = number, request, prompt, arrival_s
        self.reply_length = request.reply_length or 1
        self.known = request.length  # tokens to prefill: after a preemption, its output too
        self.generated = self.preemptions = self.last_step = self.expected_hit = 0
        # Cached tokens are those of its first admission, and include what the tiers gave.
        self.cached_tokens = self.host_tokens = self.disk_tokens = 0
        self.start_s = self.first_token_s = self.finish_s = nan
        self.load_s = 0.0
