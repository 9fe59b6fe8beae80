import gc
import tracemalloc
from dataclasses import replace
from functools import cache
from itertools import cycle, islice
from statistics import fmean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvcache import POLICIES, CountingModel, Store
from kvcache.measure.experiment import Experiment
from kvcache.measure.replay import Replay
from kvcache.policies.adaptive import history
from kvcache.policies.adaptive.policy import Adaptive
from kvcache.traces.named import named_trace
from kvcache.traces.read import read_trace
from kvcache.traces.trace import Request, Trace
from kvcache.traces.workloads import WORKLOADS
from tests.expected import PAGED_LRU
from tests.support import TOKEN_BYTES, prompt, shared, traces

CONVERSATION = "mooncake/conversation_trace.jsonl"
TRACES = [CONVERSATION, "mooncake/synthetic_trace.jsonl", "agent-sessions", *WORKLOADS]
PAGED = [name for name in POLICIES if name.startswith("paged-")]


@cache
def replay_of(name):
    if name in WORKLOADS:
        return Replay(named_trace(name, count=2000), 131072, warmup=0.5)
    return Replay(read_trace([str(shared(f"traces/{name}"))]), 131072, warmup=0.5)


@cache
def hit_rates(name, policy):
    replay = replay_of(name)
    hits = replay.hit_tokens([(policy, budget) for budget in replay.default_budgets()])
    return np.array(list(hits.values())) / replay.reuse.total_tokens


@pytest.mark.parametrize(("blocks", "factor"), [(1024, 1.8), (2048, 2), (4096, 1.8)])
def test_it_multiplies_lru_where_memory_is_tight(blocks, factor):
    replay = replay_of(CONVERSATION)
    hit_tokens = replay.simulate("adaptive", blocks * replay.page_bytes)
    assert hit_tokens >= factor * replay.reuse.lru_hit_tokens(blocks)


@pytest.mark.parametrize("name", TRACES)
def test_it_is_never_half_a_point_below_lru(name):
    assert min(hit_rates(name, "adaptive") - hit_rates(name, "paged-lru")) >= -0.005


def test_on_average_it_beats_every_other_online_policy():
    def average(policy):
        return fmean(hit_rates(name, policy).mean() for name in TRACES)

    assert average("adaptive") > max(map(average, PAGED))


def loop(prompts, requests, seed=0):
    looped = [Request("a", prompt(seed + each, 65, 1000)) for each in range(prompts)]
    return list(islice(cycle(looped), requests))


@pytest.mark.parametrize("prompts", [6, 30, 300])
def test_a_loop_larger_than_the_budget_gets_most_of_optimal(prompts):
    replay = Replay(Trace("loop", loop(prompts, 12 * prompts)), 1, warmup=0.5)
    budget_bytes = replay.working_set_bytes * 2 // 3
    assert replay.simulate("paged-lru", budget_bytes) == 0
    assert replay.simulate("adaptive", budget_bytes) >= 0.8 * replay.simulate(
        "optimal", budget_bytes
    )


@pytest.mark.parametrize("before", ["chat", "loop", "no-reuse", "agent"])
@pytest.mark.parametrize("after", ["chat", "loop", "system-prompts", "agent"])
def test_it_recovers_when_traffic_changes_kind(before, after):
    later = named_trace(after, seed=2, count=3000)
    changed = replace(later, requests=named_trace(before, 1, 3000).requests + later.requests)
    alone_tokens = Replay(later, 1, warmup=0.5).simulate("adaptive", 4096)
    assert Replay(changed, 1, warmup=0.75).simulate("adaptive", 4096) >= 0.9 * alone_tokens


@pytest.mark.parametrize(("trace", "budget_bytes"), PAGED_LRU)
def test_it_hits_on_the_whole_reference_grid(trace, budget_bytes):
    requests = named_trace(trace).requests
    totals = Experiment(CountingModel(TOKEN_BYTES), requests, "adaptive", budget_bytes, 4).totals()
    assert totals.hits >= max(1, PAGED_LRU[trace, budget_bytes][0])


@given(traces, st.integers(2, 40))
def test_its_shadow_is_the_real_lru(trace, budget_bytes):
    shadow_hits = []

    class Watched(Adaptive):
        def observe(self, query):
            super().observe(query)
            shadow_hits.append(self._history.lru_hit_bytes)

    model, stores = (
        CountingModel(1),
        [Store(budget_bytes, kind, 1) for kind in (Watched, "paged-lru")],
    )
    for scope, tokens in trace:
        _, lru = (store.query(scope, model, [*tokens, 0])[1] for store in stores)
        assert shadow_hits[-1] == lru.reused_tokens


@pytest.mark.parametrize("budget_tokens", [2000, 10**9])
def test_its_history_is_bounded(monkeypatch, budget_tokens):
    monkeypatch.setattr(history, "WINDOW_REQUESTS", 500)
    store, model = Store(budget_tokens, "adaptive", 16), CountingModel(1)
    requests = loop(40, 1500) if budget_tokens > 2000 else named_trace("chat", count=1500).requests
    held_bytes = []
    tracemalloc.start()
    for _ in range(8):
        for request in requests:
            store.query(request.scope, model, request.tokens)
        gc.collect()
        held_bytes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held_bytes[-1] < 1.5 * held_bytes[1]


def test_clearing_a_scope_erases_its_history():
    known_pages = []

    class Watched(Adaptive):
        def observe(self, query):
            super().observe(query)
            known_pages.append(self._visit.known)

    store = Store(1000, Watched)
    for _ in range(2):
        for scope in "aab":
            store.query(scope, CountingModel(1), prompt(0, 9))
        store.clear("a")
    assert known_pages == [0, 2, 0, 0, 2, 2]
