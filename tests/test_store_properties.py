import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from kvcache import POLICIES, CountingModel, Decoder, Store
from kvcache.traces.named import named_trace
from tests.plain import PlainCheckpoints, PlainPages, plain_states
from tests.support import TOKEN_BYTES, assert_served_right, prompts, scopes, traces

PLAIN = dict.fromkeys(["none", "all", "longest"], PlainCheckpoints) | dict.fromkeys(
    PlainPages.ORDERS, PlainPages
)


@pytest.mark.parametrize("policy", PLAIN)
@given(traces, st.integers(0, 40 * TOKEN_BYTES), st.integers(1, 5))
def test_agrees_with_a_plain_store_and_decoder(policy, trace, budget_bytes, stride):
    model, store = Decoder(), Store(budget_bytes, policy, stride)
    plain = PLAIN[policy](policy, budget_bytes // TOKEN_BYTES, stride)
    for scope, tokens in trace:
        states, info = store.query(scope, model, tokens)
        reused, evictions, copied_tokens, held_tokens = plain.query(scope, tokens)
        assert (info.reused_tokens, info.evictions) == (reused, evictions)
        assert info.copy_bytes == copied_tokens * TOKEN_BYTES
        assert info.resident_bytes == held_tokens * TOKEN_BYTES
        assert info.projected_rows == 6 * (len(tokens) - reused)
        np.testing.assert_allclose(states, plain_states(tokens)[reused:], rtol=0, atol=1e-12)


MODELS = [Decoder(), Decoder(seed=8), Decoder(dim=6, layers=1)]


class SharedStore(RuleBasedStateMachine):
    """Scopes and models share a store. A twin store serves the same calls with no arrays."""

    def __init__(self, policy):
        super().__init__()
        self.policy = policy
        self.asked = []

    @initialize(budget_bytes=st.integers(0, 30 * TOKEN_BYTES), stride=st.integers(1, 4))
    def start(self, budget_bytes, stride):
        self.store, self.twin = (Store(budget_bytes, self.policy, stride) for _ in range(2))

    @rule(scope=scopes, model=st.sampled_from(MODELS), tokens=prompts)
    def query(self, scope, model, tokens):
        states, info = self.store.query(scope, model, tokens)
        assert_served_right(model, tokens, states, info)
        self.asked.append((scope, model, tokens))
        head = tokens[: info.reused_tokens]
        assert not head or any(
            (scope, model, head) == (old_scope, old_model, old[: len(head)])
            for old_scope, old_model, old in self.asked[:-1]
        )
        counting = CountingModel(model.bytes_per_token, name=model.identity)
        assert self.twin.query(scope, counting, tokens)[1].events == info.events

    @rule(data=st.data())
    def query_again(self, data):
        if self.asked:
            self.query(*data.draw(st.sampled_from(self.asked)))

    @rule(scope=st.none() | scopes)
    def clear(self, scope):
        self.store.clear(scope)
        self.twin.clear(scope)
        self.asked = [each for each in self.asked if scope not in (None, each[0])]

    @invariant()
    def budget_holds(self):
        by_scope = sum(self.store.totals(scope).resident_bytes for scope in self.store.scopes)
        assert by_scope == self.store.resident_bytes <= self.store.budget


@pytest.mark.parametrize("policy", [*POLICIES, "examples.cheapest_first:CheapestFirst"])
def test_states_budget_and_isolation_hold_in_any_order(policy):
    run_state_machine_as_test(lambda: SharedStore(policy))


@pytest.mark.parametrize("budget_tokens", [300, 700, 2000])
def test_long_prompts_survive_splits_and_trims(model, caching_policy, budget_tokens):
    store = Store(budget_tokens * TOKEN_BYTES, caching_policy, stride=12)
    rng = np.random.default_rng(budget_tokens)
    stems = rng.integers(0, 32, (2, 800))
    for _ in range(40):
        tokens = np.append(stems[rng.integers(2), : rng.integers(800)], rng.integers(0, 32, 30))
        assert_served_right(model, tokens, *store.query("a", model, tokens))
    assert store.totals().hits or caching_policy in ("all", "longest")


def test_threads_share_a_store(model, caching_policy):
    store = Store(600 * TOKEN_BYTES, caching_policy)
    requests = named_trace("chat", count=60).requests

    def work(worker):
        for index, tokens in enumerate(request.tokens for request in requests):
            states, info = store.query("ab"[worker % 2], model, tokens)
            assert_served_right(model, tokens, states, info)
            assert info.resident_bytes <= store.budget
            if index % 25 == 24:
                store.clear("a" if worker else None)

    interval_s = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(work, range(6)))
    finally:
        sys.setswitchinterval(interval_s)
    assert store.totals().requests == 360
    assert sum(store.totals(scope).resident_bytes for scope in "ab") == store.resident_bytes
