"""`kvcache replay`: the hit rate that each budget buys."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

from kvcache.errors import InputError, whole_number
from kvcache.files import require_new
from kvcache.parallel import Progress, Workers, collector_paused, no_progress
from kvcache.policies.registry import PAGED_POLICIES, canonical_name, find_policy
from kvcache.replay.budgets import least_reaching, powers_of_two, where_it_rises
from kvcache.replay.groups import groups_of, logged_counts
from kvcache.replay.results import HitRate, ReplayResult, SessionsBudget
from kvcache.replay.reuse import Counts
from kvcache.replay.sweep import LRU, OPTIMAL, Replay
from kvcache.shapes.kv import KvShape
from kvcache.shapes.model import load_shape
from kvcache.traces.load import Logs, load_trace
from kvcache.traces.options import Reading
from kvcache.traces.sessions import conversations_of, with_open_sessions
from kvcache.units import Budget, budget_like, parse_budget

GOAL_SHARE = 0.9  # of the ceiling
_SESSIONS_SHOWN = (1, 10, 100, 1000)


@dataclass(frozen=True)
class _Point:
    policy: str
    budget_bytes: int


@dataclass(frozen=True)
class _Search:
    policy: str
    hit_tokens: dict[int, int]  # by the budgets already run
    like: Budget | None  # whose kind of unit the answer takes


def replay_log(
    logs: Logs,
    *,
    model: str | None = None,
    bytes_per_token: int | None = None,
    tp: int = 1,
    kv_dtype: str | None = None,
    budgets: Sequence[str | int] | None = None,
    policies: Sequence[str] | None = None,
    prompts_only: bool = False,
    stride: int | None = None,
    warmup: float = 0.0,
    reading: Reading | None = None,
    out: str | PathLike[str] | None = None,
    jobs: int | None = None,
    dask: str | None = None,
    progress: Progress = no_progress,
) -> ReplayResult:
    """Serve a log from one shared cache, one request at a time. The arguments are the flags."""
    reading = reading or Reading()
    if out:
        require_new(Path(out))
    names = list(dict.fromkeys(map(_checked_policy, policies or [*PAGED_POLICIES, OPTIMAL])))
    given = [parse_budget(each) for each in budgets or ()]
    shape = shape_of(model, bytes_per_token, tp, kv_dtype, given)
    with collector_paused():
        with progress("Reading", 1):
            trace = load_trace(logs, replace(reading, tokenizer=reading.tokenizer or model))
            stride = None if stride is None else whole_number("stride", stride, 1)
            replay = Replay(trace, shape, stride, warmup, cache_replies=not prompts_only)
            ceiling_tokens = replay.counted(replay.ceiling)
        with Workers(replay, jobs, dask, progress) as workers:
            sweep = _Sweep(replay, workers)
            hits = sweep.hit_rates(names, given or sweep.default_budgets())
            like = given[0] if given else None
            goals = sweep.least_budgets(names, like) if ceiling_tokens else dict.fromkeys(names)
        spread = []
        if trace.interleaving == "assumed" and ceiling_tokens:
            count = len(conversations_of(trace))
            for sessions in [*(each for each in _SESSIONS_SHOWN if each < count), count]:
                mixed = with_open_sessions(trace, sessions)
                other = Replay(mixed, shape, stride, warmup, cache_replies=not prompts_only)
                least = _least_budget(other, _Search(LRU, {}, like))
                spread.append(
                    SessionsBudget(sessions, sweep.bytes_of(least), least.text if least else None)
                )

    replies_matter = trace.block_size and any(each.reply_length for each in trace.requests)
    result = ReplayResult(
        trace=trace.name,
        format=trace.format,
        notes=[*trace.notes, *_notes(replay, names, prompts_only)],
        requests=len(trace.requests),
        warmup_requests=replay.warmup_requests,
        skipped=sum(trace.skipped.values()),
        skipped_by_reason=dict(trace.skipped),
        scopes=len({request.scope for request in trace.requests}),
        block_size=replay.stride,
        bytes_per_token=shape.bytes_per_token,
        bytes_per_token_from=shape.token_derivation,
        checkpoint_bytes=shape.checkpoint_bytes,
        replies_cached=not prompts_only,
        working_set_bytes=replay.working_set_bytes,
        ceiling=ceiling_tokens / replay.total_tokens,
        ceiling_if_replies_repeat=replay.ceiling_if_replies_repeat() / replay.total_tokens
        if replies_matter and not (prompts_only or replay.is_hybrid)
        else None,
        logged=logged_counts(replay),
        budget_bytes_for_90_percent_of_ceiling={
            name: sweep.bytes_of(goals[name]) for name in names
        },
        budget_for_90_percent_of_ceiling={
            name: each.text if (each := goals[name]) else None for name in names
        },
        sessions_spread=spread,
        results=list(hits),
        groups=groups_of(replay, reading.by, hits),
    )
    if out:
        from kvcache.report.folders import write_replay  # matplotlib is slow to import

        write_replay(Path(out), result)
    return result


def _checked_policy(name: str) -> str:
    if name.lower() == OPTIMAL:
        return OPTIMAL
    find_policy(name)  # before the log is read, which can take a while
    return canonical_name(name)


def shape_of(
    model: str | None,
    bytes_per_token: int | None,
    tp: int,
    kv_dtype: str | None,
    budgets: list[Budget],
) -> KvShape:
    if model and bytes_per_token is None:
        return load_shape(model, tp, kv_dtype).kv
    if kv_dtype or tp != 1:
        raise InputError(
            "--kv-dtype and --tp need --model, and have no effect beside --bytes-per-token"
        )
    if bytes_per_token is not None:
        return KvShape(whole_number("bytes_per_token", bytes_per_token, 1))
    if budgets and all(each.in_tokens for each in budgets):
        return KvShape(1, token_derivation="no size was given, so a byte stands for a token")
    raise InputError("give --bytes-per-token or --model, or --budgets in tokens, as in 8192tokens")


def _notes(replay: Replay, policies: list[str], prompts_only: bool) -> list[str]:
    notes = []
    requests = replay.trace.requests
    known = sum(each.reply is not None for each in requests)
    by_length = sum(each.reply is None and bool(each.reply_length) for each in requests)
    if prompts_only:
        notes.append("Only prompts are cached. Engines cache replies too.")
    elif known or by_length:
        notes.append(
            f"Replies are cached: {known:,} are known and can be hit, and {by_length:,} are known "
            "only by their length and just take room. --prompts-only leaves them out."
        )
    else:
        notes.append("The log has no replies. An engine would cache them, and could hit on them.")
    if replay.is_hybrid:
        notes.append(
            "This model can resume only at a checkpoint. As in vLLM, one is kept at each prompt's "
            "end and where prompts branch, and it takes room."
        )
        if OPTIMAL in policies:
            notes.append("Here optimal is an upper bound: it pays nothing for checkpoints.")
    return notes


class _Sweep:
    def __init__(self, replay: Replay, workers: Workers[Replay]) -> None:
        self._replay, self._workers = replay, workers
        self._hits: dict[_Point, Counts] = {}

    def bytes_of(self, budget: Budget | None) -> int | None:
        return budget.size_bytes(self._replay.shape.bytes_per_budget_token) if budget else None

    def _run(self, points: list[_Point]) -> None:
        replay = self._replay
        new = [each for each in points if each not in self._hits]
        self._hits |= {each: _hits_at(replay, each) for each in new if not replay.work(each.policy)}
        slow = [each for each in new if each not in self._hits]
        work = sum(replay.work(each.policy) for each in slow)
        self._hits.update(
            zip(slow, self._workers.run("Replaying", _hits_at, slow, work), strict=True)
        )

    def _curve(self, policy: str) -> dict[int, int]:
        own = {point: hits for point, hits in self._hits.items() if point.policy == policy}
        return {point.budget_bytes: self._replay.counted(hits) for point, hits in own.items()}

    def default_budgets(self) -> list[Budget]:
        replay = self._replay
        sizes = powers_of_two(replay.page_bytes, replay.working_set_bytes)
        self._run([_Point(LRU, size_bytes) for size_bytes in sizes])
        chosen = where_it_rises(self._curve(LRU), replay.counted(replay.ceiling))
        return [budget_like(None, size_bytes, 1) for size_bytes in chosen]

    def hit_rates(self, policies: list[str], budgets: list[Budget]) -> dict[HitRate, Counts]:
        texts = {self.bytes_of(each) or 0: each.text for each in budgets}
        points = [_Point(policy, size_bytes) for policy in policies for size_bytes in sorted(texts)]
        self._run(points)
        total, rates = self._replay.total_tokens, {}
        for point in points:
            tokens, text = self._replay.counted(self._hits[point]), texts[point.budget_bytes]
            row = HitRate(point.policy, point.budget_bytes, tokens, total, tokens / total, text)
            rates[row] = self._hits[point]
        return rates

    def least_budgets(self, policies: list[str], like: Budget | None) -> dict[str, Budget | None]:
        policies = policies[::-1]  # the slowest are listed last, and should start first
        searches = [_Search(policy, self._curve(policy), like) for policy in policies]
        # A search is about four runs, one after another, so the longest gains nothing from a pool.
        spared = 4 * sum(sorted(map(self._replay.work, policies))[:-1])
        found = self._workers.run("Sizing", _least_budget, searches, spared)
        return dict(zip(policies, found, strict=True))


def _hits_at(replay: Replay, point: _Point) -> Counts:
    return replay.hits(point.policy, point.budget_bytes)


def _least_budget(replay: Replay, search: _Search) -> Budget | None:
    goal_tokens = GOAL_SHARE * replay.counted(replay.ceiling)
    token_bytes = replay.shape.bytes_per_budget_token

    def printed(size_bytes: int) -> Budget:
        return budget_like(search.like, size_bytes, token_bytes)

    def reaches(size_bytes: int) -> bool:
        # What is run is what is printed, so that typing it back in gives the same.
        hits = replay.hits(search.policy, printed(size_bytes).size_bytes(token_bytes))
        return replay.counted(hits) >= goal_tokens

    tried = {
        size_bytes: tokens >= goal_tokens
        for size_bytes, tokens in search.hit_tokens.items()
        if printed(size_bytes).size_bytes(token_bytes) == size_bytes
    }
    least_bytes = least_reaching(reaches, tried, replay.working_set_bytes)
    return printed(least_bytes) if least_bytes else None
