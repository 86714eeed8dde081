"""Sliding layers free their pages, and `LLM` still gives the answers of a cache that keeps everything."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.checkpoints import GEMMA, GPT_OSS, make_model, random_prompt

from fusedops import LLM, SamplingParams, models
from fusedops.models.layers.page_groups import PageGroups, by_window

LONG = {"max_position_embeddings": 8192}
MODELS = {
    "one full layer in three": GEMMA | LONG | {"sliding_window_pattern": 3, "sliding_window": 40},
    "a group that is not filled": {
        "head_dim": 32, "num_hidden_layers": 5, "use_sliding_window": True, "sliding_window": 33, "max_window_layers": 2
    },
    "sinks": GPT_OSS | {"num_hidden_layers": 2},
    "every layer slides": {"model_type": "mistral", "head_dim": 32, "num_hidden_layers": 2, "sliding_window": 64},
}  # fmt: skip
MIXED = "one full layer in three"
STEMS = [random_prompt(260, seed) for seed in range(2)]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """For each model, its folder and that of a draft which is right about half of the time."""
    folders = {}
    for name, fields in MODELS.items():
        model, folders[name] = make_model(**fields), [tmp_path_factory.mktemp("windows") for _ in range(2)]
        model.save_pretrained(folders[name][0])
        with torch.no_grad():
            model.model.layers[-1].self_attn.v_proj.weight[:16] = 0
        model.save_pretrained(folders[name][1])
    return folders


def spoil_free_pages(llm):
    """A kernel that reads past its window then gives NaN, even if it multiplies what it reads by zero."""
    pool = llm._engine.loop.scheduler.pool
    unused = [*pool._free, *range(pool._written, pool.count)]
    for layer in llm._engine.loop._runner._program.state:
        for tensor in layer:
            tensor[unused] = torch.nan


def run_with_arrivals(llm, requests, after_step=lambda llm: None):
    """Each request is a prompt, its settings, and the steps that pass before the next one arrives."""
    latest = {}
    for index, (prompt, params, steps) in enumerate(requests):
        llm.add(prompt, params)
        while steps > 0 or (index == len(requests) - 1 and llm._engine.loop.has_work):
            after_step(llm)
            latest |= llm.step()
            steps -= 1
    pool = llm._engine.loop.scheduler.pool
    assert pool.available == pool.count
    return [latest[index] for index in sorted(latest)]


# The stem, how much of it the prompt shares, its own tokens, its answer's, and the steps until the next request.
REQUESTS = st.tuples(*(st.integers(*ends) for ends in ((0, 1), (0, 260), (1, 100), (1, 70), (0, 12))))
CROWD = [(0, 200, 60, 70, 0), (0, 200, 9, 70, 0), (1, 30, 1, 70, 0), (0, 130, 1, 70, 0), (1, 5, 5, 70, 0)]


@settings(max_examples=settings().max_examples // 3)
@example(name=MIXED, speculate="draft", cache_tokens=448, drawn=CROWD)
@given(
    name=st.sampled_from(list(MODELS)),
    speculate=st.sampled_from([None, "lookup", "draft"]),
    cache_tokens=st.sampled_from([448, 1024]),
    drawn=st.lists(REQUESTS, min_size=2, max_size=5),
)
def test_windows_prefixes_preemption_and_drafts_give_the_answers_of_solo_runs(
    folders, name, speculate, cache_tokens, drawn
):
    folder, draft = folders[name]
    requests = [
        (STEMS[stem][:shared] + random_prompt(own, own), SamplingParams(max_tokens=new), steps)
        for stem, shared, own, new, steps in drawn
    ]
    llm = LLM(folder, max_batch=4, cache_tokens=cache_tokens, speculate=draft if speculate == "draft" else speculate)
    completions = run_with_arrivals(llm, requests, spoil_free_pages)
    solo = [llm.model.generate([prompt], params.max_tokens)[0] for prompt, params, _ in requests]
    assert [completion.token_ids for completion in completions] == solo
    if drawn == CROWD:
        assert llm._engine.loop.scheduler.preemptions
        assert any(completion.cached_tokens for completion in completions)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_bits_are_those_of_a_cache_that_keeps_everything(isa, folders, dtype):
    llm = LLM(folders[MIXED][0], dtype=dtype, cache_tokens=512)
    prompts, params = [STEMS[0] + STEMS[1][:70], STEMS[0] + [1]], SamplingParams(max_tokens=40, logprobs=0)
    completions = run_with_arrivals(llm, [(prompt, params, 3) for prompt in prompts], spoil_free_pages)
    assert completions[1].cached_tokens == 256
    for prompt, completion in zip(prompts, completions, strict=True):
        logits, cache = llm.model.prefill([prompt], 400)
        for token, logprobs in zip(completion.token_ids, completion.logprobs, strict=True):
            assert logprobs[token] == logits.log_softmax(1)[0, token].item()
            logits = llm.model.decode([token], cache)


@pytest.mark.vendor("cuda")
def test_a_gpu_gives_the_cpus_tokens(gpu, folders):
    requests = [(STEMS[0][:length], SamplingParams(max_tokens=8), 3) for length in (75, 90)]
    llms = [LLM(folders[MIXED][0], device=device, max_batch=2, cache_tokens=256) for device in (gpu, "cpu")]
    ours, cpus = ([completion.token_ids for completion in run_with_arrivals(llm, requests)] for llm in llms)
    assert ours == cpus


@pytest.mark.parametrize(("name", "longest"), [(MIXED, 22 * 3 * 32 - 2 * 19 * 32), ("every layer slides", 1024)])
def test_a_request_may_be_longer_than_cache_tokens(folders, name, longest):
    llm, prompt = LLM(folders[name][0], cache_tokens=22 * 32), random_prompt(longest - 40)
    (completion,) = llm.generate(prompt, SamplingParams(max_tokens=100))
    assert [completion.token_ids] == models.load(folders[name][0]).generate([prompt], 41)
    assert completion.finish_reason == ("error" if name == MIXED else "length")


def test_a_long_request_writes_little_more_than_its_full_layers_need(folders):
    llm = LLM(folders[MIXED][0])
    llm.generate(random_prompt(6000), SamplingParams(max_tokens=100))
    pool = llm._engine.loop.scheduler.pool
    window, chunk, passed, before_the_prompts_end = 64, 512 + 32, 1024, 128
    assert pool._written * 32 <= 6144 + 2 * (window + chunk + passed + before_the_prompts_end)


def test_where_a_prefix_is_reused(folders):
    llm, system, params = LLM(folders[MIXED][0]), random_prompt(320), SamplingParams(max_tokens=1)

    def cached(prompt, params=params):
        return llm.generate(prompt, params)[0].cached_tokens

    # The window at the end of the system prompt is long gone. The second prompt shows that it is worth keeping.
    assert [cached(system + random_prompt(1500, seed)) for seed in (2, 3, 4, 5)] == [0, 0, 320, 320]
    assert cached(system + random_prompt(1500, 5)[:800] + [1]) == 1120, "this was passed only lately"
    question = random_prompt(500, 6)
    (answer,) = llm.generate(question, SamplingParams(max_tokens=1300))
    assert cached([*question, *answer.token_ids, 1]) == 1799, "a chat's next turn"
    assert cached([*question[:-3], 1, 2, 3, 4]) == 480, "the same, if its template rewrites the answer"


@pytest.mark.parametrize(
    ("windows", "expected"),
    [
        ([None, 0, None], PageGroups()),
        ([7, 7], PageGroups((7,), (0, 0))),
        ([7, 7, None, 7, 7, None, 7], PageGroups((None, 7, 7, 7), (1, 1, 0, 2, 2, 0, 3))),
        ([None] + [7] * 23, PageGroups((None,) + (7,) * 8, (0, *(1 + layer // 3 for layer in range(23))))),
    ],
)
def test_the_groups(windows, expected):
    assert by_window(windows) == expected
