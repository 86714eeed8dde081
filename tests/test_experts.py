"""Routing, and Qwen3-MoE checkpoints in each layout. test_parity.py holds the model to transformers."""

import math

import pytest
import torch
from checkpoints import (
    MOE,
    edit_json,
    edit_tensors,
    make_model,
    our_logits,
    random_prompt,
    relative_error,
    save_as_fp8,
    save_stacked,
    their_logits,
)
from hypothesis import given
from hypothesis import strategies as st
from inputs import FLOATS, FP32, randn
from oracles import assert_close, same_bits
from safetensors.torch import load_file

from fusedops import models
from fusedops.ops.routing import combine_routes, route_tokens

IDS = random_prompt(30)
EXPERT = "model.layers.0.mlp.experts.3.up_proj.weight"


def check_routing(x, logits, top_k, normalise):
    rows, weights, sizes, places = route_tokens(x, logits, top_k, normalise)
    chosen = [sorted(range(len(row)), key=lambda e, row=row: (-row[e], e))[:top_k] for row in logits.tolist()]
    routes = sorted((expert, token, i) for token, experts in enumerate(chosen) for i, expert in enumerate(experts))
    experts, tokens, ranks = torch.tensor(routes, dtype=torch.int64).view(-1, 3).T
    assert sizes.tolist() == experts.bincount(minlength=logits.shape[1]).tolist()
    assert places[tokens, ranks].tolist() == list(range(len(routes)))
    assert same_bits(rows, x[tokens])
    expected = logits.double().softmax(1)[tokens, experts]
    if normalise:
        expected /= torch.zeros(len(x), dtype=torch.float64).index_add(0, tokens, expected)[tokens]
    assert_close(weights, expected, FP32, error=2e-6)

    residual, results = randn(*x.shape), randn(*rows.shape, dtype=x.dtype)
    total, magnitude = (
        f(residual.double()).index_add(0, tokens, f(results.double())) for f in (torch.clone, torch.abs)
    )
    assert_close(combine_routes(residual, results, places), total, FP32, magnitude)


@given(
    seed=st.integers(0, 999), tokens=st.integers(0, 20), width=st.integers(0, 70), top_k=st.integers(1, 10),
    others=st.integers(0, 140), dtype=st.sampled_from(FLOATS), normalise=st.booleans(), strided=st.booleans(),
)  # fmt: skip
def test_routing(backend, seed, tokens, width, top_k, others, dtype, normalise, strided):
    torch.manual_seed(seed)
    x, logits = randn(tokens, width, dtype=dtype), (randn(tokens, top_k + others) * 4).round() / 4  # With many ties.
    if strided:
        x, logits = (tensor.T.contiguous().T for tensor in (x, logits))
    check_routing(x, logits, top_k, normalise)


@pytest.mark.parametrize(("tokens", "width", "experts", "top_k"), [(70, 2048, 128, 8), (2, 8, 80, 70)])
def test_routing_at_larger_sizes(backend, tokens, width, experts, top_k):
    check_routing(randn(tokens, width, dtype=torch.bfloat16), randn(tokens, experts), top_k, True)


def test_a_token_with_nan_logits_still_takes_distinct_experts(backend):
    logits = torch.tensor([[math.nan] * 4, [-math.inf] * 4, [0, 1, -math.inf, 1]])
    _, weights, sizes, places = route_tokens(randn(3, 8), logits, 2, True)
    assert sizes.tolist() == [2, 3, 0, 1]
    assert sorted(places.flatten().tolist()) == list(range(6))
    assert weights[places[2]].tolist() == [0.5, 0.5]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: route_tokens(randn(2, 8), randn(2, 4), 5, True), "route_tokens: top_k must be from 1 to 4, got 5"),
        (lambda: route_tokens(randn(2, 8), randn(3, 4), 1, True), r"logits must have shape \[2, 4\]"),
        (lambda: route_tokens(randn(40_000, 1), randn(40_000, 2), 2, True), "at most 65536, got 80000"),
        (lambda: combine_routes(randn(2, 8), randn(3, 8), torch.zeros(2, 2).int()), r"rows must have shape \[4, 8\]"),
    ],
)
def test_bad_arguments(backend, call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.fixture
def published(tmp_path):
    make_model(**MOE).save_pretrained(tmp_path)
    assert EXPERT in load_file(tmp_path / "model.safetensors")
    return tmp_path


@pytest.mark.parametrize("quant", [None, "fp8", "int8", "int4"])
def test_both_layouts_give_the_same_logits(published, tmp_path, quant):
    save_stacked(make_model(**MOE), tmp_path / "stacked")
    separate, stacked = (models.load(folder, quant=quant) for folder in (published, tmp_path / "stacked"))
    assert torch.equal(our_logits(separate, IDS, 20), our_logits(stacked, IDS, 20))
    experts = stacked._layers[0].mlp
    assert (experts.router.quant, experts.gate_up.quant, experts.down.quant) == (None, quant, quant)


@pytest.mark.parametrize(("quant", "bound"), [("int8", 0.05), ("fp8", 0.15), ("int4", 0.3)])
def test_low_bit_experts_stay_close(tmp_path, quant, bound):
    theirs = make_model(**MOE, initializer_range=0.04)
    theirs.save_pretrained(tmp_path)
    error = relative_error(our_logits(models.load(tmp_path, quant=quant), IDS, 20), their_logits(theirs, IDS, 20))
    assert bound / 20 < error < bound


@pytest.mark.parametrize("stacked", [False, True])
def test_fp8_experts_keep_their_values_and_scales(tmp_path, stacked):
    theirs = make_model(**MOE | {"moe_intermediate_size": 256}, hidden_size=192, initializer_range=0.05)
    save_as_fp8(theirs, tmp_path, stacked)
    model = models.load(tmp_path)
    assert model._layers[0].mlp.down.quant == "fp8"
    assert relative_error(our_logits(model, IDS, 20), their_logits(theirs, IDS, 20)) < 1e-4


def test_a_step_is_charged_only_for_the_experts_that_it_reads(published):
    model, expert = models.load(published), 4 * 3 * 96 * 64
    assert model.bytes_per_step([0]) - model.bytes_per_step([]) == 3 * MOE["num_experts_per_tok"] * expert
    assert model.bytes_per_step([0] * 999) - model.bytes_per_step([]) == 3 * MOE["num_experts"] * expert


def test_bad_checkpoints(published):
    edit_tensors(published, {EXPERT: None})
    with pytest.raises(ValueError, match=f"missing tensor {EXPERT}"):
        models.load(published)
    edit_json(published / "config.json", num_experts_per_tok=9)
    with pytest.raises(ValueError, match="unsupported num_experts_per_tok 9; it must be from 1 to 8"):
        models.load(published)
