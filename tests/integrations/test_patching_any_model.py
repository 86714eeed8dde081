"""`fusedops.patch` on architectures whose code it does not know."""

import copy

import pytest
import torch
import transformers
from support.architectures import ARCHITECTURES, MIXTURES, build, inputs_of
from support.checkpoints import relative_error
from support.compiling import ops_run_by

import fusedops


@pytest.mark.parametrize("model_type", ARCHITECTURES)
@torch.no_grad()
def test_outputs_and_state_stay_its_own(model_type, tmp_path):
    original = build(model_type)
    model = fusedops.patch(copy.deepcopy(original), frozen=True)
    for padded in (True, False):
        inputs = inputs_of(model_type, padded)
        logits, ops = ops_run_by(lambda inputs=inputs: model(**inputs).logits)
        assert relative_error(logits, original(**inputs).logits) < 1e-4
    assert ops["preshuffle_gemm"] >= (1 if model_type == "falcon" else 3)  # Falcon's layers are subclasses.
    assert ("grouped_gemm" in ops) == (model_type in MIXTURES.split())
    if model_type in ("gpt2", "bart", "whisper", "llava", "gemma3_text", "gpt_oss"):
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


@pytest.mark.parametrize("model_type", ["bert", "modernbert", "bart", "whisper", "vit"])
@torch.no_grad()
def test_attention_that_is_not_causal(model_type):
    """Ours serves it only in 16 bits, so it must be about as near to fp32 as PyTorch's is."""
    original = build(model_type)
    stock = copy.deepcopy(original).half()
    model = fusedops.patch(copy.deepcopy(stock))
    for padded in (True, False):
        inputs = inputs_of(model_type, padded)
        expected = original(**inputs).logits
        inputs = {name: each.half() if each.is_floating_point() else each for name, each in inputs.items()}
        logits, ops = ops_run_by(lambda inputs=inputs: model(**inputs).logits)
        assert relative_error(logits, expected) < 2 * relative_error(stock(**inputs).logits, expected)
        assert ops["flash_attention"] == (6 if original.config.is_encoder_decoder else 2)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_gradients_stay_its_own_and_explain_names_the_ops_that_run(model_type, capsys):
    original, inputs = build(model_type), inputs_of(model_type, True)
    model = fusedops.patch(copy.deepcopy(original))

    def gradients(each):
        each(**inputs).logits[..., :17, :].sin().sum().backward()
        return torch.cat([parameter.grad.flatten() for parameter in each.parameters() if parameter.grad is not None])

    ours, ops = ops_run_by(lambda: gradients(model))
    assert relative_error(ours, gradients(original)) < 1e-4
    fusedops.explain(model)
    patched = capsys.readouterr().out.split("Not patched")[0]
    for op in ("rms_norm", "rope_repeat", "swiglu", "flash_attention"):
        assert (op in patched) == (op in ops), op
    if model_type in ("phi3", "gemma3_text", "olmo2", "granite", "mixtral", "gpt_oss", "llava"):
        assert {"rms_norm_backward", "rope_repeat_backward", "swiglu_backward", "flash_attention_backward"} <= set(ops)


def test_explain_follows_a_cast(capsys):
    model = fusedops.patch(build("bert"))
    for dtype, expected in ((torch.float32, "not known to be as fast in float32"), (torch.bfloat16, "-> flash_att")):
        fusedops.explain(model.to(dtype))
        assert expected in capsys.readouterr().out
    fusedops.explain(fusedops.patch(build("t5").bfloat16()))
    assert "attention, because it adds a position bias" in capsys.readouterr().out


def test_dropout_stays_in_training():
    model = fusedops.patch(build("bert").bfloat16())
    for trains in (False, True):
        _, ops = ops_run_by(lambda trains=trains: model.train(trains)(**inputs_of("bert", False)))
        assert ("flash_attention" in ops) != trains


def test_explain_says_what_was_left(capsys):
    fusedops.explain(fusedops.patch(build("gemma2"), frozen=True))
    patched, left = capsys.readouterr().out.split("Not patched:")
    assert "2 x linear -> swiglu_gemm (model.layers.*.mlp.up_proj)" in patched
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
    model = fusedops.patch(copy.deepcopy(original), frozen=True)
    hidden, ops = ops_run_by(lambda: model(**inputs).last_hidden_state)
    assert relative_error(hidden, expected) < 1e-4
    assert ops["preshuffle_gemm"] >= 36
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    config = fusedops.FusedOpsConfig(quant="int8")
    quantized = transformers.AutoModel.from_pretrained(name, dtype=torch.float32, quantization_config=config)
    assert torch.cosine_similarity(quantized(**inputs).last_hidden_state, expected, -1).median() > 0.99
