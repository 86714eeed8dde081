"""The CPU's sampling kernel, and the same rules in PyTorch's ops, against transformers' distribution."""

import math

import pytest
import torch
from backends import ISAS, use_isa
from distributions import assert_follows, filtered
from hypothesis import given
from hypothesis import strategies as st

from fusedops.models import devices, sampling
from fusedops.models.sampling import Draw, Settings
from fusedops.models.transfers import Upload


@pytest.fixture(params=[*ISAS, "torch"])
def sampler(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setitem(devices.TRAITS, "cpu", devices.TRAITS["cuda"])
        yield
    else:
        yield from use_isa(request.param)


def sample(logits, draws):
    """A draw's history must hold the token that gave its logits."""
    plan = sampling.plan_for(draws, logits.shape[1], 32)
    inputs = Upload(sampling.draw_arrays(draws, len(draws), plan, logits.shape[1]), logits.device).tensors
    last = torch.tensor([(draw.history[-1] if draw.history else 0, len(draw.history) - 1) for draw in draws]).int()
    return sampling.sample(logits.contiguous(), inputs, plan, *last.T, lambda tokens: tokens)


@pytest.mark.parametrize(
    "settings",
    [
        Settings(1.0),
        Settings(0.5, min_p=0.01),
        Settings(1.0, top_k=7),
        Settings(2.0, top_k=100, top_p=0.7),
        Settings(1.0, top_p=0.9, min_p=0.05),
        Settings(1.0, top_k=9, repetition_penalty=1.5, presence_penalty=0.7),
    ],
    ids=str,
)
def test_chi_squared(sampler, settings):
    logits = torch.randn(1301) * 2
    prompt, answer = logits.topk(5).indices.tolist(), logits.topk(7).indices[3:].tolist() * 2
    draws = [
        Draw(settings, uniform, prompt + answer, len(prompt))
        for uniform in [sampling.uniform_for(0, i) for i in range(4000)]
    ]
    tokens = sample(logits.expand(4000, -1), draws).tokens
    assert_follows(tokens.bincount(minlength=1301), filtered(logits, prompt, answer, **settings._asdict()))


some_settings = st.builds(
    Settings, st.sampled_from([0.0, 0.1, 1.0, 30.0]), st.sampled_from([0, 0, 1, 3, 64, 65, 5000]),
    st.sampled_from([1.0, 1.0, 0.95, 0.3, 1e-9]), st.sampled_from([0.0, 0.0, 0.1, 1.0]), st.just(1.0), st.just(0.0),
)  # fmt: skip


@given(
    seed=st.integers(0, 999), vocab=st.integers(1, 1500),
    rows=st.lists(st.tuples(some_settings, st.sampled_from([0.0, 1.0]) | st.floats(0, 1)), min_size=1, max_size=4),
)  # fmt: skip
def test_a_token_is_where_its_uniform_falls_whatever_is_beside_it(sampler, seed, vocab, rows):
    logits = torch.randn(len(rows), vocab, generator=torch.Generator().manual_seed(seed)) * 3
    logits[:, 1::7] = -math.inf
    draws = [Draw(*row) for row in rows]
    for row, draw, token in zip(logits, draws, sample(logits, draws).tokens.tolist(), strict=True):
        assert sample(row[None], [draw]).tokens.tolist() == [token]
        if draw.settings.temperature == 0:
            assert token == row.argmax()
            continue
        probabilities = filtered(row, **draw.settings._asdict())
        by_rank = 0 < draw.settings.top_k < vocab or draw.settings.top_p < 1
        earlier = probabilities[row > row[token]].sum() if by_rank else probabilities[:token].sum()
        assert probabilities[token] > 0
        assert earlier - 1e-5 <= draw.uniform <= earlier + probabilities[token] + 1e-5


@pytest.mark.parametrize(
    "settings", [Settings(), Settings(1.0), Settings(1.0, 2, 0.5), Settings(1e-60), Settings(1e60, 0, 0.5)]
)
def test_logits_that_are_not_finite_spoil_only_their_row(sampler, settings):
    logits = torch.tensor([[1, math.nan, 0], [math.inf, 0, 0], [-math.inf] * 3, [-math.inf, 2, -math.inf]])
    assert sample(logits, [Draw(settings, 0.5)] * 4).tokens.tolist() == [-1, -1, -1, 1]


def test_the_presence_penalty_spares_the_prompt(sampler):
    logits, settings = torch.tensor([[1.0, 0.9, 0]] * 2), Settings(presence_penalty=5.0)
    assert sample(logits, [Draw(settings, 0, [2, 0], 2), Draw(settings, 0, [2, 0], 1)]).tokens.tolist() == [0, 1]


def test_log_probabilities_are_the_models_own(sampler):
    logits = torch.randn(2, 50)
    settings = Settings(0.3, 5, repetition_penalty=9.0)
    draws = [Draw(settings, 0.9, [int(logits[0].argmax())], 1, True), Draw(logprobs=True, scored_token=7)]
    tokens, ids, logprobs = sample(logits, draws)
    assert ids[:, 0].tolist() == [int(tokens[0]), 7]
    assert torch.equal(ids[:, 1:], logits.topk(20).indices)
    torch.testing.assert_close(logprobs, logits.log_softmax(1).gather(1, ids))
