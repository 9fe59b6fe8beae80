import json
import subprocess
import sys

import pytest

from kvcache import InputError
from kvcache.pretrained.tokenizer import ChatTokenizer
from kvcache.traces.read import read_trace
from tests.support import ROOT, hub_model, shared, write_lines

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOOL = {"name": "get_weather", "parameters": {"type": "object", "properties": {}}}
ASK = {"role": "user", "content": "Is it cold?"}


@pytest.fixture(scope="module")
def stock():
    return pytest.importorskip("transformers").AutoTokenizer.from_pretrained(hub_model(SMOL))


@pytest.fixture
def read(stock, tmp_path):
    """Rows in, and each request's scope and decoded prompt out."""

    def read(rows, model=stock.name_or_path):
        trace = read_trace([write_lines(tmp_path / "t", rows)], None, lambda: ChatTokenizer(model))
        return [(each.scope, stock.decode(each.tokens)) for each in trace.requests]

    return read


def test_messages_batches_and_parts_go_through_the_template(read, stock):
    expected = stock.apply_chat_template([ASK], add_generation_prompt=True, tokenize=False)
    parts = {"role": "User", "content": [{"type": "text", "text": ASK["content"]}]}
    rows = [{"messages": [ASK]}, {"body": {"model": "m", "messages": [parts]}, "scope": "b"}]
    assert read(rows) == [("all", expected), ("b/m", expected)]


def test_prompt_lines_get_no_template(read):
    assert read([{"prompt": "Once upon"}]) == [("all", "Once upon")]


def test_sharegpt_gives_a_request_for_each_model_turn_with_its_tools(read):
    turns = [
        ("human", "Hi"),
        ("function_call", '{"name": "call_me"}'),
        ("observation", "3°"),
        ("gpt", "Yes"),
    ]
    record = {
        "conversations": [{"from": f, "value": v} for f, v in turns],
        "tools": json.dumps([TOOL]),
    }
    (_, first), (_, second) = read([record])
    assert "get_weather" in first
    assert second.startswith(first)
    assert "call_me" in second
    assert "Yes" not in second


def test_a_template_that_knows_tools_places_them_itself(read, stock, tmp_path):
    stock.save_pretrained(tmp_path / "model")
    template = "{{ messages[0].content }} with {{ tools[0].function.name }}"
    (tmp_path / "model/chat_template.jinja").write_text(template)
    row = {"messages": [ASK], "tools": [{"type": "function", "function": TOOL}]}
    assert read([row], str(tmp_path / "model")) == [("all", "Is it cold? with get_weather")]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": []}, "field messages: expected at least one"),
        ({"messages": [{"role": "robot", "content": ""}]}, r"messages\[0\].role"),
        ({"messages": [ASK | {"content": [{"type": "image_url"}]}]}, r"content\[0\].text: missing"),
        ({"body": {"input": "embed me"}}, "field body.messages: missing"),
        ({"messages": [ASK], "tools": "not JSON"}, "field tools"),
        ({"prompt": "\ud800"}, "field prompt: .*surrogate"),
    ],
)
def test_a_bad_row_names_its_field(read, row, message):
    with pytest.raises(InputError, match=f"line 1, .*{message}"):
        read([row])


def test_a_config_alone_is_no_tokenizer(read):
    with pytest.raises(InputError, match="tokenizer"):
        read([{"prompt": "Hi"}], str(ROOT / "benchmarks/shapes/llama-8b.json"))


def test_replay_of_a_public_chat_file(cli, stock):
    path = shared("traces/sharegpt/glaive_toolcall_en_demo.json")
    roles = [
        turn["from"] for each in json.loads(path.read_text()) for turn in each["conversations"]
    ]
    answer = json.loads(cli("replay", path, "--model", SMOL, "--policies", "paged-lru", "--json"))
    assert answer["requests"] == roles.count("gpt") + roles.count("function_call")
    assert answer["bytes_per_token"] == 30 * 2 * 3 * 64 * 2
    assert 0.4 < answer["ceiling"] < 0.9


def test_a_missing_extra_is_one_line(tmp_path):
    program = (
        "import sys; sys.modules['torch'] = None; import kvcache.__main__ as m; sys.exit(m.main())"
    )
    command = [sys.executable, "-c", program, "run", "--out", tmp_path / "run", "--model", SMOL]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 2
    [line] = done.stderr.splitlines()
    assert 'pip install ".[pretrained]"' in line
