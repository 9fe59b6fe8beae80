import copy
import json
import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvcache import Decoder, InputError
from tests.plain import plain_states
from tests.support import TOKEN_BYTES, prompt, shared


def test_matches_the_archived_states():
    archived = json.loads(shared("reference/states.json").read_text())
    for seed, expected in archived["last_state_by_seed"].items():
        states, _ = Decoder(int(seed)).full(archived["tokens"])
        np.testing.assert_allclose(states[-1], expected, rtol=0, atol=1e-12)


@given(
    st.integers(0, 99),
    st.integers(1, 20),
    st.integers(1, 3),
    st.integers(1, 50),
    st.integers(1, 200),
)
def test_matches_a_plain_decoder_of_any_shape(seed, dim, layers, vocab, length):
    tokens = prompt(seed, length, vocab)
    states, _ = Decoder(seed, dim, layers, vocab).full(tokens)
    expected = plain_states(tokens, seed, dim, layers, vocab)
    np.testing.assert_allclose(states, expected, rtol=0, atol=1e-12)


def test_kv_is_keys_values_and_positions(model):
    _, kv = model.full(prompt(0, 100))
    assert kv.nbytes == 100 * TOKEN_BYTES == 100 * model.bytes_per_token
    assert kv[:, :, -1].view(np.int64).tolist() == [list(range(100))] * 2


def test_memory_is_linear_in_the_length():
    def peak_bytes(length):
        model, tokens = Decoder(), prompt(0, length)
        tracemalloc.start()
        model.full(tokens)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak

    assert peak_bytes(4000) < 12 * peak_bytes(400)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_decoder_and_its_copies_cannot_change(model, clone):
    for each in (model, clone(model)):
        assert each.identity == model.identity
        for weights in (each.embedding, each.projections):
            with pytest.raises(ValueError, match="read-only"):
                weights[0] += 1
            with pytest.raises(ValueError, match="WRITEABLE"):
                weights.flags.writeable = True
        with pytest.raises(AttributeError, match="can't be changed"):
            each.position_base = 5.0
        with pytest.raises(AttributeError, match="can't be changed"):
            each.__init__(seed=8)


def test_from_weights_keeps_its_own_copy(model):
    embedding = model.embedding.copy()
    loaded = Decoder.from_weights(embedding, model.projections)
    embedding += 1
    assert loaded.identity == loaded.digest() == model.identity


@pytest.mark.parametrize("name", ["dim", "layers", "vocab", "position_base"])
def test_a_bad_shape_is_named(name):
    with pytest.raises(InputError, match=name):
        Decoder(**{name: 0})
