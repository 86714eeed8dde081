"""The op that chooses tokens, against the distribution of transformers' processors in float64."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fusedops.ops.sampling import sample_tokens


def sample(logits, *rows, allowed=None):
    """Each row is a temperature, top_k, top_p, min_p and a uniform number."""
    return sample_tokens(logits, torch.tensor(rows, dtype=torch.float32), allowed).tolist()


def assert_is_where_the_uniform_falls(token, logits, temperature, top_k, top_p, min_p, uniform):
    if temperature == 0:
        assert token == logits.argmax()
        return
    ranked, ids = (logits.double() / temperature).sort(descending=True, stable=True)
    weights = (ranked - ranked[0]).exp()[: top_k or None]
    earlier = (weights.cumsum(0) - weights) / weights.sum()
    weights = weights * (earlier < top_p if top_p < 1 else 1) * (weights >= min_p)
    if not (top_k or top_p < 1):
        weights, ids = weights[ids.argsort()], torch.arange(len(ids))
    place, ends = ids.tolist().index(token), weights.cumsum(0) / weights.sum()
    assert weights[place] > 0
    assert (ends[place - 1] if place else 0) - 1e-4 <= uniform <= ends[place] + 1e-4


filters = st.tuples(
    st.sampled_from([0.0, 0.1, 1.0, 30.0]), st.sampled_from([0, 0, 1, 3, 64, 65, 5000]),
    st.sampled_from([1.0, 1.0, 0.95, 0.3, 1e-9]), st.sampled_from([0.0, 0.0, 0.1, 1.0]),
    st.sampled_from([0.0, 1.0]) | st.floats(0, 1),
)  # fmt: skip


@given(seed=st.integers(0, 999), vocab=st.integers(1, 1500), rows=st.lists(filters, min_size=1, max_size=3))
def test_a_token_is_where_its_uniform_falls(backend, seed, vocab, rows):
    logits = torch.randn(len(rows), vocab + 1, generator=torch.Generator().manual_seed(seed))[:, 1:] * 3
    logits[:, 1::7] = -math.inf
    for token, own_logits, row in zip(sample(logits, *rows), logits, rows, strict=True):
        assert_is_where_the_uniform_falls(token, own_logits, *row)


@pytest.mark.parametrize("kind", ["peaked", "flat", "tied", "all equal"])
def test_a_real_vocabulary(backend, kind):
    noise = torch.randn(151_936)
    logits = {"peaked": noise * 4, "flat": noise / 50, "tied": noise.round(), "all equal": noise * 0}[kind]
    rows = [
        (0, 0, 1, 0, 0),
        (0.6, 0, 1, 0, 0.7),
        (0.6, 20, 0.93, 0, 0.33),
        (1, 0, 0.9, 0.001, 0.9),
        (2, 9000, 0.9, 0, 0.6),
    ]
    for token, row in zip(sample(logits.expand(len(rows), -1), *rows), rows, strict=True):
        assert_is_where_the_uniform_falls(token, logits, *row)


@given(seed=st.integers(0, 999), vocab=st.integers(1, 300), row=filters)
def test_a_token_that_is_not_allowed_has_no_weight(backend, seed, vocab, row):
    torch.manual_seed(seed)
    logits, allowed = torch.randn(1, vocab) * 3, torch.randint(-(2**31), 2**31, (1, -(-vocab // 32))).int()
    is_allowed = torch.tensor([allowed[0, token // 32] >> token % 32 & 1 for token in range(vocab)]).bool()
    expected = sample(logits.masked_fill(~is_allowed, -math.inf), row)
    assert sample(logits.masked_fill(~is_allowed, math.nan), row, allowed=allowed) == expected


@pytest.mark.parametrize("settings", [(0, 0, 1), (1, 0, 1), (1, 2, 0.5), (1e-37, 0, 1), (1e38, 0, 0.5)], ids=str)
def test_logits_that_are_not_finite_spoil_only_their_row(backend, settings):
    logits = torch.tensor([[1, math.nan, 0], [math.inf, 0, 0], [-math.inf] * 3, [-math.inf, 2, -math.inf]])
    assert sample(logits, *[(*settings, 0, 0.5)] * 4) == [-1, -1, -1, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(2, 0), torch.ones(2, 5)), "vocab must be from 1 to"),
        ((torch.ones(2, 9), torch.ones(3, 5)), r"filters must have shape \[2, 5\]"),
        ((torch.ones(2, 33), torch.ones(2, 5), torch.ones(2, 1).int()), r"allowed must have shape \[2, 2\]"),
    ],
)
def test_bad_arguments(backend, arguments, message):
    with pytest.raises(ValueError, match=message):
        sample_tokens(*arguments)
