"""Checkpoints as they are really saved, and as they go wrong."""

import json
import shutil

import pytest
import torch
from support.checkpoints import (
    edit_json,
    edit_tensors,
    formats_of_projections,
    make_model,
    random_prompt,
    relative_error,
    save_as_fp8,
    their_logits,
)
from support.inputs import QUANTS

from fusedops import models

PROMPT = random_prompt(50)
DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture
def folder(tmp_path):
    make_model(head_dim=32).save_pretrained(tmp_path)
    return tmp_path


def logits_of(folder, **options):
    return models.load(folder, **options).prefill([PROMPT], 50)[0]


def refusal(folder, kind=ValueError, **options):
    with pytest.raises(kind) as raised:
        models.load(folder, **options)
    assert "\n" not in str(raised.value)
    return str(raised.value)


def test_shards_and_only_those_that_the_index_names(folder):
    sharded = folder / "sharded"
    make_model(head_dim=32).save_pretrained(sharded, max_shard_size="100KB")
    shards = sorted(sharded.glob("*.safetensors"))
    assert len(shards) > 3
    (sharded / "consolidated.safetensors").write_text("not read")
    assert torch.equal(logits_of(str(sharded)), logits_of(folder))
    shards[1].unlink()
    assert shards[1].name in refusal(sharded, FileNotFoundError)
    edit_json(sharded / "model.safetensors.index.json", weight_map={DOWN: "../model.safetensors"})
    assert "must name files in its own folder" in refusal(sharded)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("field", ["dtype", "torch_dtype", None])
def test_dtype_comes_from_the_checkpoint(tmp_path, dtype, field):
    make_model().to(dtype).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **{"dtype": ...} | ({field: str(dtype)[6:]} if field else {}))
    assert models.load(tmp_path).dtype == dtype


@pytest.mark.parametrize("type_key", ["type", "rope_type"])
def test_both_config_dialects(folder, type_key):
    unscaled, yarn = logits_of(folder), {"factor": 4.0, "original_max_position_embeddings": 256}
    edit_json(folder / "config.json", rope_parameters={"rope_type": "yarn", "rope_theta": 5e4, **yarn})
    new = logits_of(folder)
    edit_json(folder / "config.json", rope_parameters=..., rope_theta=5e4, rope_scaling={type_key: "yarn", **yarn})
    assert torch.equal(logits_of(folder), new)
    assert relative_error(new, unscaled) > 0.05


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(folder, encoding):
    expected = logits_of(folder)
    for path in folder.glob("*.json"):
        path.write_text("\n" + path.read_text() + "\n\n", encoding=encoding, newline="\r\n")
    assert torch.equal(logits_of(folder), expected)


def test_tied_embeddings_are_held_once(tmp_path):
    theirs = make_model(tie_word_embeddings=True)
    theirs.save_pretrained(tmp_path)
    embedding = theirs.lm_head.weight.detach()
    for stored_head, shared in ((None, True), (embedding, True), (-embedding, False)):
        edit_tensors(tmp_path, {"lm_head.weight": stored_head})
        model = models.load(tmp_path)
        assert (model._decoder.head.weight is model._decoder.embedding) == shared
        expected = their_logits(theirs, PROMPT, 49) * (1 if shared else -1)
        assert relative_error(model.prefill([PROMPT], 50)[0], expected) < 1e-4


def test_an_fp8_checkpoint_keeps_its_values_and_scales(tmp_path):
    theirs = make_model(hidden_size=192, intermediate_size=300, head_dim=32, initializer_range=0.05)
    save_as_fp8(theirs, tmp_path)

    expected = their_logits(theirs, PROMPT, 49)
    for quant, held, bound in ((None, "fp8", 1e-4), ("fp8", "fp8", 0.08), ("int8", "int8", 0.08)):
        model = models.load(tmp_path, quant=quant)
        assert formats_of_projections(model) == {held}
        assert relative_error(model.prefill([PROMPT], 50)[0], expected) < bound
    edit_tensors(tmp_path, {f"{DOWN}_scale_inv": None})
    assert f"missing tensor {DOWN}_scale_inv" in refusal(tmp_path)


@pytest.mark.parametrize("quant", QUANTS)
def test_quant_covers_the_projections_and_the_head_is_int8(folder, quant):
    model = models.load(folder, quant=quant)
    assert formats_of_projections(model) == {quant}
    assert model._decoder.head.weight.quant == model._decoder.embedding.quant == "int8"
    with torch.profiler.profile() as profile:
        model.prefill([PROMPT], 50)
    assert ("fusedops::swiglu_fp8_quant" in {event.name for event in profile.events()}) == (quant == "fp8")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lm_head.weight": None}, "missing tensor lm_head.weight"),
        ({DOWN: None}, f"missing tensor {DOWN}"),
        ({"model.layers.0.mlp.up_proj.bias": torch.ones(200)}, "unexpected tensor model.layers.0.mlp.up_proj.bias"),
        ({f"{DOWN}_scale_inv": torch.ones(1, 2)}, f"unexpected tensor {DOWN}_scale_inv"),
        ({DOWN: torch.ones(96, 199)}, f"tensor {DOWN} must have shape [96, 200], got [96, 199]"),
        ({DOWN: torch.ones(96, 200).char()}, f"tensor {DOWN} has the unsupported dtype I8"),
    ],
)
def test_bad_tensor(folder, changes, message):
    edit_tensors(folder, changes)
    assert message in refusal(folder)


@pytest.mark.parametrize("kept", [0, 5, 200, -1])
def test_cut_off_file(folder, kept):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    assert "model.safetensors is cut off" in refusal(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "unsupported model_type 'gpt2'"),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, "unsupported architectures"),
        ({"hidden_act": "gelu"}, "unsupported hidden_act 'gelu'"),
        ({"hidden_size": "96"}, "unsupported hidden_size '96'"),
        ({"num_key_value_heads": 4}, "unsupported num_key_value_heads 4"),
        ({"head_dim": 512}, "unsupported head_dim 512"),
        ({"rope_parameters": {"rope_type": "proportional"}}, "unsupported rope_type 'proportional'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "factor"),
        ({"partial_rotary_factor": 0.5}, "unsupported partial_rotary_factor 0.5"),
        ({"quantization_config": {"quant_method": "hqq"}}, "unsupported quant_method 'hqq'"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps"),
        ({"layer_types": ["linear_attention"] * 3}, "unsupported layer type 'linear_attention'"),
    ],
)
def test_unsupported_config(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    assert message in refusal(folder)


def test_bad_source_and_options(folder):
    assert "quant must be" in refusal(folder, quant="int3")
    assert "dtype must be" in refusal(folder, dtype=torch.int8)
    assert "cache_dtype must be" in refusal(folder, cache_dtype=torch.int8)
    assert "device 'abacus' is not available" in refusal(folder, device="abacus")
    assert "is a file" in refusal(folder / "config.json", NotADirectoryError)
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3"})[:-1])
    assert "config.json is not valid JSON" in refusal(folder)
    (folder / "config.json").unlink()
    assert "has no config.json" in refusal(folder, FileNotFoundError)
    shutil.rmtree(folder)
    assert "there is no folder" in refusal(str(folder), FileNotFoundError)
