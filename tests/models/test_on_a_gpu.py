"""Whole models on a GPU, real or pretend, with its graphs and with the host a step ahead."""

import pytest
import torch
from support.checkpoints import GEMMA, GPT_OSS, HYBRID, HYBRID_MOE, MOE, make_model, random_prompt

from fusedops import LLM, SamplingParams, models

pytestmark = pytest.mark.vendor("cuda")

FAMILIES = {
    "qwen3": {"head_dim": 32},
    "qwen3_moe": MOE,
    "qwen2": {"model_type": "qwen2"},
    "llama": {"model_type": "llama", "attention_bias": True},
    "mistral": {"model_type": "mistral", "head_dim": 32, "sliding_window": 7},
    "qwen3_5": HYBRID,
    "qwen3_5_moe": HYBRID_MOE,
    "qwen3_next": HYBRID_MOE | {"model_type": "qwen3_next"},
    "gemma3": GEMMA,
    "gpt_oss": GPT_OSS,
}
PROMPTS = [random_prompt(length, seed=length) for length in (3, 20, 1, 9, 18)]


@pytest.fixture(params=FAMILIES)
def folder(request, tmp_path):
    make_model(**FAMILIES[request.param] | {"num_hidden_layers": 2}).save_pretrained(tmp_path)
    return tmp_path


def test_llm_gives_the_cpus_tokens_as_the_batch_grows_and_shrinks(gpu, folder):
    def answers(device):
        """A request joins every second step, and they end in another order, so each bucket is entered and left."""
        llm, latest = LLM(folder, device=device, max_batch=8), {}
        for step in range(20):
            if step % 2 == 0 and (index := step // 2) < len(PROMPTS):
                llm.add(PROMPTS[index], SamplingParams(index % 2, seed=index, max_tokens=(16, 9, 11, 5, 4)[index]))
            latest |= llm.step()
        return latest

    expected = answers("cpu")
    assert [completion.finish_reason for completion in expected.values()] == ["length"] * len(PROMPTS)
    assert answers(gpu) == expected


def test_model_gives_the_cpus_tokens_as_the_batch_grows_and_shrinks(gpu, folder):
    ours, cpus = models.load(folder, device=gpu), models.load(folder)
    free = cpus.generate(PROMPTS, 7)
    ours.eos_token_ids = cpus.eos_token_ids = {free[0][1], free[1][3], free[2][3], free[3][5]}
    for rows in (1, 5, 3):
        assert ours.generate(PROMPTS[:rows], 7) == cpus.generate(PROMPTS[:rows], 7)


@pytest.mark.parametrize("folder", ["qwen3_5"], indirect=True)
def test_what_is_made_in_inference_mode_works_outside_it(cpu_or_gpu, folder):
    expected = models.load(folder).generate(PROMPTS[:2], 4)
    with torch.inference_mode():
        llm = LLM(folder, device=cpu_or_gpu)
        cache = llm.model.new_cache(2, 30)
        llm.model.generate(PROMPTS[:2], 2, cache=cache)
    cache.truncate(0)
    assert llm.model.generate(PROMPTS[:2], 4, cache=cache) == expected
    assert [c.token_ids for c in llm.generate(PROMPTS[:2], SamplingParams(max_tokens=4))] == expected
