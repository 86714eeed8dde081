"""Qwen3-MoE checkpoints in each layout. test_parity.py holds the model to transformers."""

import pytest
import torch
from safetensors.torch import load_file
from support.checkpoints import (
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

from fusedops import models

IDS = random_prompt(30)
EXPERT = "model.layers.0.mlp.experts.3.up_proj.weight"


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
    experts = stacked._decoder.blocks[0].mlp
    assert [part.weight.quant for part in (*experts.router.parts, *experts.gate_up, experts.down)] == [
        None,
        quant,
        quant,
    ]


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
    assert model._decoder.blocks[0].mlp.down.weight.quant == "fp8"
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
    with pytest.raises(ValueError, match="unsupported num_experts_per_tok 9; it must be at most the 8 experts"):
        models.load(published)
