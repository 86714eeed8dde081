"""Qwen3.5 and Qwen3-Next: their checkpoints, and going back to an earlier state, which they cannot simply cut."""

import copy
from unittest import mock

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from support.checkpoints import (
    HYBRID,
    HYBRID_MOE,
    edit_json,
    edit_tensors,
    make_model,
    our_logits,
    random_prompt,
    relative_error,
    their_logits,
)
from support.low_bit_checkpoints import save_as_gptq

from fusedops import models
from fusedops.models.runtime.runner import Runner

IDS = random_prompt(40)
FAMILIES = {"dense": HYBRID, "mixture": HYBRID_MOE, "next": HYBRID_MOE | {"model_type": "qwen3_next"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    make_model(**HYBRID).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return models.load(folder)


@pytest.fixture
def early_ending(folder, cpu_or_gpu):
    model = models.load(folder, device=cpu_or_gpu)
    model.eos_token_ids = frozenset(range(0, 300, 5))
    return model


def fresh_logits(model, ids):
    return model.prefill([ids], len(ids))[0][0]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_backend_matches_transformers(device, tmp_path, family):
    theirs = make_model(**FAMILIES[family] | {"num_hidden_layers": 2})
    theirs.set_experts_implementation("eager")  # The emulator stands in for PyTorch's grouped product.
    theirs.save_pretrained(tmp_path)
    assert (
        relative_error(our_logits(models.load(tmp_path, device=device), IDS, 36), their_logits(theirs, IDS, 36)) < 1e-4
    )


@pytest.mark.parametrize("family", ["dense", "mixture"])
def test_a_multimodal_checkpoint_loads_as_it_is(tmp_path, family):
    text = make_model(**FAMILIES[family], tie_word_embeddings=family == "dense")
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 96}
    config = transformers.AutoConfig.for_model(
        text.config.model_type.removesuffix("_text"), text_config=text.config.to_dict(), vision_config=vision,
        tie_word_embeddings=family == "dense",
    )  # fmt: skip
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(tmp_path)
    names = load_file(tmp_path / "model.safetensors").keys()
    assert {"model.visual", "model.language_model"} <= {".".join(name.split(".")[:2]) for name in names}
    edit_tensors(tmp_path, {"mtp.layers.0.mlp.up_proj.weight": torch.ones(2, 2)})
    assert relative_error(our_logits(models.load(tmp_path), IDS, 30), their_logits(text, IDS, 30)) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("quant", "bound"), [(None, 1e-4), ("int8", 0.15), ("fp8", 0.3), ("uint4", 0.6)])
def test_quantized_and_saved(tmp_path, family, quant, bound):
    theirs = make_model(**FAMILIES[family] | {"initializer_range": 0.04, "intermediate_size": 128})
    theirs.save_pretrained(tmp_path / "source")
    ours = models.load(tmp_path / "source", quant=quant)
    logits = our_logits(ours, IDS, 20)
    assert relative_error(logits, their_logits(theirs, IDS, 20)) < bound
    assert {place.weight.quant for place in ours._origin.places if place.layer.endswith(("_a", "_ba", "_gate"))} == {
        None
    }
    ours.save(tmp_path / "saved")
    again = our_logits(models.load(tmp_path / "saved", quant=quant), IDS, 20)
    assert relative_error(again, logits) < 1e-3
    if quant == "uint4" and family != "dense":
        return  # transformers drops the zero points of any mixture's experts.
    options = {"quantization_config": transformers.CompressedTensorsConfig(dequantize=True)} if quant else {}
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved", **options)
    assert torch.cosine_similarity(their_logits(reloaded, IDS, 20), logits).median() > 0.995


def test_gptq_with_activation_order(tmp_path):
    make_model(**HYBRID | {"intermediate_size": 128, "initializer_range": 0.04}).save_pretrained(tmp_path)
    plain = our_logits(models.load(tmp_path), IDS, 20)
    save_as_gptq(tmp_path, bits=8, group_size=-1, desc_act=True)
    assert 0 < relative_error(our_logits(models.load(tmp_path), IDS, 20), plain) < 0.05


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"linear_num_value_heads": 3}, "linear_num_value_heads 3"),
        ({"linear_key_head_dim": 512}, "linear_key_head_dim 512"),
        ({"layer_types": ["sliding_attention"] * 4}, "layer type 'sliding_attention'"),
    ],
)
def test_unsupported_config(tmp_path, changes, message):
    make_model(**HYBRID).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(ValueError, match=f"unsupported {message}"):
        models.load(tmp_path)


def fail(*_):
    raise KeyboardInterrupt


CALLS = st.tuples(st.sampled_from(["extend", "decode", "generate", "truncate", "fail", "copy"]), st.integers(1, 12))


@settings(max_examples=settings().max_examples // 3)
@given(calls=st.lists(CALLS, max_size=10))
def test_any_sequence_of_calls_gives_the_logits_of_a_fresh_prefill(model, early_ending, calls):
    cache, rows = early_ending.new_cache(2, 200), [[], []]
    for number, (call, size) in enumerate(calls):
        new = [random_prompt(1 if call == "decode" else size + row, 2 * number + row) for row in range(2)]
        if call in ("extend", "decode"):
            early_ending.extend(new, cache)
            rows = [held + own for held, own in zip(rows, new, strict=True)]
        elif call == "generate":
            answers = early_ending.generate(new, size, cache=cache)
            rows = [held + own + answer[:-1] for held, own, answer in zip(rows, new, answers, strict=True)]
        elif call == "truncate":
            rows = [rows[0][:-size], rows[1][: -size // 4]]
            cache.truncate(list(map(len, rows)))
        elif call == "fail":
            with pytest.raises(KeyboardInterrupt):
                early_ending.generate(new, 3, cache=cache, on_token=fail)
        else:
            cache = copy.deepcopy(cache)
    assert cache.lengths.tolist() == list(map(len, rows))
    for logits, row in zip(early_ending.decode([7, 7], cache).cpu(), rows, strict=True):
        assert relative_error(logits, fresh_logits(model, [*row, 7])) < 1e-4


def test_going_back_computes_only_the_tokens_since_a_snapshot(model):
    _, cache = model.prefill([IDS], 400)
    with mock.patch.object(Runner, "_run", autospec=True, side_effect=Runner._run) as step:
        for decoded, kept, computed in ((5, 40, 1), (5, 43, 4), (300, 340, 45), (1, 39, 40)):
            model.generate([[1]], decoded, cache=cache)
            cache.truncate(kept)
            model.decode([2], cache)
            assert len(step.call_args.args[1].tokens) <= computed
            cache.truncate(kept)


def test_a_step_is_charged_for_reading_and_writing_the_state(model):
    state, keys = 2 * 4 * (4 * 16 * 24 + 3 * (2 * 2 * 16 + 4 * 24)), 2 * 4 * 2 * 2 * 32
    assert model.bytes_per_step([10]) - model.bytes_per_step([]) == 2 * state + 10 * keys
