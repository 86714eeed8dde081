"""On the CPU a request gives the same bits, whatever its batch, its chunks, the threads and the cache of prefixes."""

import pytest
import torch
from support.checkpoints import HYBRID, MOE, make_model, random_prompt

from fusedops import LLM, SamplingParams, models

PARAMS = SamplingParams(temperature=0.9, seed=1, max_tokens=6, logprobs=5)
FAMILIES = {"dense": {"head_dim": 32}, "experts": MOE, "recurrent": HYBRID}
# A step has 512 tokens and a page 32. So these leave one token after a step, one after the cached pages, and a few.
PROMPTS = [random_prompt(length, seed=length) for length in (513, 65, 35, 1)]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in FAMILIES}
    for name, fields in FAMILIES.items():
        make_model(**fields).save_pretrained(folders[name])
    return folders


@pytest.mark.parametrize(
    ("family", "dtype", "quant"),
    [
        *((family, "fp32", None) for family in FAMILIES),
        *(("dense", "bf16", quant) for quant in (None, "int8", "fp8", "mxfp4")),
        ("experts", "fp32", "uint4"),
        ("recurrent", "fp32", "int4"),
    ],
)
def test_log_probabilities_repeat(isa, folders, set_threads, family, dtype, quant):
    def answers(llm, prompts):
        return [completion.logprobs for completion in llm.generate(prompts, PARAMS)]

    def fresh():
        return LLM(folders[family], dtype=dtype, quant=quant)

    set_threads(1)
    llm = fresh()
    alone = [answers(llm, [prompt])[0] for prompt in PROMPTS]
    set_threads(3)
    repeated = llm.generate(PROMPTS, PARAMS)
    assert repeated[0].cached_tokens >= 480
    assert [completion.logprobs for completion in repeated] == alone
    assert answers(fresh(), PROMPTS) == alone
    # The first prompt leaves room in its step for one token of the next.
    assert answers(fresh(), [random_prompt(511), *PROMPTS[::-1]])[:0:-1] == alone


@pytest.mark.parametrize("family", FAMILIES)
def test_a_models_logits_do_not_depend_on_the_other_rows(folders, family):
    model = models.load(folders[family])
    alone, _ = model.prefill([PROMPTS[1]], 300)
    # Two even chunks of 289 tokens cut the second prompt after all but one of its tokens.
    together, _ = model.prefill([random_prompt(225), PROMPTS[1], random_prompt(288)], 300)
    assert torch.equal(together[1], alone[0])
