import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from kvcache.traces.text.splitting import PieceEncoder
from tests.support import hub_model

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small", "FacebookAI/roberta-base"]


@pytest.fixture(scope="module", params=MODELS)
def backend(request):
    return tokenizers.Tokenizer.from_file(
        f"{hub_model(request.param, weights=False)}/tokenizer.json"
    )


FRAGMENTS = [
    "<|im_start|>",
    "<|im_end|>",
    "</s>",
    "<mask>",
    "<|im_",
    "\n",
    "\n\n",
    " ",
    "it's",
    "a word",
    ".",
    "é",
    "12",
    "so on " * 170,
]


@given(st.lists(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join), max_size=6))
def test_pieces_give_the_very_same_tokens_as_the_whole(backend, texts):
    encoder = PieceEncoder(backend, "")
    encoder._checks_left = 0  # its own check would hide a wrong cut
    for text in [*texts, "".join(texts)]:
        assert encoder.encode(text).tolist() == backend.encode(text, add_special_tokens=False).ids
