"""`fusedops.patch` on architectures whose code it does not know."""

import copy

import pytest
import torch
import transformers
from support.checkpoints import relative_error
from support.compiling import ops_run_by

import fusedops

# Architectures name the same size differently, and each takes those that its config has.
SIZES = {
    "hidden_size d_model n_embd embedding_size dim": 64,
    "intermediate_size d_ff n_inner hidden_dim ffn_dim encoder_ffn_dim decoder_ffn_dim moe_intermediate_size": 96,
    "shared_expert_intermediate_size intermediate_size_mlp": 96,
    "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers": 2,
    "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads": 4,
    "num_key_value_heads num_experts_per_tok top_k_experts": 2,
    "head_dim d_kv global_head_dim rotary_dim hidden_size_per_layer_input": 16,
    "num_local_experts num_experts n_routed_experts": 4,
    "n_group topk_group first_k_dense_replace pad_token_id bos_token_id eos_token_id decoder_start_token_id": 1,
    "vocab_size vocab_size_per_layer_input": 128,
    "image_size": 32,
    "patch_size sliding_window": 8,
    "initializer_range init_std": 0.1,
}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
FIELDS = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "t5": {"decoder_start_token_id": 1},
    "opt": {"word_embed_proj_dim": 64},
    "deepseek_v3": LATENT | {"num_key_value_heads": 4},
    "whisper": {"max_source_positions": 12, "num_mel_bins": 8},
    "gemma4_text": {"layer_types": ["sliding_attention", "full_attention"], "enable_moe_block": True}
    | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
}
DECODERS = "gpt2 gpt_neo gpt_neox gptj opt bloom falcon phi phi3 gemma gemma2 gemma3_text olmo2 cohere granite mamba"
MIXTURES = "mixtral gpt_oss olmoe qwen2_moe deepseek_v3 gemma4_text"
ARCHITECTURES = (
    dict.fromkeys(f"{DECODERS} {MIXTURES}".split(), "AutoModelForCausalLM")
    | dict.fromkeys(["bert", "roberta", "distilbert", "albert", "modernbert", "electra"], "AutoModelForMaskedLM")
    | dict.fromkeys(["t5", "bart", "marian"], "AutoModelForSeq2SeqLM")
    | {"whisper": "AutoModelForSpeechSeq2Seq", "vit": "AutoModelForImageClassification"}
    | {"llava": "AutoModelForImageTextToText"}
)


def tiny_config(model_type):
    if model_type == "llava":
        vision, text = tiny_config("clip_vision_model"), tiny_config("llama")
        return transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=0)
    kind = transformers.CONFIG_MAPPING[model_type]
    known = kind().to_dict()
    sizes = {name: size for names, size in SIZES.items() for name in names.split() if name in known}
    return kind(**sizes | FIELDS.get(model_type, {}))


def build(model_type):
    torch.manual_seed(0)
    model = getattr(transformers, ARCHITECTURES[model_type]).from_config(tiny_config(model_type)).eval()
    with torch.no_grad():
        for parameter in model.parameters():  # Biases and norms start at values that would hide their loss.
            parameter += 0.1 * torch.randn_like(parameter) * (parameter.dim() == 1 or not parameter.any())
    return model


def inputs_of(model_type, padded):
    ids, mask = torch.randint(2, 128, (2, 20)), torch.arange(20) < torch.tensor([[20], [20 - 3 * padded]])
    if model_type == "vit":
        return {"pixel_values": torch.randn(2, 3, 32, 32)}
    if model_type == "whisper":
        return {"input_features": torch.randn(2, 8, 24), "decoder_input_ids": ids}
    inputs = {"input_ids": ids, "attention_mask": mask.long()}
    if model_type == "llava":
        ids[:, :16] = 0
        return inputs | {"pixel_values": torch.randn(2, 3, 32, 32)}
    return inputs | ({"decoder_input_ids": ids[:, :7]} if "Seq2Seq" in ARCHITECTURES[model_type] else {})


@pytest.mark.parametrize("model_type", ARCHITECTURES)
@torch.no_grad()
def test_outputs_and_state_stay_its_own(model_type, tmp_path, monkeypatch):
    # In fp32, which gives the sharpest comparison, PyTorch's attention would otherwise serve most of these calls.
    monkeypatch.setattr("fusedops.integrations.patching.attention.beats_sdpa", lambda *_: True)
    original = build(model_type)
    model = fusedops.patch(copy.deepcopy(original))
    for padded in (True, False):
        inputs = inputs_of(model_type, padded)
        logits, ops = ops_run_by(lambda inputs=inputs: model(**inputs).logits)
        assert relative_error(logits, original(**inputs).logits) < 1e-4
    assert ops["preshuffle_gemm"] >= (1 if model_type == "falcon" else 3)  # Falcon's layers are subclasses.
    assert ("grouped_gemm" in ops) == (model_type in MIXTURES.split())
    if model_type in ("gpt2", "bert", "bart", "whisper", "vit", "llava", "gemma3_text"):
        assert ops["flash_attention"] >= 2
    if original.can_generate() and model_type != "whisper":
        inputs.pop("decoder_input_ids", None)
        assert torch.equal(*(each.generate(**inputs, max_new_tokens=4) for each in (model, original)))

    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    model.load_state_dict(original.state_dict())
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert model.num_parameters() == original.num_parameters()
    model.save_pretrained(tmp_path)
    loaded = type(original).from_pretrained(tmp_path, quantization_config=fusedops.FusedOpsConfig())
    inputs = inputs_of(model_type, True)
    assert relative_error(loaded(**inputs).logits, original(**inputs).logits) < 1e-4


def test_dropout_stays_in_training():
    model = fusedops.patch(build("bert").bfloat16())
    for trains in (False, True):
        _, ops = ops_run_by(lambda trains=trains: model.train(trains)(**inputs_of("bert", False)))
        assert ("flash_attention" in ops) != trains


def test_explain_says_what_was_left(capsys):
    fusedops.explain(fusedops.patch(build("gemma2")))
    patched, left = capsys.readouterr().out.split("Not patched:")
    assert "2 x linear -> preshuffle_gemm (model.layers.*.mlp.up_proj)" in patched
    assert "1 x linear, because its weight is tied to that of a layer that stays (lm_head)" in left
    assert "2 x attention, because it is set to 'eager'" in left


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-MiniLM-L6-v2", "openai/whisper-tiny", "google/flan-t5-small"]
)
@torch.no_grad()
def test_a_published_model(name):
    original = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    texts = ["The lamp turns once in nine seconds.", "Bread on Thursdays."]
    inputs = dict(transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt"))
    if original.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    if "whisper" in name:
        inputs = {"input_features": torch.randn(2, 80, 3000), "decoder_input_ids": inputs["input_ids"]}
    expected = original(**inputs).last_hidden_state
    model = fusedops.patch(copy.deepcopy(original))
    hidden, ops = ops_run_by(lambda: model(**inputs).last_hidden_state)
    assert relative_error(hidden, expected) < 1e-4
    assert ops["preshuffle_gemm"] >= 36
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    config = fusedops.FusedOpsConfig(quant="int8")
    quantized = transformers.AutoModel.from_pretrained(name, dtype=torch.float32, quantization_config=config)
    assert torch.cosine_similarity(quantized(**inputs).last_hidden_state, expected, -1).median() > 0.99
