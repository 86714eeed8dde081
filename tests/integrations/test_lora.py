"""PEFT's adapters: training them over a patched model, and merging them in `load`."""

import copy

import peft
import pytest
import torch
from safetensors.torch import save_file
from support.checkpoints import (
    HYBRID_MOE,
    edit_json,
    make_model,
    make_multimodal_model,
    our_logits,
    random_prompt,
    relative_error,
    their_logits,
)

import fusedops
from fusedops import models

IDS = random_prompt(20)
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def with_adapter(model, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "init_lora_weights": False} | options))


def gradients(model, checkpointing):
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
        model.enable_input_require_grads()
    ids = torch.tensor([IDS])
    model.train()(ids, labels=ids, use_cache=False).loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize(
    ("fields", "targets", "quant", "checkpointing"),
    [
        ({"attention_bias": True}, PROJECTIONS, None, None),
        ({}, "all-linear", None, "plain"),
        ({}, ["v_proj", "up_proj"], None, "reentrant"),
        ({"tie_word_embeddings": True}, ["k_proj", "lm_head"], None, None),
        (HYBRID_MOE, ["in_proj_qkv", "out_proj", "q_proj"], None, "plain"),
        ({}, PROJECTIONS, "fp8", "plain"),
        ({}, PROJECTIONS, "int8", "plain"),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
def test_gradients_equal_the_unpatched_models(fields, targets, quant, checkpointing):
    original = make_model(**fields | {"initializer_range": 0.05})
    patched = fusedops.patch(copy.deepcopy(original), quant, frozen=True)
    original.load_state_dict(patched.state_dict())
    ours, theirs = (
        gradients(with_adapter(each, target_modules=targets), checkpointing) for each in (patched, original)
    )
    assert list(ours) == list(theirs) != []
    assert max(relative_error(ours[name], theirs[name]) for name in theirs) < (5e-2 if quant else 1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {
            "target_modules": PROJECTIONS,
            "use_rslora": True,
            "rank_pattern": {"v_proj": 2},
            "alpha_pattern": {"0.*up_proj": 1},
        },
        {"target_modules": ["embed_tokens", "q_proj"], "modules_to_save": ["input_layernorm"], "bias": "all"},
        {"target_modules": ["o_proj"], "modules_to_save": ["lm_head"]},
        {"target_modules": ["o_proj", "embed_tokens"], "init_lora_weights": "mica"},
        {"target_modules": ["o_proj", "v_proj"], "init_lora_weights": "nora"},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_load_merges_an_adapter(tmp_path, options):
    base = make_model(attention_bias=True, initializer_range=0.05)
    base.save_pretrained(tmp_path)
    adapted = with_adapter(base, **options)
    with torch.no_grad():
        for parameter in filter(lambda parameter: parameter.requires_grad, adapted.parameters()):
            parameter.add_(0.02 * torch.randn_like(parameter))
    adapted.save_pretrained(tmp_path / "adapter")
    expected = their_logits(adapted, IDS, 10)
    assert relative_error(our_logits(models.load(tmp_path), IDS, 10), expected) > 0.05
    assert relative_error(our_logits(models.load(tmp_path, adapter=tmp_path / "adapter"), IDS, 10), expected) < 1e-4
    with pytest.raises(FileNotFoundError, match="holds an adapter"):
        models.load(tmp_path / "adapter")
    adapted.save_pretrained(tmp_path)  # Beside the weights.
    assert relative_error(our_logits(models.load(tmp_path), IDS, 10), expected) < 1e-4
    assert relative_error(our_logits(models.load(tmp_path, quant="int8"), IDS, 10), expected) < 0.1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "adapter_config.json: unsupported adapter setting 'use_dora'"),
        ({"frobnicate": 2}, "unsupported adapter setting 'frobnicate'"),
        ({"peft_type": "IA3"}, "unsupported peft_type 'IA3'"),
        ({"init_lora_weights": "pissa"}, "unsupported init_lora_weights"),
        ({"lora_alpha": "a"}, "unsupported lora_alpha"),
        ({}, "layers.2.self_attn.q_proj.lora_A.weight belongs to no weight"),
    ],
)
def test_an_adapter_that_cannot_be_merged(tmp_path, changes, message):
    make_model(num_hidden_layers=2).save_pretrained(tmp_path)
    with_adapter(make_model(), target_modules=["q_proj"]).save_pretrained(tmp_path)
    edit_json(tmp_path / "adapter_config.json", **changes)
    with pytest.raises(ValueError, match=message):
        models.load(tmp_path)


def test_an_adapter_without_tensors(tmp_path):
    make_model().save_pretrained(tmp_path)
    with_adapter(make_model(), target_modules=["q_proj"]).save_pretrained(tmp_path)
    save_file({}, tmp_path / "adapter_model.safetensors")
    with pytest.raises(ValueError, match="holds no tensors"):
        models.load(tmp_path)


def test_patterns_match_the_names_of_the_model_that_was_trained(tmp_path):
    base = make_multimodal_model()
    base.save_pretrained(tmp_path)
    patterns = {r"model\.language_model\.layers\.3\.mlp\.up_proj": 40, r"^model\.layers\.1\..*": 100}
    adapted = with_adapter(base, target_modules=["up_proj"], alpha_pattern=patterns)
    adapted.save_pretrained(tmp_path)
    assert relative_error(our_logits(models.load(tmp_path), IDS, 10), their_logits(adapted, IDS, 10)) < 1e-4


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize(
    "trains", [{"target_modules": ["embed_tokens"]}, {"modules_to_save": ["embed_tokens"]}], ids=str
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_on_a_tied_embedding(tmp_path, ties, trains):
    base = make_model(tie_word_embeddings=True, initializer_range=0.05)
    base.save_pretrained(tmp_path)
    adapted = with_adapter(base, **{"target_modules": ["q_proj"]} | trains, ensure_weight_tying=ties)
    with torch.no_grad():
        for parameter in filter(lambda parameter: parameter.requires_grad, adapted.parameters()):
            parameter.add_(0.02 * torch.randn_like(parameter))
    adapted.save_pretrained(tmp_path)
    assert relative_error(our_logits(models.load(tmp_path), IDS, 10), their_logits(adapted, IDS, 10)) < 1e-4
