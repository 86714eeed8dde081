"""AWQ, GPTQ and compressed-tensors checkpoints load as they are."""

import functools
import json
import shutil

import pytest
import torch
import transformers
from support.checkpoints import (
    MOE,
    edit_json,
    edit_tensors,
    formats_of_projections,
    held_weights,
    make_model,
    our_logits,
    random_prompt,
    relative_error,
    their_logits,
)
from support.low_bit_checkpoints import save_as_awq, save_as_compressed_tensors, save_as_gptq

from fusedops import models
from fusedops.checkpoints.files import POOLING_FILES

IDS = random_prompt(30)
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64, "num_hidden_layers": 2}
MODELS = {"dense": SIZES, "mixture": MOE | SIZES | {"moe_intermediate_size": 128, "num_experts": 4}}

awq, gptq = functools.partial(functools.partial, save_as_awq), functools.partial(functools.partial, save_as_gptq)


def compressed(scheme, **options):
    return functools.partial(save_as_compressed_tensors, scheme=scheme, **options)


# Each writer, and the formats in which the projections must be held.
WRITERS = {
    "AWQ": (awq(), {"uint4"}),
    "AWQ without k_proj and the first MLP": (awq(group_size=32, skip=("k_proj", "layers.0.mlp")), {"uint4", None}),
    "GPTQ v1": (gptq(), {"int4"}),
    "GPTQ v1, asymmetric": (gptq(sym=False), {"uint4"}),
    "GPTQ v2, asymmetric, by whole rows": (gptq(version="gptq_v2", sym=False, group_size=-1), {"uint4"}),
    "GPTQ with desc_act": (gptq(desc_act=True), {"int4"}),
    "GPTQ with an order for each layer": (gptq(desc_act="each", sym=False, group_size=32), {"uint4"}),
    "GPTQ in 8 bits, with desc_act": (gptq(bits=8, group_size=128, desc_act=True), {"int8"}),
    "GPTQ with two layers in 8 bits": (gptq(group_size=128, eight_bit=("v_proj", "up_proj")), {"int4", "int8"}),
    "W4A16": (compressed("W4A16"), {"int4"}),
    "W4A16, asymmetric": (compressed("W4A16_ASYM", group_size=32), {"uint4"}),
    "W8A16": (compressed("W8A16"), {"int8"}),
    "W8A8": (compressed("W8A8", skip=("o_proj",)), {"int8", None}),
    "FP8, static": (compressed("FP8"), {"fp8"}),
    "FP8, dynamic": (compressed("FP8_DYNAMIC"), {"fp8"}),
    "FP8 in blocks": (compressed("FP8_BLOCK"), {"fp8"}),
    "MXFP4": (compressed("MXFP4"), {"mxfp4"}),
}


def write(folder, writer, fields):
    """Returns the real weights, and transformers' model with them."""
    make_model(**fields, initializer_range=0.05).save_pretrained(folder)
    shutil.copytree(folder, folder.with_name("real"))
    real = writer(folder)
    edit_tensors(folder.with_name("real"), real)
    return real, transformers.AutoModelForCausalLM.from_pretrained(folder.with_name("real"))


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


def median_error(actual, expected):
    return float(((actual - expected).norm(dim=1) / expected.norm(dim=1)).median())


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("name", WRITERS)
def test_weights_are_exact_and_logits_are_transformers(folder, name, kind):
    writer, formats = WRITERS[name]
    real, theirs = write(folder, writer, MODELS[kind])
    ours = models.load(folder)
    held = held_weights(ours)
    assert formats_of_projections(ours) == formats
    assert all(torch.equal(held[layer], weight) for layer, weight in real.items())
    # The CPU rounds x to 8 bits for integer weights. The errors of the layers add up.
    bound = 3e-2 if formats & {"int8", "int4", "uint4", "mxfp4"} else 1e-5
    assert median_error(our_logits(ours, IDS, 20), their_logits(theirs, IDS, 20)) < bound


@pytest.mark.parametrize("kind", MODELS)
def test_activation_order_and_mixed_formats_on_every_backend(device, folder, kind):
    writer = gptq(desc_act="each", sym=False, skip=("k_proj",))
    _, theirs = write(folder, writer, MODELS[kind] | {"num_hidden_layers": 1})
    theirs.set_experts_implementation("eager")  # The emulator stands in for PyTorch's grouped product.
    ours = models.load(folder, dtype=torch.float16, device=device)
    assert median_error(our_logits(ours, IDS[:12], 8), their_logits(theirs, IDS[:12], 8)) < 2e-2


def test_quant_requantizes_only_what_is_in_another_format(folder):
    real, _ = write(folder, awq(skip=("o_proj",)), SIZES)
    held = held_weights(model := models.load(folder, quant="uint4"))
    assert formats_of_projections(model) == {"uint4"}
    assert all(torch.equal(held[layer], weight) for layer, weight in real.items())
    held = held_weights(model := models.load(folder, quant="int8"))
    assert formats_of_projections(model) == {"int8"}
    assert all(relative_error(held[layer], weight) < 0.01 for layer, weight in real.items())


def test_experts_in_different_formats_are_widened(folder):
    real, _ = write(folder, gptq(skip=("experts.1.",)), MODELS["mixture"])
    held = held_weights(models.load(folder))
    assert all(torch.equal(held[layer], weight) for layer, weight in real.items())


DOWN = "model.layers.1.mlp.down_proj"


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("AWQ", {f"{DOWN}.qzeros": None}, f"missing tensor {DOWN}.qzeros"),
        ("AWQ", {f"{DOWN}.scales": torch.ones(3, 128)}, "fits no group size"),
        ("AWQ", {f"{DOWN}.scales": torch.full((4, 128), torch.inf)}, "must be finite"),
        ("GPTQ with desc_act", {f"{DOWN}.g_idx": None}, f"missing tensor {DOWN}.g_idx"),
        ("GPTQ v1", {f"{DOWN}.g_idx": torch.full((256,), 4).int()}, "g_idx must be from 0 to 3"),
        ("GPTQ v1", {f"{DOWN}.bias": torch.ones(128)}, f"unexpected tensor {DOWN}.bias"),
        ("W4A16, asymmetric", {f"{DOWN}.weight_zero_point": None}, "missing tensor"),
        ("W8A8", {f"{DOWN}.weight_zero_point": torch.ones(128, 1).char()}, "unexpected tensor"),
        ("MXFP4", {f"{DOWN}.weight_global_scale": torch.ones(1)}, "unexpected tensor"),
    ],
)
def test_bad_tensor(folder, name, changes, message):
    write(folder, WRITERS[name][0], SIZES)
    edit_tensors(folder, changes)
    with pytest.raises(ValueError, match=message):
        models.load(folder)


HADAMARD = {"config_groups": {"u": {"type": "hadamard"}}}


def in_group(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"load_in_8bit": True}, "bitsandbytes"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, "nvfp4"),
        (in_group(type="float", num_bits=4, group_size=16), "NVFP4"),
        (in_group(num_bits=8, symmetric=False), "symmetric"),
        (in_group(num_bits=3), "num_bits 3"),
        ({"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ({"quant_method": "compressed-tensors", "transform_config": HADAMARD}, "transform_config"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "gptq", "bits": 3}, "bits 3"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 16}, "group_size 16"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
    ],
)
def test_another_format_is_refused_by_name_before_its_weights_download(folder, monkeypatch, settings, name):
    make_model().config.save_pretrained(folder)
    edit_json(folder / "config.json", quantization_config=settings)
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda *_, allow_patterns, **__: asked.extend(allow_patterns) or folder
    )
    with pytest.raises(ValueError, match=f"config.json: unsupported .*{name}"):
        models.load("someone/model")
    assert asked == ["config.json", "generation_config.json", *POOLING_FILES]


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("stored_as", "marked_as"), [("gptq_v2", ...), ("gptq", "gptq_v2")])
def test_symmetric_gptq_whichever_zero_point_is_stored(folder, bits, stored_as, marked_as):
    real, _ = write(folder, gptq(version=stored_as, bits=bits, group_size=128), SIZES)
    edit_quantization(folder, checkpoint_format=marked_as)
    held = held_weights(models.load(folder))
    assert all(torch.equal(held[layer], weight) for layer, weight in real.items())


def test_compressed_tensors_that_are_marked_frozen(folder):
    real, _ = write(folder, compressed("W8A8"), SIZES)
    edit_quantization(folder, quantization_status="frozen")
    held = held_weights(models.load(folder))
    assert all(torch.equal(held[layer], weight) for layer, weight in real.items())
    edit_tensors(folder, real)  # Before compression, the same status stands for float weights that are still unrounded.
    with pytest.raises(ValueError, match=r"unexpected tensor .*weight_scale"):
        models.load(folder)


def edit_quantization(folder, **changes):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"] | changes
    edit_json(folder / "config.json", quantization_config={k: v for k, v in settings.items() if v is not ...})
