"""`fusedops.patch` on transformers' models."""

import copy
import gc
import weakref

import pytest
import torch
import transformers
from checkpoints import make_model, random_prompt, relative_error, their_logits
from compiling import ops_run_by

import fusedops

VARIANTS = {
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
    "qwen2": {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
    "llama": {"attention_bias": True, "mlp_bias": True},
}
every_model = pytest.mark.parametrize("model_type", VARIANTS)
PROMPT = random_prompt(20)


def make(model_type="qwen3", **fields):
    return make_model(model_type, **VARIANTS[model_type] | fields)


@every_model
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"cache_implementation": "static"}, {"do_sample": True, "top_k": 20}, {"num_beams": 3}, {"use_cache": False}],
    ids=str,
)
def test_generate_gives_the_same_tokens(model_type, padded, options):
    ids, mask = torch.randint(1, 300, (3, 9)), torch.ones(3, 9, dtype=torch.int64)
    mask[1, : 5 * padded] = 0

    def generate(model):
        torch.manual_seed(1)
        return model.generate(ids * mask, attention_mask=mask, max_new_tokens=12, pad_token_id=0, **options)

    expected = generate(make(model_type))
    assert len(expected[:, 9:].unique()) > 10
    assert torch.equal(generate(fusedops.patch(make(model_type))), expected)


def test_the_kernels_run():
    model = fusedops.patch(make().bfloat16())
    _, ops = ops_run_by(lambda: model.generate(torch.tensor([PROMPT]), max_new_tokens=2, pad_token_id=0))
    assert ops == {
        "preshuffle_gemm": 44,
        "rms_norm": 26,
        "swiglu": 6,
        "flash_varlen_attention": 3,
        "flash_decode_attention": 3,
    }
    assert not model(torch.tensor([PROMPT])).logits.requires_grad


@every_model
@pytest.mark.parametrize("quant", [None, "int8", "fp8", "int4"])
def test_state_dict_and_save_pretrained(tmp_path, model_type, quant):
    original = make(model_type, initializer_range=0.05).bfloat16()
    model = fusedops.patch(copy.deepcopy(original), quant=quant)
    expected = original.state_dict()
    for name, tensor in expected.items():
        if quant and tensor.dim() == 2:
            expected[name] = (
                fusedops.preshuffle(tensor, quant=quant if "proj" in name else "int8").dequantize().bfloat16()
            )
    assert list(model.state_dict()) == list(expected)
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)

    model.save_pretrained(tmp_path / "patched")
    original.save_pretrained(tmp_path / "original")
    for name in ("config.json", "model.safetensors")[: 1 if quant else 2]:
        assert (tmp_path / "patched" / name).read_bytes() == (tmp_path / "original" / name).read_bytes()
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "patched")
    torch.testing.assert_close(reloaded.state_dict(), expected, rtol=0, atol=0)
    assert relative_error(their_logits(model, PROMPT), their_logits(reloaded, PROMPT)) < 0.04


def test_ties_survive_loading_casting_and_copying():
    model, other = fusedops.patch(make()), make(initializer_range=0.05)
    model.load_state_dict(other.state_dict())
    copied = copy.deepcopy(model).half()
    for patched, bound in ((model, 1e-5), (copied, 0.01)):
        assert patched.lm_head.weight is patched.model.embed_tokens.weight
        assert relative_error(their_logits(patched, PROMPT), their_logits(other, PROMPT)) < bound


def test_no_second_copy_is_kept_and_other_instances_are_untouched():
    model = make()
    sibling = type(model)(model.config).eval()
    before, originals = their_logits(sibling, PROMPT), [weakref.ref(p) for p in model.parameters()]
    assert fusedops.patch(model) is model is fusedops.patch(model)
    gc.collect()
    assert not any(original() is not None for original in originals)
    after, ops = ops_run_by(lambda: their_logits(sibling, PROMPT))
    assert torch.equal(after, before)
    assert not ops
    with pytest.raises(ValueError, match="already patched with quant=None"):
        fusedops.patch(model, quant="int8")


def test_a_base_model():
    ids = torch.tensor([PROMPT])
    assert relative_error(fusedops.patch(make().model)(ids)[0], make().model(ids)[0].detach()) < 1e-5


class Adapter(torch.nn.Linear):
    pass


@pytest.mark.parametrize(
    ("spoil", "quant", "message"),
    [
        (lambda m: None, "int3", "quant must be"),
        (lambda m: m.double(), None, "must be bfloat16 or float16 or float32, got float64"),
        (lambda m: m.model.layers[2].half(), None, "layers.2.self_attn.q_proj.weight must be float32, got float16"),
        (lambda m: m.model.layers[2].to("meta"), None, "must be a plain tensor, not offloaded"),
        (lambda m: setattr(m.config, "hidden_act", "gelu"), None, "hidden_act must be silu, got gelu"),
        (lambda m: setattr(m.model.layers[2].mlp, "up_proj", Adapter(96, 200)), None, "up_proj must be a plain Linear"),
        (lambda m: m.model.norm.register_forward_hook(print), None, "model.norm has a hook"),
        (lambda m: m.model.layers[2].mlp.up_proj.weight.data.fill_(torch.nan), "int8", "must be finite"),
    ],
)
def test_what_is_unsupported_raises_before_any_change(spoil, quant, message):
    model = make()
    spoil(model)
    modules, config = list(model.modules()), model.config
    with pytest.raises(ValueError, match=f"patch: .*{message}"):
        fusedops.patch(model, quant=quant)
    assert list(model.modules()) == modules
    assert model.config is config
    assert all(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize("other", [lambda: make_model("gemma"), lambda: torch.nn.Linear(2, 2), str])
def test_another_kind_of_model(other):
    with pytest.raises(ValueError, match="must be transformers' Qwen3, Qwen2 or Llama"):
        fusedops.patch(other())
