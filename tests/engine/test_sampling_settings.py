"""From a caller's settings and the checkpoint's to the ones that a request runs with."""

import shutil

import numpy as np
import pytest
import transformers
from support.checkpoints import edit_json, their_logits
from support.distributions import filtered

from fusedops import LLM, SamplingParams


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny)


def text(llm, **settings):
    (completion,) = llm.generate("hello", SamplingParams(**{"max_tokens": 30} | settings))
    assert completion.error is None
    return completion.text


def with_generation_config(tiny, tmp_path, **fields):
    edit_json(shutil.copytree(tiny, tmp_path / "model") / "generation_config.json", **fields)
    return tmp_path / "model"


@pytest.mark.parametrize("asked", [{"top_p": 0.95}, {"top_k": 5}, {"min_p": 0.01}], ids=str)
@pytest.mark.parametrize("saved", [{}, {"do_sample": False}], ids=str)
def test_a_filter_samples_at_temperature_one(tiny, tmp_path, asked, saved):
    llm = LLM(with_generation_config(tiny, tmp_path, **saved))
    assert text(llm, seed=1, **asked) == text(llm, seed=1, temperature=1, **asked) != text(llm)
    assert text(llm, temperature=0, **asked) == text(llm, top_p=1.0, top_k=0) == text(llm)


def test_every_bit_of_a_seed_counts(llm):
    assert len({text(llm, temperature=2, seed=seed) for seed in (1, 2**32 + 1, 2**63 + 1)}) == 3


def test_integers_as_numpy_and_pandas_give_them(llm):
    assert len(text(llm, max_tokens=np.int64(2**63 - 1))) == 195
    floats = SamplingParams(max_tokens=2.0, top_k=np.float32(3), seed=4.0, logprobs=1.0, stop_token_ids=np.ones(1))
    assert repr(floats) == repr(SamplingParams(max_tokens=2, top_k=3, seed=4, logprobs=1, stop_token_ids=[1]))


@pytest.mark.parametrize(
    "settings", [{"seed": 2.0**60}, {"max_tokens": True}, {"temperature": 10**400}, {"stop": {"a": 1}}]
)
def test_a_value_that_would_be_misread(settings):
    with pytest.raises(ValueError, match=f"{next(iter(settings))} must be"):
        SamplingParams(**settings)


@pytest.mark.parametrize("saved", [{"no_repeat_ngram_size": 3}, {"num_beams": 4}, {"forced_eos_token_id": 0}], ids=str)
def test_a_checkpoint_that_asks_for_what_is_not_done(llm, tiny, tmp_path, saved):
    folder = with_generation_config(tiny, tmp_path, **saved)
    with pytest.raises(ValueError, match=f"generation_config.json: .*{next(iter(saved))}.*checkpoint_sampling=False"):
        LLM(folder)
    assert text(LLM(folder, checkpoint_sampling=False)) == text(llm)


def test_a_checkpoints_stop_strings_and_harmless_settings(llm, tiny, tmp_path):
    free, harmless = text(llm), {"num_beams": 1, "typical_p": 1.0, "max_new_tokens": 2048, "chat_format": "chatml"}
    folder = with_generation_config(tiny, tmp_path, stop_strings=[free[4:7]], **harmless)
    assert text(LLM(folder)) == free.partition(free[4:7])[0]


def test_biases_and_the_frequency_penalty_give_transformers_greedy_tokens(babbler):
    reference, biases = transformers.AutoModelForCausalLM.from_pretrained(babbler), {0: 6.0, 9: 7.5, 200: -100}
    params = SamplingParams(max_tokens=30, logit_bias=biases | {"11": 5}, frequency_penalty=0.4, ignore_eos=True)
    prompt, answer = [9, 9, 9, 0], []
    for _ in range(30):
        logits = their_logits(reference, prompt + answer)[-1]
        for token, bias in (biases | {11: 5}).items():
            logits[token] += bias
        answer.append(int(filtered(logits, prompt, answer, frequency_penalty=0.4).argmax()))
    assert LLM(babbler).generate(prompt, params)[0].token_ids == answer
    assert 1 < answer.count(9) < 20


@pytest.mark.parametrize("speculate", [None, "lookup"])
def test_nothing_ends_an_answer_before_min_tokens(babbler, speculate):
    llm = LLM(babbler, speculate=speculate)
    (x,), eos = llm.tokenizer.encode("x"), llm.tokenizer.eos_token_id
    for fields in ({"logit_bias": {eos: 100, x: 50}}, {"logit_bias": {x: 50}, "stop": "x"}):
        (completion,) = llm.generate("xxxxx", SamplingParams(min_tokens=9, **fields))
        assert (completion.text, completion.finish_reason, len(completion.token_ids)) == ("x" * 9, "stop", 10)


@pytest.mark.parametrize(
    "fields",
    [
        {"logit_bias": {1: 101}},
        {"logit_bias": {"a": 1}},
        {"logit_bias": [1]},
        {"logit_bias": dict.fromkeys(range(1025), 1)},
        {"min_tokens": 257},
        {"prompt_logprobs": 21},
        {"frequency_penalty": float("nan")},
    ],
)
def test_a_setting_for_data_jobs_that_is_out_of_range(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        SamplingParams(**fields)


def test_a_bias_for_a_token_that_the_model_lacks(babbler):
    assert "logit_bias has 288" in LLM(babbler).generate("a", SamplingParams(logit_bias={288: 1}))[0].error
