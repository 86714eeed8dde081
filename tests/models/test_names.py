"""A folder that transformers loads with every weight used loads here too, whatever saved it."""

import re
from unittest import mock

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.checkpoints import (
    edit_json,
    edit_tensors,
    make_model,
    our_logits,
    random_prompt,
    relative_error,
    their_logits,
)

from fusedops import models

IDS = random_prompt(8)


def assert_loads(folder, theirs):
    assert relative_error(our_logits(models.load(folder), IDS, 6), their_logits(theirs, IDS, 6)) < 1e-4


RENAMES = {
    "a bare decoder": (r"^model\.", ""),
    "torch.compile": ("^", "_orig_mod."),
    "DDP": ("^", "module."),
    "PEFT": ("^", "base_model.model."),
    "activation checkpointing": (r"(layers\.\d+)", r"\1._checkpoint_wrapped_module"),
    "FSDP": (r"(layers\.\d+)", r"\1._fsdp_wrapped_module"),
    "only the head of a tied pair": ("model.embed_tokens", "lm_head"),
}


@pytest.mark.parametrize("saver", RENAMES)
def test_other_names(tmp_path, saver):
    (theirs := make_model(tie_word_embeddings=True)).save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors |= {f"model.rotary_emb.{name}": torch.ones(2) for name in ("inv_freq", "cos_cached", "sin_cached")}
    save_file({re.sub(*RENAMES[saver], name): t.clone() for name, t in tensors.items()}, tmp_path / "model.safetensors")
    assert_loads(tmp_path, theirs)


def test_a_tensor_under_two_names_is_refused(tmp_path):
    make_model().save_pretrained(tmp_path)
    edit_tensors(tmp_path, {"module.model.norm.weight": torch.ones(96)})
    with pytest.raises(ValueError, match="stored twice"):
        models.load(tmp_path)


def test_one_file_saved_over_shards(tmp_path):
    make_model(initializer_range=0.01).save_pretrained(tmp_path, max_shard_size="100KB")
    index = (tmp_path / "model.safetensors.index.json").read_bytes()
    (theirs := make_model()).save_pretrained(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_bytes(index)
    assert_loads(tmp_path, theirs)


@pytest.mark.parametrize("is_zip", [True, False])
def test_pytorchs_own_files(tmp_path, is_zip):
    (theirs := make_model(tie_word_embeddings=True)).config.save_pretrained(tmp_path)
    torch.save(theirs.state_dict(), tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    assert_loads(tmp_path, theirs)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"num_hidden_layers": 10**8}, "num_hidden_layers 100000000; it must be .* to 1024"),
        ("config.json", {"num_labels": 10**8}, "num_labels"),
        ("config.json", {"rope_parameters": ..., "rope_theta": 0}, "rope_theta 0"),
        ("config.json", {"rope_scaling": "yarn"}, "rope_scaling 'yarn'"),
        ("generation_config.json", {"eos_token_id": "</s>"}, "eos_token_id"),
    ],
)
def test_an_error_names_the_file_and_the_field(tmp_path, file, changes, message):
    make_model().save_pretrained(tmp_path)
    edit_json(tmp_path / file, **changes)
    with pytest.raises(ValueError, match=f"/{file}: unsupported {message}"):
        models.load(tmp_path)


def test_a_gated_repository_gives_the_advice_to_log_in(monkeypatch):
    error = huggingface_hub.errors.GatedRepoError("401\nAccess is restricted.", response=mock.MagicMock(headers={}))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", mock.Mock(side_effect=error))
    with pytest.raises(OSError, match=r"Access is restricted.*hf auth login"):
        models.load("someone/model")


def test_a_large_key_bias_with_an_fp8_cache_is_refused(tmp_path):
    make_model("qwen2").save_pretrained(tmp_path)
    models.load(tmp_path, cache_dtype="fp8")
    name = "model.layers.1.self_attn.k_proj.bias"
    edit_tensors(tmp_path, {name: torch.full_like(load_file(tmp_path / "model.safetensors")[name], 50)})
    models.load(tmp_path)
    with pytest.raises(ValueError, match="biases of up to 50, which an FP8 cache"):
        models.load(tmp_path, cache_dtype="fp8")
