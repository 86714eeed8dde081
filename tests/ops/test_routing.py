"""route_tokens and combine_routes."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.inputs import FLOATS, randn
from support.oracles.routing import check_routing

from fusedops import combine_routes, route_tokens


@given(
    seed=st.integers(0, 999), tokens=st.integers(0, 20), width=st.integers(0, 70), top_k=st.integers(1, 10),
    others=st.integers(0, 140), dtype=st.sampled_from(FLOATS), normalize=st.booleans(), strided=st.booleans(),
)  # fmt: skip
def test_routing(backend, seed, tokens, width, top_k, others, dtype, normalize, strided):
    torch.manual_seed(seed)
    x, logits = randn(tokens, width, dtype=dtype), (randn(tokens, top_k + others) * 4).round() / 4  # With many ties.
    if strided:
        x, logits = (tensor.T.contiguous().T for tensor in (x, logits))
    check_routing(x, logits, top_k, normalize)


@pytest.mark.parametrize(("tokens", "width", "experts", "top_k"), [(70, 2048, 128, 8), (2, 8, 80, 70)])
def test_routing_at_larger_sizes(backend, tokens, width, experts, top_k):
    check_routing(randn(tokens, width, dtype=torch.bfloat16), randn(tokens, experts), top_k, True)


def test_a_token_with_nan_logits_still_takes_distinct_experts(backend):
    logits = torch.tensor([[math.nan] * 4, [-math.inf] * 4, [0, 1, -math.inf, 1]])
    _, weights, sizes, places = route_tokens(randn(3, 8), logits, 2)
    assert sizes.tolist() == [2, 3, 0, 1]
    assert sorted(places.flatten().tolist()) == list(range(6))
    assert weights[places[2]].tolist() == [0.5, 0.5]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: route_tokens(randn(2, 8), randn(2, 4), 5), "route_tokens: top_k must be from 1 to 4, got 5"),
        (lambda: route_tokens(randn(2, 8), randn(3, 4), 1), r"logits must have shape \[2, 4\]"),
        (lambda: route_tokens(randn(40_000, 1), randn(40_000, 2), 2), "at most 65536, got 80000"),
        (lambda: combine_routes(randn(2, 8), randn(3, 8), torch.zeros(2, 2).int()), r"rows must have shape \[4, 8\]"),
    ],
)
def test_bad_arguments(backend, call, message):
    with pytest.raises(ValueError, match=message):
        call()
