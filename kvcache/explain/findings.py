"""Gather the suspects, mend the log for each, and keep those that a replay bears out."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from kvcache.explain.accounting import Accounts
from kvcache.explain.advice import ADVICE
from kvcache.explain.documents import document_suspects
from kvcache.explain.history import history_suspects
from kvcache.explain.reasoning import reasoning_suspects
from kvcache.explain.results import Finding, PredictedTtft
from kvcache.explain.scopes import splitting_fields
from kvcache.explain.suspects import Suspect
from kvcache.explain.tools import tool_suspects
from kvcache.explain.turns import opening_lengths, turns_before
from kvcache.explain.values import value_suspects
from kvcache.traces.groups import value_of
from kvcache.traces.text.chat import Chat
from kvcache.traces.text.logged import LoggedText
from kvcache.traces.text.tokenizer import RefusedTextError
from kvcache.traces.trace import Request, Trace

LEAST_GAIN = 0.005  # in hit rate
_MOST_SUSPECTS, _MOST_GROUPS = 10, 5


@dataclass(frozen=True)
class Score:
    hit_tokens: int
    total_tokens: int

    @property
    def hit_rate(self) -> float:
        return self.hit_tokens / self.total_tokens

    def gain_over(self, other: "Score") -> float:
        """A longer prompt raises the hit rate by itself, so fewer tokens must be computed too."""
        spared = other.total_tokens - other.hit_tokens - (self.total_tokens - self.hit_tokens)
        return min(self.hit_rate - other.hit_rate, spared / other.total_tokens)


@dataclass(frozen=True)
class Judge:
    """How a log, as it is or as mended, is measured."""

    score: Callable[[Trace], Score]
    predict: Callable[[Trace], PredictedTtft | None]
    group_field: str | None


@dataclass(frozen=True)
class Outcome:
    score: Score
    predicted: PredictedTtft | None


def _suspects(
    trace: Trace, texts: list[LoggedText], worth: Callable[[Suspect], bool]
) -> list[Suspect]:
    """One cause can hide another, so each kind is looked for in the log as mended so far."""
    chats = [each.chat for each in texts]
    befores = turns_before(chats, [each.scope for each in trace.requests])
    found: list[Suspect] = []

    def take(suspects: list[Suspect]) -> None:
        nonlocal chats
        for suspect in filter(worth, suspects):
            found.append(suspect)
            chats = suspect.mend(chats)

    take(history_suspects(chats, [each.reply for each in texts], befores))
    take(reasoning_suspects(chats, texts[0].tokenizer))
    take(tool_suspects(chats))
    openings = opening_lengths(chats)
    take(document_suspects(chats, openings))
    take(value_suspects(chats, openings, befores))
    return found


class _Mender:
    def __init__(self, trace: Trace, texts: list[LoggedText]) -> None:
        self._trace, self._texts = trace, texts

    def mended(self, suspects: Sequence[Suspect]) -> Trace:
        chats = [each.chat for each in self._texts]
        for suspect in suspects:
            chats = suspect.mend(chats)
        return replace(self._trace, requests=list(map(self._request, range(len(chats)), chats)))

    def _request(self, number: int, chat: Chat) -> Request:
        request, text = self._trace.requests[number], self._texts[number]
        if chat is text.chat:
            return request
        try:
            tokens = text.tokens_of(chat)
        except RefusedTextError:  # then this request can't be mended so
            return request
        return replace(request, tokens=tokens, length=len(tokens))


def find(
    trace: Trace, accounts: Accounts, judge: Judge, as_logged: Outcome
) -> tuple[list[Finding], Outcome]:
    """Return the findings, best first, and what all their fixes give together."""
    findings: list[Finding] = []
    together = as_logged
    texts = [each.text for each in trace.requests if each.text]
    if len(texts) == len(trace.requests):
        findings, together = _in_text(trace, texts, accounts, judge, as_logged)
    if accounts.other_scope.sum() >= LEAST_GAIN * as_logged.score.total_tokens:
        fields = " and ".join(splitting_fields(trace.requests))
        cause = f"Equal prefixes are cached apart, since their requests differ in {fields}."
        numbers = set(accounts.other_scope.nonzero()[0].tolist())
        suspect = Suspect("split-scopes", f"the field {fields}", cause, list, numbers)
        score = judge.score(
            replace(trace, requests=[replace(each, scope="") for each in trace.requests])
        )
        if score.gain_over(as_logged.score) >= LEAST_GAIN:
            findings.append(_finding(trace, suspect, Outcome(score, None), None, judge))
    findings.sort(
        key=lambda each: (-round(each.hit_rate_if_fixed, 3), -(each.gain_with_other_fixes or 0))
    )
    return findings, together


def _in_text(
    trace: Trace, texts: list[LoggedText], accounts: Accounts, judge: Judge, as_logged: Outcome
) -> tuple[list[Finding], Outcome]:
    base = as_logged.score
    lost = accounts.after_change + accounts.evicted

    def at_stake(suspect: Suspect) -> float:
        return float(lost[list(suspect.requests)].sum() / base.total_tokens)

    suspects = _suspects(trace, texts, lambda each: at_stake(each) >= LEAST_GAIN)
    for suspect in sorted(suspects, key=at_stake)[:-_MOST_SUSPECTS]:
        suspects.remove(suspect)
    mender = _Mender(trace, texts)
    outcomes: dict[tuple[int, ...], Outcome] = {(): as_logged}

    def measured(chosen: Sequence[int]) -> Outcome:
        if (key := tuple(chosen)) not in outcomes:
            mended = mender.mended([suspects[at] for at in chosen])
            outcomes[key] = Outcome(judge.score(mended), judge.predict(mended))
        return outcomes[key]

    kept, added = list(range(len(suspects))), {}
    alone = {at: measured([at]).score.gain_over(base) for at in kept}
    for at in sorted(kept, key=alone.__getitem__):
        if alone[at] < LEAST_GAIN:
            others = [each for each in kept if each != at]
            added[at] = measured(kept).score.gain_over(measured(others).score)
            kept = kept if added[at] >= LEAST_GAIN else others
    findings = [_finding(trace, suspects[at], measured([at]), added.get(at), judge) for at in kept]
    return findings, measured(kept)


def _finding(
    trace: Trace, suspect: Suspect, alone: Outcome, added: float | None, judge: Judge
) -> Finding:
    field, advice = judge.group_field, ADVICE[suspect.kind]
    groups = Counter(
        value_of(trace.requests[at], field) or "(none)" for at in sorted(suspect.requests) if field
    )
    return Finding(
        kind=suspect.kind,
        where=suspect.where,
        cause=suspect.cause,
        fix=advice.fix,
        caution=advice.caution,
        examples=suspect.examples,
        requests=len(suspect.requests),
        hit_rate_if_fixed=alone.score.hit_rate,
        gain_with_other_fixes=added,
        predicted_if_fixed=alone.predicted,
        requests_by_group=dict(groups.most_common(_MOST_GROUPS)),
    )
