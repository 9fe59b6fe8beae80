import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvcache import Decoder, Store
from tests.plain import PlainCheckpoints, plain_states
from tests.support import TOKEN_BYTES, traces

PLAIN = dict.fromkeys(["none", "all", "longest"], PlainCheckpoints)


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
