"""Each key of a checkpoint's settings is honoured, or harmless, or refused by name."""

import dataclasses
import json
import math

import pytest
import torch
import transformers
from support.checkpoints import (
    BEYOND_LLAMA,
    HYBRID,
    HYBRID_MOE,
    MOE,
    edit_json,
    make_model,
    our_logits,
    random_prompt,
    relative_error,
    their_logits,
)

from fusedops import models
from fusedops.models.families import FAMILIES, fields
from fusedops.models.loader.config import parse_config

IDS = random_prompt(24)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 1e4}
UNKNOWN = {"frobnicate": 2}
GPTQ, TENSORS = {"quant_method": "gptq", "bits": 4}, {"quant_method": "compressed-tensors"}
SIZES = {"qwen3_moe": MOE, "qwen3_5_text": HYBRID, "qwen3_5_moe_text": HYBRID_MOE, "qwen3_next": HYBRID_MOE}
SIZES |= BEYOND_LLAMA


def quantized(settings):
    return {"quantization_config": settings}


def config_of(model_type="qwen3", **changes):
    return parse_config({"model_type": model_type, **changes})


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        *(
            (changes, "frobnicate")
            for changes in (
                {"rope_parameters": UNKNOWN},
                {"rope_scaling": YARN | UNKNOWN},
                quantized(GPTQ | UNKNOWN),
                quantized(GPTQ | {"dynamic": {"+:.*mlp.*": UNKNOWN}}),
                quantized({"quant_method": "awq"} | UNKNOWN),
                quantized({"quant_method": "fp8"} | UNKNOWN),
                quantized(TENSORS | UNKNOWN),
                quantized(TENSORS | {"sparsity_config": UNKNOWN}),
                quantized(TENSORS | {"transform_config": UNKNOWN}),
                quantized(TENSORS | {"config_groups": {"group_0": UNKNOWN}}),
                quantized(TENSORS | {"config_groups": {"group_0": {"weights": UNKNOWN}}}),
            )
        ),
        (quantized(GPTQ | {"rotation": "hadamard"}), "rotation"),
        (quantized({"quant_method": "fp8", "fmt": "e5m2"}), "fmt"),
        (quantized({"quant_method": "fp8", "weight_scale_semantics": "inverse"}), "weight_scale_semantics"),
        ({"is_causal": False}, "is_causal"),
        ({"model_type": "qwen3_5", "is_causal": False, "text_config": {}}, "is_causal"),
        ({"model_type": "qwen3_5", "text_config": {"is_causal": False}}, "is_causal"),
        ({"attention_chunk_size": 8}, "attention_chunk_size"),
        ({"per_layer_config": {"0": {"sliding_window": 4}}}, "per_layer_config"),
        ({"model_type": "llama", "layer_types": ["chunked_attention"] * 32}, "chunked_attention"),
        ({"rope_parameters": {"rope_type": "default", "factor": 2.0}}, "factor"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0, "attn_factor": 0.9}}, "attn_factor"),
        ({"rope_parameters": {"rope_type": "default", "type": "yarn"}}, "yarn"),
        ({"rope_parameters": {"rope_theta": 1e6}, "rope_scaling": {"type": "linear", "factor": 2.0}}, "rope_theta"),
        ({"model_type": "qwen3_next", "full_attention_interval": 0}, "full_attention_interval"),
        (quantized({"quant_method": "mxfp4"} | UNKNOWN), "frobnicate"),
        *(
            ({"model_type": model_type, name: value}, name)
            for model_type, name, value in (
                ("gemma3_text", "final_logit_softcapping", 30.0),
                ("gemma3_text", "attn_logit_softcapping", 50.0),
                ("gemma3_text", "use_bidirectional_attention", True),
                ("gemma3_text", "hidden_activation", "gelu"),
                ("gemma3_text", "sliding_window_pattern", 0),
                ("gemma3_text", "query_pre_attn_scalar", 0),
                ("gemma3_text", "rope_parameters", {"rope_type": "linear", "factor": 2.0}),
                ("qwen3", "rope_parameters", {"full_attention": {"rope_type": "default"}}),
                ("gpt_oss", "swiglu_alpha", 1.0),
                ("granite", "residual_multiplier", 0),
                ("smollm3", "no_rope_layer_interval", 0),
                ("mixtral", "num_local_experts", 0),
            )
        ),
        ({"model_type": "gemma3_text", "rope_parameters": {"sliding_attention": UNKNOWN}}, "frobnicate"),
        ({"model_type": "gemma3", "text_config": {"rope_scaling": {"rope_type": "proportional"}}}, "proportional"),
        ({"model_type": "phi3", "rope_scaling": {"type": "longrope", "long_mscale": 1.2}}, "long_mscale"),
        (MOE | {"moe_intermediate_size": 0}, "moe_intermediate_size"),
    ],
    ids=str,
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(changes, name):
    with pytest.raises(ValueError, match=f"unsupported .*{name}"):
        config_of(**changes)


def test_an_option_that_a_later_transformers_adds_is_refused_once_it_is_used(monkeypatch):
    class Later(transformers.Qwen3Config):
        frobnicate: int = 1

    monkeypatch.setitem(transformers.CONFIG_MAPPING._extra_content, "qwen3", Later)
    config_of(frobnicate=1)
    with pytest.raises(ValueError, match="unsupported config setting 'frobnicate' = 2"):
        config_of(**UNKNOWN)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_every_field_that_transformers_reads_is_accounted_for(monkeypatch, model_type):
    read, base = set(), transformers.PreTrainedConfig
    look_up = base.__getattribute__
    monkeypatch.setattr(base, "__getattribute__", lambda config, name: (read.add(name), look_up(config, name))[1])
    model = make_model(**SIZES.get(model_type, {}) | {"model_type": model_type})
    model(torch.tensor([IDS]))
    monkeypatch.undo()
    declared = {field.name for field in dataclasses.fields(model.config)}
    asked = {name for name in read if not name.startswith("_") and not hasattr(type(model.config), name)}
    assert {"is_causal", "hidden_size"} <= asked | declared
    family = FAMILIES[model_type]
    known = {*fields.HONOURED, *fields.HARMLESS, *fields.FIXED, *family.honoured, *family.harmless}
    refused_unless_default = {
        "gemma3_text": {"final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention"},
        "gpt_oss": {"swiglu_alpha"},
    }
    assert (asked | declared) - known == refused_unless_default.get(model_type, set())


@pytest.mark.parametrize(
    "changes",
    [
        UNKNOWN | {"unsloth_version": "2025.5", "is_llama_config": True, "transformers.js_config": {"a": 1}},
        {"use_cache": False, "is_causal": True, "rope_interleaved": False, "max_length": 20, "auto_map": {"a": "b"}},
        {"use_sliding_window": False, "sliding_window": -1, "num_experts_per_tok": 0},
        MOE | {"shared_expert_intermediate_size": 0, "qkv_bias": False, "use_qk_norm": True, "intermediate_size": 0},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}, "rope_scaling": YARN | {"finetuned": True}},
        {"model_type": "qwen3_5_text", "rope_parameters": {"mrope_section": [11, 11, 10], "mrope_interleaved": True}},
        quantized(transformers.GPTQConfig(4).to_dict()),
        quantized(transformers.AwqConfig().to_dict()),
        quantized(transformers.FineGrainedFP8Config().to_dict()),
        quantized(GPTQ | {"rotation": None, "pack_dtype": "int32", "meta": UNKNOWN, "dynamic": {"-:.*attn.*": {}}}),
    ],
    ids=lambda changes: str(changes)[:70],
)
def test_harmless_settings_load(changes):
    assert config_of(**json.loads(json.dumps(changes))).context >= 32768


@pytest.mark.parametrize("off", [False, 0, None, "", {"enabled": False, "rank": 8}, {"inner": False}], ids=repr)
def test_a_switch_that_is_off_changes_nothing(off):
    switch = {"frobnicate": off}
    for settings in (
        *({"quant_method": method, "bits": 4} | switch for method in ("gptq", "awq")),
        *({"quant_method": method} | switch for method in ("fp8", "mxfp4", "compressed-tensors")),
        GPTQ | {"hyb_act": False, "rotation": off, "dynamic": {"+:.*mlp.*": switch}},
        GPTQ | {"dynamic": False},
        TENSORS | {"sparsity_config": switch, "transform_config": switch},
        TENSORS | {"sparsity_config": False, "config_groups": {"group_0": switch | {"weights": switch}}},
    ):
        assert config_of(**quantized(settings), rope_scaling=YARN | switch).context == 32768


@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_5", "qwen3_5_moe"])
@pytest.mark.parametrize(("outer", "inner"), [([1, 106], 1), (0, [1, 106]), (None, [1, 106]), (106, None)])
def test_a_multimodal_model_ends_where_transformers_does(model_type, outer, inner):
    given = {"model_type": model_type, "eos_token_id": outer, "text_config": {"eos_token_id": inner}}
    theirs = transformers.GenerationConfig.from_model_config(dict(given)).eos_token_id
    assert parse_config(given).eos_ids == set(theirs if isinstance(theirs, list) else [theirs])


def test_attn_factor_multiplies_the_gain_of_yarn(tmp_path):
    theirs = make_model(rope_parameters=YARN | {"attention_factor": 0.878 * (1 + 0.1 * math.log(4))})
    theirs.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", rope_parameters=YARN | {"attn_factor": 0.878})
    assert relative_error(our_logits(models.load(tmp_path), IDS, 20), their_logits(theirs, IDS, 20)) < 1e-4


def test_a_window_that_only_transformers_cache_obeys_ends_the_context():
    assert config_of("llama", sliding_window=100).context == 100
    assert config_of("llama", sliding_window=100, layer_types=["full_attention"] * 32).context == 2048
    assert config_of("mistral", sliding_window=100).context == 131072


def test_stray_fields_of_another_family_change_nothing(tmp_path):
    (theirs := make_model(**HYBRID_MOE | {"norm_topk_prob": False, "mlp_only_layers": [0]})).save_pretrained(tmp_path)
    assert relative_error(our_logits(models.load(tmp_path), IDS, 20), their_logits(theirs, IDS, 20)) < 1e-4
