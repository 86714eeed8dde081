"""A whole model's steps: which kernels they launch, and that those may overlap each other."""

import pytest
import torch
from support.checkpoints import MOE, make_model, our_logits, random_prompt, relative_error
from support.inputs import BF16, FP8, FP16, QUANTS

from fusedops import LLM, SamplingParams, models
from fusedops.models.loader import seeded

from . import stand_ins

LAYER = ["LeanRmsNorm", "LeanGemm", "LeanAttention", "LeanGemm", "LeanRmsNorm", "LeanGemm", "LeanGemm"]
HEAD = ["LeanRmsNorm", "LeanGemm"]
WIDTHS = {"0.6B": {}, "8B": {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32}}


pytestmark = pytest.mark.usefixtures("gpu")


def decode_step(launches, folder, **options):
    """The launches of a graph's replay, whose logits are checked against the CPU's."""
    model, ids = models.load(folder, device="cuda", **options), random_prompt(4)
    _, cache = model.prefill([ids[:2]], 4)
    model.decode(ids[2:3], cache)
    launches()
    logits, step = model.decode(ids[3:], cache), launches()
    assert relative_error(logits.cpu(), our_logits(models.load(folder, **options), ids, 1)[-1]) < 0.06
    return step


@pytest.mark.parametrize("size", WIDTHS)
def test_a_qwen3_layer_is_seven_lean_launches(backend, launches, real_chip, tmp_path, size):
    seeded.write_seeded_checkpoint(
        tmp_path, seeded.QWEN3_0_6B | WIDTHS[size] | {"num_hidden_layers": 1, "vocab_size": 300}
    )
    step = decode_step(launches, tmp_path)
    assert [launch.family for launch in step] == LAYER + HEAD
    assert all(launch.overlaps == (backend == "cuda") for launch in step)


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        *(({}, {"quant": quant, "dtype": BF16}) for quant in QUANTS),
        ({}, {"dtype": FP16, "optimize": "throughput", "cache_dtype": FP8}),
        ({"head_dim": 256, "use_sliding_window": True, "sliding_window": 2, "max_window_layers": 1}, {"dtype": BF16}),
        ({"model_type": "llama", "attention_bias": True, "mlp_bias": True}, {"dtype": BF16}),
    ],
    ids=str,
)
def test_so_is_a_layer_in_every_format(backend, launches, tmp_path, fields, options):
    make_model(**{"head_dim": 64, "num_hidden_layers": 2, "initializer_range": 0.05} | fields).save_pretrained(tmp_path)
    assert [launch.family for launch in decode_step(launches, tmp_path, **options)] == LAYER * 2 + HEAD


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_a_delta_net_takes_two_lean_launches_between_its_projections(backend, launches, real_chip, tmp_path, dtype):
    sizes = {
        "num_hidden_layers": 2,
        "full_attention_interval": 2,
        "vocab_size": 300,
        "hidden_size": 128,
        "intermediate_size": 128,
    }
    seeded.write_seeded_checkpoint(tmp_path, seeded.QWEN3_5_0_8B | sizes)
    step = decode_step(launches, tmp_path, dtype=dtype)
    delta, gated = (
        [*LAYER[:2], "LeanConvStep", "LeanDeltaStep", *LAYER[3:]],
        [*LAYER[:3], "LeanSigmoidGate", *LAYER[3:]],
    )
    assert [launch.family for launch in step] == delta + gated + HEAD
    assert all(launch.overlaps == (backend == "cuda") for launch in step)


def test_a_mixtures_step_is_lean_but_for_its_routing(backend, launches, tmp_path):
    make_model(**MOE | {"head_dim": 64, "num_hidden_layers": 1}).save_pretrained(tmp_path)
    families = [launch.family for launch in decode_step(launches, tmp_path, dtype=BF16)]
    experts = ["LeanGemm", "ChooseExperts", "PlaceRoutes", "LeanGemm", "LeanSwiglu", "LeanGemm", "Combine"]
    assert families == LAYER[:5] + experts + HEAD


def test_the_paged_engine_overlaps_safely_from_step_to_step(backend, launches, tmp_path):
    make_model(head_dim=64, num_hidden_layers=2, initializer_range=0.1).save_pretrained(tmp_path)
    prompts, params = [random_prompt(15), random_prompt(30, 2), random_prompt(2, 3)], SamplingParams(max_tokens=4)
    completions = LLM(tmp_path, dtype=FP16, device="cuda").generate(prompts, params)
    assert [launch.family for launch in launches()][-2 * 17 :] == [*LAYER * 2, *HEAD, "SampleTokens"] * 2
    assert completions == LLM(tmp_path, dtype=FP16).generate(prompts, params)


@pytest.mark.parametrize("fields", [{}, MOE | {"num_experts": 4, "num_experts_per_tok": 2, "initializer_range": 0.05}])
def test_a_long_prefill_for_throughput_leaves_every_product_to_the_vendor(backend, launches, tmp_path, fields):
    make_model(**{"head_dim": 32, "num_hidden_layers": 2, "initializer_range": 0.08} | fields).save_pretrained(tmp_path)
    ids, model = random_prompt(130), models.load(tmp_path, dtype=BF16, optimize="throughput", device="cuda")
    (logits,) = model.extend([ids], model.new_cache(1, 130), all_logits=True)
    families = {launch.family for launch in launches()}
    assert "GatherKeys" in families
    assert ("GroupOffsets" in families, "TiledGemm" in families) == (
        bool(fields) and backend == "cuda",
        bool(fields) and backend == "hip",
    )
    assert not families & {"StreamingGemm", "LeanGemm", "ExpandWeights", "MatrixAttention"}
    expected = our_logits(models.load(tmp_path, dtype=BF16), ids, 0)
    assert ((logits.cpu() - expected).norm(dim=1) / expected.norm(dim=1)).median() < 2e-2


def test_an_fp8_models_prefill_multiplies_in_fp8(tmp_path):
    make_model(head_dim=32, num_hidden_layers=1, intermediate_size=192, initializer_range=0.05).save_pretrained(
        tmp_path
    )
    ids, model = random_prompt(260), models.load(tmp_path, dtype=BF16, quant="fp8", device="cuda")
    (logits,) = model.extend([ids], model.new_cache(1, 260), all_logits=True)
    assert [call.name for call in stand_ins.calls].count("_scaled_mm") == 4
    exact = models.load(tmp_path)
    assert relative_error(logits.cpu(), exact.extend([ids], exact.new_cache(1, 260), all_logits=True)[0]) < 0.08


def test_prompts_and_decoding_rows_attend_apart(backend, launches, tmp_path):
    """The second prompt's first pages are the first one's, so it follows cached keys."""
    make_model(head_dim=32, num_hidden_layers=1, initializer_range=0.1).save_pretrained(tmp_path)
    first = random_prompt(40)

    def answers(llm):
        llm.add(first, SamplingParams(max_tokens=4))
        llm.step(), llm.step()
        stand_ins.calls.clear()
        prompts = [first[:32] + random_prompt(140, 2), random_prompt(130, 3)]
        return [completion.token_ids for completion in llm.generate(prompts, SamplingParams(max_tokens=3))]

    ours = answers(LLM(tmp_path, dtype=FP16, device="cuda"))
    flash = [call.rows for call in stand_ins.calls if call.name == "_flash_attention_forward"]
    assert flash == ([140, 130] if backend == "cuda" else [130])
    assert ours == answers(LLM(tmp_path, dtype=FP16))


def test_prefill_chunks_grow_with_free_memory(backend, tmp_path, monkeypatch):
    make_model().save_pretrained(tmp_path)
    chunks = []
    for free in (0, 8 * 16 * 1280 * 3000, 1 << 40):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device, free=free: (free, free))
        chunks.append(models.load(tmp_path, device="cuda")._decoder.chunk_tokens)
    assert chunks == [2048, 3000, 8192]
