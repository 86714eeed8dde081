"""Each key that llama.cpp's converter writes is honoured, or changes nothing, or is refused by name."""

import math

import gguf
import pytest
import torch
from support.checkpoints import HYBRID, MOE, make_model, our_logits, random_prompt, relative_error, their_logits
from support.gguf_files import write_gguf

from fusedops import LLM, models
from fusedops.models.loader.opening import read_generation_config

PROMPT = random_prompt(20)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


def written(tmp_path, model, settings, without=()):
    """A key without a known prefix goes under the architecture's name. A value of None removes the key."""

    def edit(writer):
        for key, value in settings.items():
            name = key if key.startswith(("general.", "prism.", "tokenizer.")) else f"{writer.arch}.{key}"
            writer.kv_data[0].pop(name, None)
            if value is not None:
                writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
        for name in [name for name in writer.tensors[0] if name.startswith(without)]:
            del writer.tensors[0][name]

    return write_gguf(model, tmp_path / "model.gguf", edit=edit)


@pytest.mark.parametrize(
    ("fields", "settings"),
    [
        (MOE, {"expert_shared_feed_forward_length": 0, "expert_group_count": 1, "expert_gating_func": 1}),
        (MOE, {"expert_weights_norm": True, "expert_used_count": [3] * 3, "attention.head_count_kv": [2] * 3}),
        (MOE | {"attention_bias": True}, {}),
        ({}, {"attention.sliding_window": 0, "rope.freq_base_swa": 5.0, "attention.rope_pattern": [True] * 3}),
        ({}, {"attention.causal": True, "final_logit_softcapping": 0.0, "attention.layer_norm_epsilon": 1e-5}),
        ({}, {"rope.scaling.type": "none", "rope.scaling.factor": 2.0, "rope.scaling.yarn_beta_fast": 8.0}),
        (HYBRID, {"attention.recurrent_layers": None, "full_attention_interval": 2}),
        (HYBRID | {"layer_types": ["full_attention", *["linear_attention"] * 3]}, {}),
        ({"rope_scaling": YARN | {"truncate": False}}, {"rope.scaling.yarn_truncate": False}),
        ({"rope_scaling": YARN | {"attention_factor": 1.4}}, {"rope.scaling.yarn_attn_factor": 1.4}),
        (
            {"rope_scaling": YARN | {"attention_factor": 0.75 * (1 + 0.1 * math.log(4)), "beta_fast": 8.0}},
            {"rope.scaling.yarn_attn_factor": 0.75, "rope.scaling.yarn_beta_fast": 8.0},
        ),
        (
            {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
            {"rope.scaling.type": None, "rope.scaling.factor": None, "rope.scale_linear": 2.0},
        ),
    ],
    ids=lambda given: " ".join(given)[:60],
)
def test_settings_that_are_honoured_or_off(tmp_path, fields, settings):
    theirs = make_model(**{"head_dim": 32} | fields)
    ours = models.load(written(tmp_path, theirs, settings))
    assert relative_error(our_logits(ours, PROMPT, 17), their_logits(theirs, PROMPT, 17)) < 1e-4


def test_the_block_that_predicts_a_further_token_is_left_out(tmp_path):
    def add_block(writer):
        writer.add_block_count(5)
        writer.add_uint32("qwen35.nextn_predict_layers", 1)
        for name in ("attn_norm", "nextn.eh_proj", "nextn.enorm"):
            writer.add_tensor(f"blk.4.{name}.weight", torch.ones(96).numpy())

    ours = models.load(write_gguf(theirs := make_model(**HYBRID), tmp_path / "model.gguf", edit=add_block))
    assert relative_error(our_logits(ours, PROMPT, 17), their_logits(theirs, PROMPT, 17)) < 1e-4


def test_a_llama_with_biases_on_q_k_and_v_alone(tmp_path):
    theirs = make_model("llama", attention_bias=True, num_hidden_layers=1)
    torch.nn.init.zeros_(theirs.model.layers[0].self_attn.o_proj.bias)
    ours = models.load(written(tmp_path, theirs, {}, without="blk.0.attn_output.bias"))
    assert relative_error(our_logits(ours, PROMPT, 17), their_logits(theirs, PROMPT, 17)) < 1e-4


@pytest.mark.parametrize(
    ("settings", "without", "cause"),
    [
        ({"prism.hadamard.version": 1}, (), "prism.hadamard.version"),
        ({"expert_gating_func": 2}, (), "expert_gating_func"),
        ({"expert_group_count": 2}, (), "expert_group_count"),
        ({"attention.rope_pattern": [True, False, True]}, (), "rope_pattern"),
        ({"attention.rope_pattern": [False] * 3}, (), "rope_pattern"),
        ({"rope.scaling.attn_factor": 1.2}, (), "attn_factor"),
        ({"rope.scaling.yarn_ext_factor": 0.5}, (), "yarn_ext_factor"),
        ({"rope.scaling.type": "longrope"}, (), "missing tensor rope_factors_short"),
        ({"embedding_length_out": 8}, (), "embedding_length_out"),
        ({"classifier.output_labels": ["yes", "no"]}, (), "classifier.output_labels"),
        ({"general.type": "mmproj", "general.architecture": "clip"}, (), "mmproj"),
        ({"nextn_predict_layers": 1}, ("blk.0", "blk.1"), "only the multi-token prediction"),
        ({}, "", "no weights"),
    ],
    ids=str,
)
def test_settings_that_are_refused(tmp_path, settings, without, cause):
    with pytest.raises(ValueError, match=cause):
        models.load(written(tmp_path, make_model(**MOE), settings, without))


def test_an_adapter_in_gguf_is_refused(tmp_path):
    path = write_gguf(make_model(), tmp_path / "model.gguf")
    with pytest.raises(ValueError, match="give the folder that PEFT saved"):
        models.load(path, adapter=path)


def test_a_big_endian_file_says_so(tmp_path):
    with pytest.raises(ValueError, match="big-endian"):
        models.load(write_gguf(make_model(), tmp_path / "model.gguf", endianess=gguf.GGUFEndian.BIG))


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        ({"mirostat": 0, "mirostat_tau": 5.0, "mirostat_eta": 0.1, "xtc_probability": 0.0, "xtc_threshold": 0.1}, None),
        ({"penalty_last_n": 64, "top_k": 20}, {"top_k": 20, "do_sample": True}),
        ({"penalty_last_n": -1, "penalty_repeat": 1.5}, {"repetition_penalty": 1.5}),
        ({"penalty_last_n": 0, "penalty_repeat": 1.5}, None),
    ],
)
def test_a_sampler_that_is_off_changes_nothing(tmp_path, sampling, expected):
    path = written(tmp_path, make_model(), {f"general.sampling.{key}": value for key, value in sampling.items()})
    assert read_generation_config(path) == expected
    LLM(path)


def test_tokens_to_suppress_are_not_ignored(tmp_path):
    with pytest.raises(ValueError, match="suppress_tokens"):
        LLM(written(tmp_path, make_model(), {"tokenizer.ggml.suppress_tokens": [5]}))
