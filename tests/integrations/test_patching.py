"""`fusedops.patch` on transformers' models."""

import copy
import functools
import gc
import pickle
import weakref

import accelerate
import pytest
import safetensors.torch
import torch
import transformers
from support.checkpoints import HYBRID, HYBRID_MOE, MOE, make_model, random_prompt, relative_error, their_logits
from support.compiling import ops_run_by

import fusedops

VARIANTS = {
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
    "qwen2": {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 6},
    "qwen3_moe": MOE | {"initializer_range": 0.2},
    "qwen3_5": HYBRID,
    "qwen3_5_moe": HYBRID_MOE,
    "qwen3_next": HYBRID_MOE | {"model_type": "qwen3_next"},
}
every_model = pytest.mark.parametrize("model_type", VARIANTS)
some_models = pytest.mark.parametrize("model_type", ["qwen3", "qwen2", "llama", "qwen3_5_moe"])
PROMPT = random_prompt(20)


def make(model_type="qwen3", **fields):
    return make_model(**{"model_type": model_type} | VARIANTS[model_type] | fields)


@some_models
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
    frozen = padded != bool(options)
    assert torch.equal(generate(fusedops.patch(make(model_type), frozen=frozen)), expected)


@pytest.mark.parametrize(
    ("frozen", "own"),
    [(True, {"preshuffle_gemm": 20, "swiglu_gemm": 6}), (False, {"preshuffle_gemm": 23, "swiglu": 6})],
)
def test_the_kernels_run(frozen, own):
    """With plain weights, PyTorch's GEMM serves the prompt, but for the head's one row."""
    model = fusedops.patch(make().bfloat16(), frozen=frozen)
    _, ops = ops_run_by(lambda: model.generate(torch.tensor([PROMPT]), max_new_tokens=2, pad_token_id=0))
    assert ops == own | {"rms_norm": 26, "rope_repeat": 6, "flash_attention": 3, "flash_decode_attention": 3}
    assert model(torch.tensor([PROMPT])).logits.requires_grad != frozen


@every_model
@pytest.mark.parametrize("trains", [False, True])
def test_by_default_the_parameters_and_the_mode_stay(model_type, trains):
    model = make(model_type).train(trains)
    model.model.norm.requires_grad_(False)

    def facts():
        parameters = [(name, id(p), p.data_ptr(), p.requires_grad) for name, p in model.named_parameters()]
        modules = [(name, id(module), module.training) for name, module in model.named_modules()]
        return parameters, modules, repr(model), model.config._attn_implementation, torch.get_rng_state().tolist()

    before = facts()
    assert fusedops.patch(model, fused_loss=True) is model
    assert facts() == before


def test_a_model_may_be_frozen_after_it_was_patched():
    model = fusedops.patch(fusedops.patch(make(), fused_loss=True), "int8")
    assert torch.equal(their_logits(model, PROMPT), their_logits(fusedops.patch(make(), "int8"), PROMPT))


@pytest.mark.parametrize("place", ["meta", torch.float64])
def test_a_device_or_dtype_without_kernels_runs_the_stock_code(place):
    model = fusedops.patch(make(_attn_implementation="eager").to(place), fused_loss=True)
    mask = torch.zeros(1, 1, 20, 20, dtype=model.dtype, device=model.device)
    logits, ops = ops_run_by(lambda: model(torch.tensor([PROMPT], device=model.device), attention_mask=mask).logits)
    assert (logits.shape, ops) == ((1, 20, 300), {})


def test_layers_that_accelerate_has_hooked_are_patched(tmp_path):
    model = accelerate.disk_offload(make(), tmp_path, execution_device=torch.device("cpu"))
    logits, ops = ops_run_by(lambda: their_logits(fusedops.patch(model), PROMPT))
    assert relative_error(logits, their_logits(make(), PROMPT)) < 1e-4
    assert (ops["rms_norm"], ops["flash_attention"]) == (13, 3)


@pytest.mark.parametrize("model_type", ["qwen3", "qwen2", "llama"])
@pytest.mark.parametrize("quant", [None, "int8", "fp8", "int4"])
def test_state_dict_and_save_pretrained(tmp_path, model_type, quant):
    original = make(model_type, initializer_range=0.05).bfloat16()
    model = fusedops.patch(copy.deepcopy(original), quant, frozen=True)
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
    model, other = fusedops.patch(make(), frozen=True), make(initializer_range=0.05)
    model.load_state_dict(other.state_dict())
    copied = copy.deepcopy(model).half()
    for patched, bound in ((model, 1e-5), (copied, 0.01)):
        assert patched.lm_head.weight is patched.model.embed_tokens.weight
        assert relative_error(their_logits(patched, PROMPT), their_logits(other, PROMPT)) < bound


def test_no_second_copy_is_kept_and_other_instances_are_untouched():
    model = make()
    sibling = type(model)(model.config).eval()
    before, originals = their_logits(sibling, PROMPT), [weakref.ref(p) for p in model.parameters() if p.dim() > 1]
    assert fusedops.patch(model, frozen=True) is model is fusedops.patch(model)
    gc.collect()
    assert not any(original() is not None for original in originals)
    after, ops = ops_run_by(lambda: their_logits(sibling, PROMPT))
    assert torch.equal(after, before)
    assert not ops
    for options in ({"quant": "int8"}, {"frozen": False}):
        with pytest.raises(ValueError, match="already patched with quant=None"):
            fusedops.patch(model, **options)


@every_model
@pytest.mark.parametrize("head", ["CausalLM", "SequenceClassification", "TokenClassification"])
def test_every_family_and_head(model_type, head, tmp_path):
    make(model_type, pad_token_id=0).save_pretrained(tmp_path)
    try:
        original = getattr(transformers, f"AutoModelFor{head}").from_pretrained(tmp_path)
    except ValueError:
        pytest.skip("transformers has no such head")
    model, ids = fusedops.patch(copy.deepcopy(original), frozen=head != "TokenClassification"), torch.tensor([PROMPT])
    logits, ops = ops_run_by(lambda: model(ids).logits.detach())
    assert relative_error(logits, original(ids).logits.detach()) < 1e-4
    assert ("grouped_gemm" in ops, "gated_delta_rule" in ops) == (
        "num_experts" in VARIANTS[model_type],
        "linear_key_head_dim" in VARIANTS[model_type],
    )
    assert list(model.state_dict()) == list(original.state_dict())
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    model.tie_weights()
    for options in ({}, {"exclude_embeddings": True}):
        assert model.num_parameters(**options) == original.num_parameters(**options)
    restored = pickle.loads(pickle.dumps(model))
    restored.load_state_dict(original.state_dict())
    assert torch.equal(restored(ids).logits, logits)


@pytest.mark.parametrize("model_type", ["qwen3", "qwen2", "qwen3_moe"])
def test_generate_batch(model_type):
    prompts = [random_prompt(length, length) for length in (20, 3, 11)]
    settings = transformers.GenerationConfig(max_new_tokens=8, do_sample=False, eos_token_id=-1, pad_token_id=0)
    batching = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=16)
    model = fusedops.patch(make(model_type), frozen=model_type != "qwen2")
    results = model.generate_batch(prompts, settings, continuous_batching_config=batching)
    original = make(model_type)
    expected = [original.generate(torch.tensor([ids]), max_new_tokens=8)[0, len(ids) :].tolist() for ids in prompts]
    assert [result.generated_tokens for result in results.values()] == expected


@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_5_moe"])
@pytest.mark.parametrize("frozen", [False, True])
def test_padding_under_autocast(model_type, frozen):
    original, ids = make(model_type, initializer_range=0.05), torch.tensor([PROMPT, PROMPT[::-1]])
    model, mask = fusedops.patch(copy.deepcopy(original), frozen=frozen), torch.arange(20) >= torch.tensor([[0], [5]])
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        ours, theirs = (each(ids, attention_mask=mask).logits[:, 5:] for each in (model, original))
        assert model.generate(ids, attention_mask=mask, max_new_tokens=2, pad_token_id=0).shape == (2, 22)
    assert ours.dtype == theirs.dtype
    assert torch.cosine_similarity(ours.float(), theirs.float(), -1).median() > 0.995


def test_a_base_model():
    ids = torch.tensor([PROMPT])
    assert relative_error(fusedops.patch(make().model)(ids)[0], make().model(ids)[0].detach()) < 1e-5


@pytest.mark.parametrize(
    ("spoil", "quant", "message"),
    [
        (lambda m: None, "int3", "quant must be"),
        (lambda m: m.double(), None, "must be bfloat16 or float16 or float32, got float64"),
        (lambda m: m.model.layers[2].to("meta"), None, "must be a plain tensor, not offloaded"),
        (lambda m: m.model.layers[2].mlp.up_proj.weight.data.fill_(torch.nan), "int8", "must be finite"),
    ],
)
def test_what_is_unsupported_raises_before_any_change(spoil, quant, message):
    model = make()
    spoil(model)
    classes = [type(module) for module in model.modules()]
    with pytest.raises(ValueError, match=f"patch: .*{message}"):
        fusedops.patch(model, quant, frozen=True)
    assert [type(module) for module in model.modules()] == classes
    assert all(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize("other", [lambda: torch.nn.Linear(2, 2), str])
def test_another_kind_of_model(other):
    with pytest.raises(ValueError, match=r"must be a transformers PreTrainedModel, or .* a PeftModel"):
        fusedops.patch(other())


def test_a_quantised_model_cannot_stay_unfrozen():
    with pytest.raises(ValueError, match="quant needs frozen=True"):
        fusedops.patch(make(), "int8", frozen=False)


class Doubling(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Peeking(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList([torch.nn.Linear(96, 96)])

    def forward(self, x):
        return sum(x @ layer.weight for layer in self.layers)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda m: setattr(m.mlp, "up_proj", Doubling(96, 200)), "Doubling has a forward pass of its own"),
        (lambda m: m.mlp.up_proj.register_forward_hook(lambda *args: 2 * args[2]), "Not patched: nothing"),
        (lambda m: m.mlp.act_fn.register_forward_hook(lambda *args: 2 * args[2]), "its formula is not one"),
        (lambda m: setattr(m.mlp, "forward", torch.sin), "a library has replaced its forward"),
        (lambda m: setattr(m, "mlp", Peeking()), "the model reads its weight directly"),
        (lambda m: m.input_layernorm.register_forward_hook(lambda *args: 2 * args[2]), "Not patched: nothing"),
        (lambda m: setattr(m.mlp, "act_fn", torch.nn.ReLU()), "its formula is not one"),
        (lambda m: setattr(m, "input_layernorm", torch.nn.RMSNorm(96, 0.1)), "Not patched: nothing"),
    ],
)
def test_an_edited_model_keeps_its_edit_and_has_the_rest_packed(spoil, reason, capsys):
    model = make()
    spoil(model.model.layers[2])
    expected = their_logits(model, PROMPT)
    logits, ops = ops_run_by(lambda: their_logits(fusedops.patch(model, frozen=True), PROMPT))
    assert relative_error(logits, expected) < 1e-4
    assert ops["preshuffle_gemm"] >= 9
    fusedops.explain(model)
    assert reason in capsys.readouterr().out


@pytest.mark.parametrize("frozen", [False, True])
def test_edits_after_patching_count(frozen):
    models = make(), fusedops.patch(make(), frozen=frozen)
    for model in models:
        first, second, third = model.model.layers
        first.mlp.act_fn = torch.nn.ReLU()
        second.mlp.act_fn.register_forward_hook(lambda *args: 2 * args[2])
        second.input_layernorm.variance_epsilon = 0.5
        third.mlp.up_proj.register_forward_hook(lambda *args: 2 * args[2])
        third.self_attn.k_proj.weight = first.self_attn.v_proj.weight
        model.set_attn_implementation("eager")
    theirs, ours = (model(torch.tensor([PROMPT]), output_attentions=True) for model in models)
    torch.testing.assert_close(ours.attentions, theirs.attentions, atol=1e-4, rtol=0)
    assert relative_error(ours.logits.detach(), theirs.logits.detach()) < 1e-4


@pytest.mark.parametrize(
    ("model_type", "quant"), [("qwen3", "int4"), ("llama", None), ("qwen3_moe", "int8"), ("qwen3_5", "fp8")]
)
def test_from_pretrained_packs_as_it_loads(model_type, quant, tmp_path):
    make(model_type).save_pretrained(tmp_path / "float")
    load = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, tmp_path / "float")
    held = []

    def note_the_largest(module, name, parameter):
        if parameter is not None and not parameter.is_meta and not hasattr(parameter, "quant"):
            held.append(parameter.untyped_storage().nbytes())

    with torch.nn.modules.module.register_module_parameter_registration_hook(note_the_largest):
        model = load(quantization_config=fusedops.FusedOpsConfig(quant=quant))
    assert 0 < max(held) < 96 * 96  # No matrix was ever held in float.
    patched = fusedops.patch(load(), quant, frozen=True)
    assert torch.equal(their_logits(model, PROMPT), their_logits(patched, PROMPT))
    model.save_pretrained(tmp_path / "ours")
    patched.save_pretrained(tmp_path / "patched")
    for name in ("config.json", "model.safetensors"):
        assert (tmp_path / "ours" / name).read_bytes() == (tmp_path / "patched" / name).read_bytes()


@pytest.mark.parametrize("model_type", ["qwen3", "granite"])
@pytest.mark.parametrize("factor", [1, 2])
def test_from_pretrained_ties_only_weights_that_are_equal(model_type, factor, tmp_path):
    original = make_model(model_type, tie_word_embeddings=True)
    original.save_pretrained(tmp_path)
    weights = safetensors.torch.load_file(tmp_path / "model.safetensors")
    weights["lm_head.weight"] = factor * weights["model.embed_tokens.weight"]
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    model = type(original).from_pretrained(tmp_path, quantization_config=fusedops.FusedOpsConfig())
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (factor == 1)
    assert relative_error(their_logits(model, PROMPT), factor * their_logits(original, PROMPT)) < 1e-4


def test_a_wrong_config_is_refused():
    with pytest.raises(ValueError, match="FusedOpsConfig: quant must be"):
        fusedops.FusedOpsConfig(quant="int3")
