"""From the passes to figures, and to a verdict or the reasons for giving none."""

from collections import Counter
from collections.abc import Callable, Sequence
from math import isinf, nan

import numpy as np

from kvcache.live.passes import Pass
from kvcache.live.results import ClientLoad, LiveVerdict, Side
from kvcache.live.stream import Answer
from kvcache.serving.figures import Lengths, figures_of
from kvcache.serving.scenario import Scenario
from kvcache.serving.served import Served
from kvcache.stats import judge
from kvcache.traces.trace import Trace

# The client is the bottleneck if one time in 20 it is later than both of these.
_LATE_S, _LATE_SHARE_OF_TTFT = 0.01, 0.1
_MOST_FAILED_SHARE = 0.1
# A defeated pass may still hit on the few tokens that a chat template starts with.
_STRAY_SHARE, _STRAY_TOKENS = 0.02, 8


def counts_hits(passes: Sequence[Pass]) -> bool:
    """If any reply has a count, one without it is a miss: SGLang and vLLM send none for those."""
    return any(each.cached_tokens is not None for own in passes for each in own.answers.values())


def served_in(record: Pass, requests: int, counted: bool) -> Served:
    table = Served.empty_table(requests)
    for number, answer in record.answers.items():
        if answer.fate == "ok":
            table[number, :4] = (
                answer.sent_s - record.start_s,
                (answer.cached_tokens or 0) if counted else nan,
                answer.first_token_s - answer.sent_s,
                answer.end_s - answer.sent_s,
            )
    return Served(*table.T)


def side_of(passes: Sequence[Pass], trace: Trace, load: Scenario, defeated: bool) -> Side:
    own, counted = [each for each in passes if each.defeated == defeated], counts_hits(passes)
    answers = [answer for each in own for answer in each.answers.values()]
    failures = Counter[str](each.fate for each in answers if each.fate != "ok")
    successes, times, hit_rate = len(answers) - failures.total(), {}, None
    if successes:
        logged = Lengths.of(trace)
        prompts = np.tile(logged.prompts, (len(own), 1))
        for row, record in zip(prompts, own, strict=True):
            for number, answer in record.answers.items():
                row[number] = answer.prompt_tokens or row[number]
        tables = [
            list(vars(served_in(each, len(trace.requests), counted)).values()) for each in own
        ]
        served = Served(*np.concatenate(tables, axis=1))
        figures = figures_of(served, Lengths(prompts.ravel(), np.tile(logged.replies, len(own))))
        times = {
            name: value
            for name, value in vars(figures).items()
            if name.endswith("_s") and name in Side.__dataclass_fields__
        }
        hit_rate = figures.hit_rate if counted else _by_counter(own, prompts.sum(axis=1).tolist())
    return Side(
        "none" if defeated else "server",
        load.speed,
        load.concurrency,
        len(answers),
        successes,
        dict(failures),
        hit_rate,
        **times,
    )


def _by_counter(passes: Sequence[Pass], prompt_tokens: list[int]) -> float | None:
    known = [
        (each.server_hit_tokens, tokens)
        for each, tokens in zip(passes, prompt_tokens, strict=True)
        if each.server_hit_tokens is not None
    ]
    return (
        min(1, sum(hits for hits, _ in known) / sum(tokens for _, tokens in known))
        if known
        else None
    )


def really_missed(defeated: Side, trace: Trace) -> bool:
    allowed = max(_STRAY_SHARE, _STRAY_TOKENS / float(np.mean(trace.lengths)))
    return defeated.hit_rate is not None and defeated.hit_rate <= allowed


def client_load(passes: Sequence[Pass], sides: Sequence[Side]) -> ClientLoad:
    late_s = [answer.late_s for each in passes for answer in each.answers.values()] or [0]
    stalls_s = [stall_s for each in passes for stall_s in each.stalls_s] or [0]
    quickest_s = min((each.ttft_p50_s for each in sides if each.ttft_p50_s), default=0)
    worst_s = max(np.percentile(late_s, 95), np.percentile(stalls_s, 95))
    p50_s, p99_s, max_s = np.percentile(late_s, [50, 99, 100]).tolist()
    return ClientLoad(
        p50_s, p99_s, max_s, bool(worst_s > max(_LATE_S, _LATE_SHARE_OF_TTFT * quickest_s))
    )


def whole_rounds(passes: Sequence[Pass]) -> list[list[Pass]]:
    """Each has the pass with the cache, and then the defeated one."""
    rounds = [
        sorted(passes[at : at + 2], key=lambda each: each.defeated)
        for at in range(0, len(passes) - 1, 2)
    ]
    return [own for own in rounds if all(each.is_whole for each in own)]


def verdict_on(rounds: list[list[Pass]], time_s: Callable[[Answer], float]) -> LiveVerdict | None:
    """A round's ratio is over the requests that succeeded in both of its passes."""
    ratios = []
    for cached, defeated in rounds:
        both = [
            at
            for at, each in cached.answers.items()
            if each.fate == defeated.answers[at].fate == "ok"
        ]
        if both:
            with_s, without_s = (
                sum(time_s(each.answers[at]) for at in both) for each in (cached, defeated)
            )
            ratios.append(with_s / without_s)
    if not ratios:
        return None
    found = judge(ratios)
    return LiveVerdict(
        found.word, found.ratio, *((None, None) if isinf(found.high) else (found.low, found.high))
    )


def objections(sides: Sequence[Side], client: ClientLoad, missed: bool, rounds: int) -> list[str]:
    defeated = sides[0]
    reasons = [] if rounds else ["no round was finished"]
    if client.was_bottleneck:
        reasons.append("the client could not keep up, so the times are partly its own")
    if defeated.hit_rate is not None and not missed:
        reasons.append(
            f"the passes that should have missed still hit on {defeated.hit_rate:.1%} of "
            "their tokens"
        )
    if any(each.sent - each.requests > _MOST_FAILED_SHARE * each.sent for each in sides):
        reasons.append(
            f"over {_MOST_FAILED_SHARE:.0%} of the requests failed, so the load was not the log's"
        )
    return reasons
