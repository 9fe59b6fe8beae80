import csv
import json
import shutil
from functools import cache
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvcache import POLICIES, CountingModel
from kvcache.measure.experiment import Experiment
from kvcache.measure.replay import Replay
from kvcache.traces.named import named_trace
from kvcache.traces.read import read_trace
from kvcache.traces.trace import Request, Trace
from tests.support import ROOT, shared, traces, write_lines

LLAMA_8B_BYTES = 131072


def block_trace(prompts):
    """Blocks of 8 tokens; the last holds 5."""
    requests = [Request(scope, ids, 8 * len(ids) - 3) for scope, ids in prompts]
    return Trace("test", requests, block_size=8)


@given(traces, st.booleans(), st.integers(1, 4), st.sampled_from([0, 0.5]))
def test_the_one_pass_lru_curve_equals_the_store(prompts, blocks, stride, warmup):
    trace = block_trace(prompts) if blocks else Trace("test", [Request(*each) for each in prompts])
    replay = Replay(trace, 3, stride, warmup)
    reuse = replay.reuse
    for pages in [*range(0, reuse.working_set_pages, 3), reuse.working_set_pages]:
        assert reuse.lru_hit_tokens(pages) == replay.simulate(
            "paged-lru", pages * replay.page_bytes
        )
    assert reuse.lru_hit_tokens(reuse.working_set_pages) == reuse.ceiling_tokens
    least = reuse.lru_pages_for(reuse.ceiling_tokens)
    assert reuse.lru_hit_tokens(least) == reuse.ceiling_tokens
    assert least == 0 or reuse.lru_hit_tokens(least - 1) < reuse.ceiling_tokens
    enough_bytes = reuse.pages_needed_at_once * replay.page_bytes
    assert replay.simulate("optimal", enough_bytes) == reuse.ceiling_tokens


@given(st.lists(st.text("ab", min_size=1, max_size=3), min_size=4, max_size=9), st.integers(1, 4))
def test_optimal_equals_an_exhaustive_search(prompts, room):
    @cache
    def best(index, held):
        if index == len(prompts):
            return 0
        path = {prompts[index][:end] for end in range(1, len(prompts[index]) + 1)}
        return len(path & held) + max(
            best(index + 1, frozenset(kept))
            for kept in combinations(held | path, min(room, len(held | path)))
            if all(len(page) == 1 or page[:-1] in kept for page in kept)
        )

    trace = Trace("test", [Request("a", [*each.encode(), 0]) for each in prompts])
    assert Replay(trace, 1, stride=1).simulate("optimal", room) == best(0, frozenset())


@pytest.mark.parametrize("policy", POLICIES)
@given(traces, st.integers(0, 40), st.integers(1, 4))
def test_a_sweep_counts_what_queries_do(policy, prompts, budget_bytes, stride):
    requests = [Request(*each) for each in prompts]
    totals = Experiment(CountingModel(1), requests, policy, budget_bytes, stride).totals()
    assert (
        Replay(Trace("test", requests), 1, stride).simulate(policy, budget_bytes)
        == totals.reused_tokens
    )


def test_a_partial_block_takes_a_page_and_counts_its_true_tokens():
    replay = Replay(block_trace([("a", [1, 2])] * 2), 1)
    assert [replay.simulate("paged-fifo", budget) for budget in (7, 15, 16)] == [0, 8, 13]


def test_many_processes_give_what_one_does():
    replay = Replay(named_trace("chat", count=5000), 1)
    jobs = [(name, 2**power) for name in ("paged-lfu", "optimal") for power in range(6, 11)]
    assert replay.hit_tokens(jobs, processes=2) == replay.hit_tokens(jobs, processes=1)


@pytest.mark.parametrize("name", ["conversation_trace.jsonl", "synthetic_trace.jsonl"])
def test_hit_rates_match_the_peer(cli, name):
    with shared("reference/hit-rates.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["trace"] == name]
    budgets = ",".join(f"{row['budget_gib']}GiB" for row in rows)
    flags = f"--bytes-per-token {LLAMA_8B_BYTES} --budgets {budgets} --warmup 0.5 --json"
    path = shared(f"traces/mooncake/{name}")
    answer = json.loads(cli("replay", path, "--policies", "paged-lru,optimal", *flags.split()))
    rates = [result["hit_rate"] for result in answer["results"]]
    for row, lru, optimal in zip(rows, rates[: len(rows)], rates[len(rows) :], strict=True):
        assert lru == pytest.approx(float(row["lru"]), abs=0.0002)
        assert optimal >= float(row["optimal"]) - 0.002
        assert answer["ceiling"] == pytest.approx(float(row["ceiling"]), abs=1e-5)


@pytest.mark.parametrize(
    ("path", "requests", "ceiling"),
    [
        ("mooncake/conversation_trace.jsonl", 12031, 0.3736),
        ("mooncake/synthetic_trace.jsonl", 3993, 0.6512),
        ("agent-sessions", 1240, 0.9200),
        ("bailian", 14, 0.1358),
    ],
)
def test_ceilings_of_the_public_traces(path, requests, ceiling):
    trace = read_trace([str(shared(f"traces/{path}"))])
    reuse = Replay(trace, LLAMA_8B_BYTES).reuse
    assert len(trace.requests) == requests
    assert round(reuse.ceiling_tokens / reuse.total_tokens, 4) == ceiling


def test_the_table_says_what_was_read_and_what_budget_is_enough(cli, tmp_path):
    printed = cli("replay", "loop", "--bytes-per-token", "1KiB", "--plot", tmp_path / "curves.png")
    assert "Working set  6 MiB" in printed
    assert "paged-lru: 6 MiB, the least that does" in printed
    assert "speed" not in printed
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_users_policy_is_no_formula_in_csv(cli, tmp_path, monkeypatch):
    shutil.copy(ROOT / "examples/cheapest_first.py", tmp_path / "=1+1.py")
    monkeypatch.chdir(tmp_path)
    flags = "--bytes-per-token 1 --budgets 1MiB --csv --policies =1+1.py:CheapestFirst"
    [row] = csv.DictReader(cli("replay", "loop", *flags.split()).splitlines())
    assert (row["policy"], row["hit_rate"]) == ("'=1+1.py:CheapestFirst", row["ceiling"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "give --bytes-per-token or --model"),
        ("--bytes-per-token 0", "at least 1"),
        ("--bytes-per-token 1 --warmup 1", "below 1"),
        ("--bytes-per-token 1 --policies belady", "unknown policy"),
        ("--bytes-per-token 1 --plot curves.gif", "must end in"),
        ("--model missing/config.json", "can't read the config"),
    ],
)
def test_bad_flags_are_named(cli, flags, message):
    assert message in cli("replay", "loop", *flags.split(), status=2)


LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "hidden_size": 4096,
    "torch_dtype": "bfloat16",
}
LATENT = {"model_type": "deepseek_v3", "kv_lora_rank": 512, "qk_rope_head_dim": 64}


@pytest.mark.parametrize(
    ("config", "flags", "expected"),
    [
        (LLAMA, [], LLAMA_8B_BYTES),
        (LLAMA, ["--kv-dtype", "float8"], LLAMA_8B_BYTES // 2),
        ({"text_config": LLAMA | {"head_dim": 64}}, [], LLAMA_8B_BYTES // 2),
        (LLAMA | {"sliding_window": 4096, "use_sliding_window": False}, [], LLAMA_8B_BYTES),
        (LLAMA | LATENT | {"num_hidden_layers": 61}, [], 70272),
        ({"model_type": "gpt_bigcode", "n_layer": 2, "n_head": 4, "n_embd": 64}, [], 128),
        (LLAMA | {"sliding_window": 4096}, [], "sliding window"),
        (LLAMA | {"layer_types": ["linear_attention"]}, [], "linear_attention"),
        (LLAMA | {"model_type": "jamba"}, [], "'jamba' is not known"),
        (LLAMA | LATENT | {"index_head_dim": 128}, [], "index_head_dim"),
        ({"model_type": "llama"}, [], "lacks num_hidden_layers"),
    ],
)
def test_a_config_is_sized_or_refused(cli, tmp_path, config, flags, expected):
    write_lines(tmp_path / "config.json", [config])
    command = ("replay", "hot-prefix", "--model", tmp_path, "--json", *flags)
    if isinstance(expected, str):
        assert expected in cli(*command, status=2)
    else:
        assert json.loads(cli(*command))["bytes_per_token"] == expected
