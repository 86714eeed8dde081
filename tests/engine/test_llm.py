"""`LLM` on token ids. However a request is scheduled, it gets the tokens that it would get alone."""

import threading
import types
from unittest import mock

import psutil
import pytest
import torch
from support.checkpoints import HYBRID, MOE, edit_json, make_model, random_prompt

from fusedops import LLM, SamplingParams, models
from fusedops.engine import speculation
from fusedops.engine.scheduler import Scheduler

PREFIX = random_prompt(70, seed=9)
PROMPTS = [random_prompt(n, seed=n) for n in (1, 5, 33, 210, 64)] + [
    PREFIX + random_prompt(n, seed=n) for n in (0, 3, 40)
]
SETTINGS = [
    {},
    {"temperature": 0.8},
    {"temperature": 1.2, "top_k": 20, "top_p": 0.9},
    {"repetition_penalty": 1.4, "presence_penalty": 0.5},
    {"temperature": 1.0, "top_p": 0.8, "min_p": 0.02, "repetition_penalty": 0.3},
    {},
    # A seeded model seldom repeats itself. These two have few tokens to choose from, so lookup is often right.
    {"logit_bias": {7: 100, 8: 100}},
    {"temperature": 0.8, "logit_bias": {7: 100, 8: 100}},
]
PARAMS = [SamplingParams(**settings, seed=i, max_tokens=20 + 7 * i, logprobs=2) for i, settings in enumerate(SETTINGS)]


@pytest.fixture(scope="module")
def fields(request):
    return {"attention": {"head_dim": 32}, "recurrent": HYBRID}[getattr(request, "param", "attention")]


also_recurrent = pytest.mark.parametrize("fields", ["attention", "recurrent"], indirect=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, fields):
    folder = tmp_path_factory.mktemp("model")
    make_model(**fields).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def draft(tmp_path_factory, fields):
    """Near enough to the model to be right about half of the time, and with a larger vocabulary."""
    folder, model = tmp_path_factory.mktemp("draft"), make_model(**fields)
    with torch.no_grad():
        model.model.layers[-1].mlp.down_proj.weight.mul_(0.5)
    model.resize_token_embeddings(310)
    model.save_pretrained(folder)
    return folder


def one_at_a_time(folder, prompts=PROMPTS, params=PARAMS, **options):
    return [LLM(folder, max_batch=1, **options).generate([p], own)[0] for p, own in zip(prompts, params, strict=True)]


@pytest.fixture(scope="module")
def alone(folder):
    return one_at_a_time(folder)


def assert_same(completions, expected):
    assert [(c.token_ids, c.finish_reason) for c in completions] == [(c.token_ids, c.finish_reason) for c in expected]
    for completion, other in zip(completions, expected, strict=True):
        assert completion.logprobs == (other.logprobs and [pytest.approx(entry, abs=2e-3) for entry in other.logprobs])


def assert_no_page_is_held(llm):
    assert llm.step() == {}
    pool = llm._engine.loop.scheduler.pool
    assert pool.available == pool.count
    assert (states := llm._engine.loop.scheduler.states) is None or states.slots.available == states.slots.count


def spy_on(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


@also_recurrent
def test_greedy_is_what_the_model_generates(folder):
    completions = LLM(folder).generate(PROMPTS, SamplingParams(max_tokens=12))
    assert [c.token_ids for c in completions] == models.load(folder).generate(PROMPTS, 12)
    assert {(c.text, c.finish_reason, c.logprobs, c.error) for c in completions} == {(None, "length", None, None)}


def check_scheduling(folder, draft, alone, speculate, **options):
    llm = LLM(folder, speculate=draft if speculate == "draft" else speculate, **options)
    with spy_on(speculation.GuessBudget, "note") as guessed:
        assert_same(llm.generate(PROMPTS, PARAMS), alone)
        again = llm.generate(PROMPTS[::-1], PARAMS[::-1])
    assert_same(again, alone[::-1])
    assert all(completion.cached_tokens >= 64 for completion in again[:3])
    assert (llm._engine.loop.scheduler.preemptions > 0) == (options["cache_tokens"] is not None)
    outcomes = {count == accepted for _, count, accepted in (call.args for call in guessed.call_args_list)}
    assert (False in outcomes) == (speculate is not None)
    assert True in outcomes or speculate is None
    assert_no_page_is_held(llm)


@also_recurrent
@pytest.mark.parametrize("speculate", [None, "lookup", "draft"])
@pytest.mark.parametrize(("max_batch", "cache_tokens"), [(None, None), (3, None), (8, 288)])
def test_every_way_of_scheduling(folder, draft, alone, max_batch, cache_tokens, speculate):
    check_scheduling(folder, draft, alone, speculate, max_batch=max_batch, cache_tokens=cache_tokens)


@pytest.mark.vendor("cuda")
@pytest.mark.parametrize(
    ("fields", "speculate", "max_batch", "cache_tokens"),
    [("recurrent", None, 8, 288), ("recurrent", "lookup", None, None), ("attention", "draft", 3, None)],
    indirect=["fields"],
)
def test_some_of_them_on_a_gpu(gpu, folder, draft, alone, max_batch, cache_tokens, speculate):
    check_scheduling(folder, draft, alone, speculate, max_batch=max_batch, cache_tokens=cache_tokens, device=gpu)


@also_recurrent
def test_a_callers_own_loop_with_late_and_cancelled_requests(cpu_or_gpu, folder, alone):
    llm, ids, latest = LLM(folder, max_batch=3, cache_tokens=320, device=cpu_or_gpu), [], {}
    for step in range(600):
        if step % 3 == 0 and len(ids) < len(PROMPTS):
            ids.append(llm.add(PROMPTS[len(ids)], PARAMS[len(ids)]))
        if step in (10, 19):  # One is running, and one is still waiting.
            llm.cancel(ids[1] if step == 10 else ids[6])
            latest.pop(ids[1], None)
        for request, completion in llm.step().items():
            assert completion.token_ids == alone[request].token_ids[: len(completion.token_ids)]
            assert request not in latest or latest[request].finish_reason is None
            latest[request] = completion
    assert sorted(latest) == [0, 2, 3, 4, 5, 7]
    assert_same([latest[i] for i in latest], [alone[i] for i in latest])
    llm.cancel(0)
    assert_no_page_is_held(llm)


def test_generate_keeps_what_it_advances_of_added_requests(folder, alone):
    llm = LLM(folder)
    request = llm.add(PROMPTS[0], PARAMS[0])
    llm.generate([PROMPTS[3]], PARAMS[3])
    assert_same([llm.step()[request]], alone[:1])


@also_recurrent
def test_an_interrupted_step_loses_no_request(cpu_or_gpu, folder, alone):
    llm, latest = LLM(folder, device=cpu_or_gpu), {}
    for prompt, params in zip(PROMPTS, PARAMS, strict=True):
        llm.add(prompt, params)
    for step in range(120):
        if step in (1, 12):
            with (
                mock.patch.object(torch, "from_numpy", side_effect=KeyboardInterrupt),
                pytest.raises(KeyboardInterrupt),
            ):
                llm.step()
        latest |= llm.step()
    assert_same([latest[i] for i in sorted(latest)], alone)


def test_threads_share_one_llm(folder, alone):
    llm, results = LLM(folder, max_batch=2), {}
    threads = [
        threading.Thread(target=lambda i=i: results.update({i: llm.generate(PROMPTS[i::3], PARAMS[i::3])}))
        for i in range(3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for i in range(3):
        assert_same(results[i], alone[i::3])


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        (MOE, {}),
        ({"use_sliding_window": True, "sliding_window": 10, "max_window_layers": 1}, {}),
        ({}, {"quant": "fp8"}),
        ({}, {"cache_dtype": "fp8"}),
    ],
    ids=["experts", "window", "quant", "fp8 cache"],
)
def test_other_models(tmp_path, fields, options):
    make_model(**{"head_dim": 32} | fields).save_pretrained(tmp_path)
    prompts = [PREFIX[:n] for n in (9, 40, 70, 28)]
    completions = LLM(tmp_path, cache_tokens=128, speculate="lookup", **options).generate(
        prompts, SamplingParams(max_tokens=30)
    )
    assert [c.token_ids for c in completions] == models.load(tmp_path, **options).generate(prompts, 30)


def test_a_cpu_records_each_size_of_step_once(folder):
    llm = LLM(folder, max_batch=4)
    prompts, params = PROMPTS[:3], SamplingParams(temperature=0.8, seed=1, max_tokens=5)
    completions = llm.generate(prompts, params)
    assert_same(completions, one_at_a_time(folder, prompts, [params] * 3))
    assert_same(llm.generate(prompts[::-1], params), completions[::-1])
    assert len(llm._engine.loop._runner._replayers[0].recordings) == 1


def test_a_gpu_starts_each_step_before_it_reads_the_last(gpu, folder):
    llm = LLM(folder, device=gpu)
    request = llm.add(PROMPTS[1], SamplingParams(max_tokens=3))
    (sequence,) = llm._engine.loop.scheduler.waiting
    for started in range(3):
        answered = [len(completion.token_ids) for completion in llm.step().values()]
        assert (sequence.computed, answered) == (len(PROMPTS[1]) + started, [started] if started else [])
    assert llm.step()[request].finish_reason == "length"


def test_a_fixed_batch_whose_rows_end_early(cpu_or_gpu, folder):
    model, free = models.load(folder, device=cpu_or_gpu), models.load(folder).generate(PROMPTS[:5], 9)
    for prompts in (PROMPTS[:3], PROMPTS[:5]):
        model.eos_token_ids = eos = {free[0][0], free[2][4]}
        expected = [ids[: next((i + 1 for i, t in enumerate(ids) if t in eos), 9)] for ids in free[: len(prompts)]]
        cache = model.new_cache(len(prompts), 220)
        assert model.generate(prompts, 9, cache=cache) == expected
        assert cache.lengths.tolist() == [len(p) + len(ids) - 1 for p, ids in zip(prompts, expected, strict=True)]


def test_lookup_saves_most_steps_of_an_answer_that_repeats_itself(folder):
    repeating = SamplingParams(max_tokens=80, presence_penalty=-2, repetition_penalty=0.05)
    with spy_on(Scheduler, "schedule") as steps:
        completions = LLM(folder, speculate="lookup").generate([PROMPTS[0]], repeating)
    assert steps.call_count <= 25
    assert_same(completions, one_at_a_time(folder, PROMPTS[:1], [repeating]))


def test_speculation_backs_off_while_guesses_miss(folder, tmp_path):
    contrary = make_model(head_dim=32)
    contrary.lm_head.weight.data.neg_()
    contrary.save_pretrained(tmp_path)
    with spy_on(speculation.GuessBudget, "note") as guessed:
        LLM(folder, speculate=tmp_path).generate([PROMPTS[1]], SamplingParams(max_tokens=200))
    assert 5 <= guessed.call_count <= 12


def test_a_draft_that_is_always_right_saves_most_steps(folder):
    llm = LLM(folder, speculate=folder)
    with spy_on(Scheduler, "schedule") as steps:
        llm.generate([PROMPTS[1]], SamplingParams(max_tokens=80))
    assert steps.call_count <= 13


def test_stops(folder, alone, tmp_path):
    free = alone[0].token_ids
    make_model(head_dim=32).save_pretrained(tmp_path)
    edit_json(tmp_path / "generation_config.json", eos_token_id=free[5])
    params = [{}, {"ignore_eos": True}, {"stop_token_ids": [free[2]]}, {"max_tokens": 0}]
    completions = LLM(tmp_path).generate(
        [PROMPTS[0]] * 4, [SamplingParams(**{"max_tokens": 9} | own) for own in params]
    )
    assert [(c.token_ids, c.finish_reason) for c in completions] == [
        (free[:6], "stop"), (free[:9], "length"), (free[:3], "stop"), ([], "length"),
    ]  # fmt: skip


def test_the_context_ends_an_answer(folder):
    (completion,) = LLM(folder).generate(random_prompt(1020), SamplingParams(max_tokens=10**12))
    assert (len(completion.token_ids), completion.finish_reason) == (4, "length")


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ([], {}, "the prompt is empty"),
        ([1, 300], {}, "token id 300 is out of range 0 to 299"),
        ([-1], {}, "token id -1 is out of range"),
        ([2**40], {}, "a list of integer token ids"),
        ([1.5], {}, "a list of integer token ids"),
        (None, {}, "a list of integer token ids"),
        ("text", {}, "a string needs a tokenizer"),
        ([1], {"stop": "x"}, "a stop string needs a tokenizer"),
        ([1] * 1024, {}, "the prompt has 1024 tokens; the model takes 1 to 1023"),
        ([1] * 129, {}, "the prompt has 129 tokens, and the cache holds 128; raise cache_tokens"),
        ([1] * 120, {}, "the answer had not ended at 129 tokens, and the cache holds 128"),
    ],
)
def test_a_bad_request_spares_the_others(folder, alone, prompt, params, message):
    llm = LLM(folder, cache_tokens=128)
    first, bad, last = llm.generate([PROMPTS[0], prompt, PROMPTS[1]], [PARAMS[0], SamplingParams(**params), PARAMS[1]])
    assert_same([first, last], alone[:2])
    assert bad.finish_reason == "error"
    assert message in bad.error


def test_a_request_whose_logits_are_nan_spares_the_others(cpu_or_gpu, tmp_path, alone):
    model = make_model(head_dim=32)
    unused = min(set(range(300)) - {*PROMPTS[1], *alone[1].token_ids})
    model.model.embed_tokens.weight.data[unused] = torch.nan
    model.save_pretrained(tmp_path)
    bad, good = LLM(tmp_path, device=cpu_or_gpu).generate([[3, unused], PROMPTS[1]], PARAMS[1])
    assert (bad.finish_reason, bad.token_ids, "NaN" in bad.error) == ("error", [], True)
    assert_same([good], alone[1:2])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: SamplingParams(temperature=-1), "temperature must be at least 0"),
        (lambda f: SamplingParams(temperature="hot"), "temperature must be at least 0"),
        (lambda f: SamplingParams(top_k=-2), "top_k must be"),
        (lambda f: SamplingParams(min_p=2), "min_p must be from 0 to 1"),
        (lambda f: SamplingParams(repetition_penalty=0), "repetition_penalty must be"),
        (lambda f: SamplingParams(logprobs=21), "logprobs must be an integer from 0 to 20"),
        (lambda f: SamplingParams(max_tokens=1.5), "max_tokens must be"),
        (lambda f: SamplingParams(stop=[1]), "stop must be a list of strings"),
        (lambda f: SamplingParams(stop=""), "a stop string must have 1 to 4096 characters, got 0"),
        (lambda f: SamplingParams(stop=["x"] * 257), "stop may have up to 256 strings"),
        (lambda f: SamplingParams(stop_token_ids=7), "stop_token_ids must be a list of ids"),
        (lambda f: LLM(f, max_batch=0), "max_batch must be an integer from 1 to 2048"),
        (lambda f: LLM(f, optimize="fast"), "optimize must be 'latency' or 'throughput'"),
        (lambda f: LLM(f, dtype="int3"), "dtype must be"),
        (lambda f: LLM(f, revision="main"), "revision is for a model on the hub"),
        (lambda f: LLM(f).generate([[1]], [SamplingParams()] * 2), "one for each of the 1 prompts, got 2"),
        (lambda f: LLM(f).generate([[1]], {"temperature": 1}), "params must be a SamplingParams"),
        (lambda f: LLM(f).stream([1]), "stream needs a tokenizer"),
        (lambda f: LLM(f).score([([1], [2]), ([], [2])]), "score: pair 1: an empty context needs a tokenizer"),
    ],
)
def test_bad_arguments(folder, call, message):
    with pytest.raises(ValueError, match=message):
        call(folder)


def test_the_pool_is_sized_from_free_memory(folder, monkeypatch):
    token_bytes = 3 * 2 * 2 * 32 * 4
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=2 * 640 * token_bytes))
    assert LLM(folder)._engine.requests.cache_tokens == 640
    monkeypatch.undo()
    assert LLM(folder, max_batch=2)._engine.requests.cache_tokens == 2 * 1024


@pytest.mark.parametrize(
    ("saved", "equivalent"),
    [
        (
            {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95},
            {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
        ),
        ({"do_sample": True}, {"temperature": 1.0}),
        ({"do_sample": False, "temperature": 2.0, "repetition_penalty": 0.5}, {"repetition_penalty": 0.5}),
    ],
)
def test_the_checkpoints_settings_are_the_defaults(folder, tmp_path, saved, equivalent):
    make_model(head_dim=32).save_pretrained(tmp_path)
    edit_json(tmp_path / "generation_config.json", **saved)

    def tokens(source, **settings):
        return LLM(source).generate(PROMPTS[1], SamplingParams(seed=3, max_tokens=30, **settings))[0].token_ids

    assert tokens(tmp_path) == tokens(folder, **equivalent) != tokens(folder)
    assert tokens(tmp_path, temperature=0, repetition_penalty=1) == tokens(folder)


@pytest.mark.parametrize("options", [{}, {"cache_tokens": 448, "max_batch": 3}])
def test_scores_are_the_models_log_probabilities(cpu_or_gpu, folder, options):
    long = random_prompt(420)
    pairs = [(long[:1], long[1:]), (PREFIX, long[:5]), (PREFIX, long[:40]), (long[:300], long[300:301]), (PREFIX, [])]
    model, expected = models.load(folder), []
    for context, rest in pairs:
        (logits,) = model.extend([context + rest], model.new_cache(1, 500), all_logits=True)
        expected.append(float(logits[len(context) - 1 : -1].log_softmax(1)[range(len(rest)), rest].sum()))
    llm = LLM(folder, device=cpu_or_gpu, **options)
    assert llm.score(pairs) == pytest.approx(expected, abs=2e-3)
    assert_no_page_is_held(llm)
