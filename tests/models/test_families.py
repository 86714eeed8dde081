"""Gemma 3, gpt-oss, Phi-3, Mixtral, SmolLM3 and Granite, with all that works for Qwen3. See test_parity.py too."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.checkpoints import (
    BEYOND_LLAMA,
    GEMMA,
    GPT_OSS,
    MIXTRAL,
    edit_json,
    edit_tensors,
    make_model,
    our_logits,
    random_prompt,
    relative_error,
    save_stacked,
    their_logits,
)
from support.published import PUBLISHED, shrunk

from fusedops import LLM, SamplingParams, models
from fusedops.models.loader import seeded
from fusedops.models.loader.config import parse_config

IDS = random_prompt(30)
each_family = pytest.mark.parametrize("family", BEYOND_LLAMA)


def load_theirs(folder, **options):
    """transformers would fill a missing tensor with random numbers."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **options
    )
    assert not any(report.values())
    return model


def error_against(theirs, ours, first=20):
    return relative_error(our_logits(ours, IDS, first), their_logits(theirs, IDS, first))


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_shrunk(tmp_path, name):
    fields, context = PUBLISHED[name]
    assert parse_config(fields).context == context
    seeded.write_seeded_checkpoint(tmp_path, shrunk(fields))
    text_config = transformers.AutoConfig.from_pretrained(tmp_path).get_text_config()
    assert error_against(load_theirs(tmp_path, config=text_config), models.load(tmp_path, dtype=torch.float32)) < 1e-4


@pytest.mark.parametrize("family", ["gemma3_text", "gpt_oss"])
def test_every_backend_matches_transformers(device, tmp_path, family):
    theirs = make_model(**BEYOND_LLAMA[family] | {"num_hidden_layers": 2})
    theirs.set_experts_implementation("eager")  # The emulator stands in for PyTorch's grouped product.
    theirs.save_pretrained(tmp_path)
    assert error_against(theirs, models.load(tmp_path, device=device), first=26) < 1e-4


@each_family
def test_llm_replays_its_steps_and_gives_transformers_tokens(tmp_path, family):
    (theirs := make_model(**BEYOND_LLAMA[family])).save_pretrained(tmp_path)
    llm, prompts = LLM(tmp_path, speculate="lookup"), [IDS, IDS[:3], IDS + IDS[:9]]
    for prompt, answer in zip(prompts, llm.generate(prompts, SamplingParams(max_tokens=12)), strict=True):
        expected = their_logits(theirs, prompt + answer.token_ids[:-1], len(prompt) - 1).argmax(1)
        assert answer.token_ids == expected.tolist()
    assert llm._engine.loop._runner._replayers[0].recordings


@each_family
@pytest.mark.parametrize(("quant", "bound"), [(None, 1e-4), ("int8", 0.1), ("fp8", 0.25), ("mxfp4", 0.5)])
def test_quantised_and_saved(tmp_path, family, quant, bound):
    theirs = make_model(**BEYOND_LLAMA[family] | {"initializer_range": 0.04, "intermediate_size": 128})
    theirs.save_pretrained(tmp_path / "source")
    ours = models.load(tmp_path / "source", quant=quant)
    assert (bound / 100 if quant else 0) < error_against(theirs, ours) < bound
    ours.save(tmp_path / "saved")
    logits, again = (our_logits(model, IDS, 20) for model in (ours, models.load(tmp_path / "saved", quant=quant)))
    assert relative_error(again, logits) < 1e-3
    # transformers has no layers for gpt-oss's single experts, and compressed-tensors has no stacks.
    if quant is None or (quant == "int8" and family != "gpt_oss"):
        options = {"quantization_config": transformers.CompressedTensorsConfig(dequantize=True)} if quant else {}
        assert error_against(load_theirs(tmp_path / "saved", **options), ours) < (0.05 if quant else 1e-4)


@each_family
def test_an_adapter_is_merged(tmp_path, family):
    import peft

    (base := make_model(**BEYOND_LLAMA[family])).save_pretrained(tmp_path / "base")
    linears = {
        name.rpartition(".")[2] for name, module in base.model.named_modules() if type(module) is torch.nn.Linear
    }
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=sorted(linears), init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    assert error_against(adapted, models.load(tmp_path / "base", adapter=tmp_path / "adapter")) < 1e-4
    assert error_against(adapted, models.load(tmp_path / "base")) > 0.01


def test_the_text_model_of_a_multimodal_gemma(tmp_path):
    text = make_model(**GEMMA | {"tie_word_embeddings": True})
    vision = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=text.config.to_dict(), vision_config=vision, mm_tokens_per_image=4)
    whole = transformers.Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path / "whole")
    assert any("vision_tower" in name for name in load_file(tmp_path / "whole" / "model.safetensors"))
    ours = models.load(tmp_path / "whole")
    assert error_against(text, ours) < 1e-4
    ours.save(tmp_path / "saved")
    assert error_against(load_theirs(tmp_path / "saved"), ours) < 1e-4


def test_mixtral_as_transformers_holds_it_in_memory(tmp_path):
    save_stacked(theirs := make_model(**MIXTRAL), tmp_path)
    assert error_against(theirs, models.load(tmp_path)) < 1e-4


@pytest.fixture
def mxfp4_release(tmp_path):
    """Random codes in the tensors of gpt-oss's release."""
    make_model(**GPT_OSS).save_pretrained(folder := tmp_path / "release")
    changes = {}
    for name, weight in load_file(folder / "model.safetensors").items():
        if name.endswith("_proj"):
            blocks = len(weight), weight.shape[2], weight.shape[1] // 32
            changes[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
            changes |= {name: None, f"{name}_scales": torch.randint(120, 124, blocks, dtype=torch.uint8)}
    edit_tensors(folder, changes)
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    edit_json(folder / "config.json", quantization_config={"modules_to_not_convert": kept, "quant_method": "mxfp4"})
    return folder


def test_gpt_oss_keeps_its_mxfp4_experts_and_saves_them_as_they_were(mxfp4_release, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    ours, stored = models.load(mxfp4_release), load_file(mxfp4_release / "model.safetensors")
    theirs = make_model(**GPT_OSS)
    for name, weight in theirs.state_dict().items():
        if name.endswith("_proj"):
            weight.copy_(convert_moe_packed_tensors(stored[f"{name}_blocks"], stored[f"{name}_scales"]))
    for block, layer in zip(ours._decoder.blocks, theirs.model.layers, strict=True):
        (gate_up,), down, expected = block.mlp.gate_up, block.mlp.down, layer.mlp.experts.gate_up_proj.mT
        assert gate_up.weight.quant == down.weight.quant == "mxfp4"
        assert torch.equal(gate_up.weight.dequantize(), torch.cat([expected[:, 0::2], expected[:, 1::2]], 1))
        assert torch.equal(down.weight.dequantize(), layer.mlp.experts.down_proj.mT)
    # The CPU rounds the experts' inputs to 8 bits, which now and then tips a router.
    assert torch.cosine_similarity(our_logits(ours, IDS, 20), their_logits(theirs, IDS, 20)).median() > 0.999

    ours.save(tmp_path / "saved")
    saved = load_file(tmp_path / "saved" / "model.safetensors")
    assert saved.keys() == stored.keys()
    assert all(torch.equal(saved[name], stored[name]) for name in stored)
    assert (
        json.loads((tmp_path / "saved" / "config.json").read_text())["quantization_config"]["quant_method"] == "mxfp4"
    )
