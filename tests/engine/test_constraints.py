"""Answers that follow a JSON schema, a regex or a list of choices."""

import collections
import dataclasses
import itertools
import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.chat_models import write_babbler, write_reciter
from support.checkpoints import HYBRID, SMOLLM2
from support.distributions import assert_follows

from fusedops import LLM, SamplingParams
from fusedops.engine.constraints import schemas


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


WORD, SMALL = {"type": "string", "maxLength": 8}, {"type": "integer", "minimum": -5, "maximum": 120}
SCHEMAS = [
    record(name=WORD, age=SMALL, active={"type": "boolean"}),
    {"type": "array", "items": record(x=SMALL), "minItems": 1, "maxItems": 3},
    record(mood={"enum": ["glücklich", 'a "b"', None, 1.5]}, version={"const": 2}),
    record(day={"type": "string", "format": "date"}, id={"type": "string", "format": "uuid"}),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record(a={"$ref": "#/$defs/a"}, b={"anyOf": [{"$ref": "#/$defs/a"}, {"type": "null"}]}) | {"$defs": {"a": WORD}},
    {"type": "array", "prefixItems": [SMALL, WORD], "items": False, "minItems": 2},
    record(p={"type": "number", "minimum": 0, "maximum": 1, "multipleOf": 0.25}),
    record(a=WORD, b=SMALL) | {"required": ["b"]},
    {"allOf": [SMALL, {"minimum": 100}]},
]
QUESTION = [{"role": "user", "content": "Answer in JSON."}]


@pytest.fixture(scope="module")
def llm(babbler):
    return LLM(babbler)


def assert_all_validate(llm, count, **options):
    cycled = list(itertools.islice(itertools.cycle(SCHEMAS), count))
    params = [SamplingParams(1.0, seed=seed, json_schema=schema) for seed, schema in enumerate(cycled)]
    completions = llm.chat([QUESTION] * count, params, **options)
    for completion, schema in zip(completions, cycled, strict=True):
        assert completion.finish_reason == "stop", completion
        jsonschema.validate(json.loads(completion.text), schema, format_checker=jsonschema.FormatChecker(["uuid"]))
    assert len({completion.text for completion in completions}) > count // 2


def test_sampled_answers_validate(llm):
    assert_all_validate(llm, 200, enable_thinking=False)


@pytest.mark.slow
def test_a_real_model():
    llm = LLM(SMOLLM2, quant="int8")
    assert_all_validate(llm, 20)
    question = [{"role": "user", "content": "What is the capital of France? Answer in one word."}]
    assert llm.chat(question, SamplingParams(choices=["Rome", "Paris", "Berlin"]))[0].text == "Paris"


@pytest.mark.parametrize("pattern", [r"\d{3}/[a-c]+\.", r"^(é|😀){1,3}$", 'a\n"b"', r"\\/ x", "a|", ""])
def test_a_regex(llm, pattern):
    params = [SamplingParams(1.0, seed=seed, regex=pattern) for seed in range(8)]
    for completion in llm.generate(["</think>"] * 8, params):
        assert re.fullmatch(pattern, completion.text or "", re.ASCII), completion
        assert completion.finish_reason == "stop"


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\ufffd"), max_size=6), min_size=1, max_size=4))
def test_a_choice_stays_text(llm, choices):
    (completion,) = llm.generate("</think>", SamplingParams(1.0, choices=choices))
    assert (completion.text in choices, completion.finish_reason) == (True, "stop")


@pytest.mark.parametrize("speculate", [None, pytest.param("lookup", marks=pytest.mark.slow)])
def test_samples_follow_the_masked_distribution(tmp_path, speculate):
    model, llm = write_babbler(tmp_path), LLM(tmp_path, speculate=speculate, max_batch=2 if speculate else 64)
    prompt = llm.tokenizer.encode("</think>aabaxbbbayababx:aab")
    answers = [llm.tokenizer.encode("".join(letters)) for letters in itertools.product("ab", "abx", "bxy")]
    with torch.no_grad():
        logits = model(torch.tensor([prompt + answer for answer in answers])).logits[:, len(prompt) - 1 : -1]
    allowed = torch.zeros(logits.shape[1:], dtype=torch.bool).scatter_(1, torch.tensor(answers).T, True)
    steps = (logits.double() / 2).masked_fill(~allowed, -torch.inf).softmax(2)
    expected = steps.gather(2, torch.tensor(answers)[..., None]).prod(1)[:, 0]
    completions = llm.generate([prompt] * 1000, SamplingParams(2.0, regex="[ab][abx][bxy]"))
    counts = collections.Counter(tuple(completion.token_ids[:-1]) for completion in completions)
    assert_follows(torch.tensor([counts[tuple(answer)] for answer in answers]), expected)


MIXED = [
    SamplingParams(1.0, seed=1, regex="(abcd){3,5}[0-9]{9}"),
    SamplingParams(max_tokens=9),
    SamplingParams(1.0, seed=2, json_schema=SCHEMAS[1]),
    SamplingParams(max_tokens=70, min_tokens=60, logit_bias={257: 50}, frequency_penalty=0.5, prompt_logprobs=1),
]
PROMPTS = ["abcdabcdabce" * 3 + "</think>"] * len(MIXED)


@pytest.mark.parametrize("fields", [{}, HYBRID], ids=["attention", "recurrent"])
def test_guesses_and_preemption_change_nothing(tmp_path, fields):
    write_babbler(tmp_path, **fields)
    expected = [LLM(tmp_path).generate(*pair)[0].token_ids for pair in zip(PROMPTS, MIXED, strict=True)]
    for options in ({"speculate": "lookup", "max_batch": 2}, {"speculate": tmp_path}, {"cache_tokens": 128}):
        llm, steps = LLM(tmp_path, **options), []
        llm._engine.loop.on_step = steps.append
        assert [completion.token_ids for completion in llm.generate(PROMPTS, MIXED)] == expected
        assert any(step.decoded_tokens > len(step.lengths) for step in steps) == ("speculate" in options)


def test_a_constrained_request_joins_and_leaves_a_running_batch(babbler, cpu_or_gpu):
    """A GPU stops running ahead while it is there."""
    llm = LLM(babbler, device=cpu_or_gpu, max_batch=4, cache_tokens=512)
    free = SamplingParams(max_tokens=14, min_tokens=12, logit_bias={257: 50}, frequency_penalty=0.5)
    (expected,), first = llm.generate("a", free), llm.add("a", free)
    latest = llm.step() | llm.step() | llm.step()
    second = llm.add("</think>", SamplingParams(1.0, regex="[xy]{2}z"))
    for _ in range(14):
        latest |= llm.step()
    assert latest[first].token_ids == expected.token_ids
    assert len(expected.token_ids) == 13
    assert re.fullmatch("[xy]{2}z", latest[second].text)


@pytest.mark.parametrize("special_marks", [False, True])
@pytest.mark.parametrize(
    ("enable_thinking", "thought"), [(None, "<think>Hmm.</think>\n"), (True, "Hmm.</think>\n"), (False, "\n")]
)
def test_the_constraint_starts_after_the_thinking(tmp_path, enable_thinking, thought, special_marks):
    llm = LLM(write_reciter(tmp_path, ["<think>", "Hmm.", "</think>", "\n", "Perhaps."], special_marks))
    (free,) = llm.chat(QUESTION, enable_thinking=enable_thinking)
    (constrained,) = llm.chat(QUESTION, SamplingParams(choices=["yes"]), enable_thinking=enable_thinking)
    assert (free.text, free.answer.strip()) == (f"{thought}Perhaps.", "Perhaps.")
    assert (constrained.text, constrained.answer) == (f"{thought.lstrip()}yes", "yes")


def test_the_thinking_cannot_end_the_answer(llm):
    params = SamplingParams(choices=["yes"], max_tokens=5, logit_bias={llm.tokenizer.eos_token_id: 100})
    (completion,) = llm.chat(QUESTION, params, enable_thinking=True)
    assert (completion.finish_reason, completion.answer) == ("length", "")


def chain_of_refs(links, nesting=1):
    definitions = {str(links): SMALL}
    for link in range(links):
        definitions[str(link)] = {"$ref": f"#/$defs/{link + 1}"}
        for _ in range(nesting):
            definitions[str(link)] = {"items": definitions[str(link)]}
    return {"$defs": definitions, "$ref": "#/$defs/0"}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"json_schema": {"type": "strng"}}, "Invalid type: strng"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json_schema": {"$ref": "#"}}, "no text can satisfy it"),
        ({"json_schema": {"$ref": "other.json"}}, "does not fetch"),
        ({"json_schema": {"x-guidance": {"lenient": True}}}, "x-guidance"),
        ({"json_schema": {"const": float("nan")}}, "schema cannot be used"),
        ({"json_schema": {"const": {1}}}, "schema cannot be used"),
        ({"json_schema": {"const": "\ud800"}}, "UTF-8"),
        ({"json_schema": "{"}, "schema cannot be used"),
        ({"json_schema": "[" * 9000}, "schema cannot be used"),
        ({"json_schema": {"description": "x" * 70_000}}, "the limit is 65536"),
        ({"json_schema": {"pattern": "a?" * 3000}}, "the limit is 4096"),
        ({"json_schema": chain_of_refs(1500)}, "$refs add up to"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"regex": "a\\"}, "backslash"),
        ({"regex": "a?" * 3000}, "the limit is 4096"),
        ({"choices": ["x" * 70_000]}, "the limit is 65536"),
        ({"choices": ["a"], "min_tokens": 2}, "excludes"),
        ({"choices": ["a"], "ignore_eos": True}, "excludes"),
    ],
)
def test_a_bad_constraint_fails_only_its_own_request(llm, fields, cause):
    good = SamplingParams(choices=["yes"])
    bad, spared = llm.generate(["</think>"] * 2, [SamplingParams(**fields), good])
    assert (bad.finish_reason, spared.text) == ("error", "yes")
    assert cause in bad.error


@pytest.mark.parametrize("nesting", [1, 10, 100])
def test_the_deepest_chain_of_refs_that_is_allowed_fits_a_threads_stack(llm, nesting):
    params = SamplingParams(
        json_schema=chain_of_refs((schemas.MAX_REF_DEPTH - 1) // (3 + nesting), nesting), max_tokens=1
    )
    with ThreadPoolExecutor() as pool:
        assert pool.submit(llm.generate, "a", params).result()[0].error is None


def test_a_grammar_that_grows_too_complex_on_the_way_is_an_error(llm):
    schema = {"prefixItems": [SMALL, {"anyOf": [{"items": {"const": i}, "type": "array"} for i in range(1500)]}]}
    params = SamplingParams(json_schema=schema | {"type": "array", "minItems": 2})
    (completion,) = llm.generate("</think>", params)
    assert completion.finish_reason == "error"
    assert "could not be followed" in completion.error


def test_a_model_without_an_eos_is_refused(tiny):
    assert "needs an EOS" in LLM(tiny).generate("a", SamplingParams(regex="a"))[0].error


@pytest.mark.parametrize(
    "fields", [{"regex": "a", "choices": ["a"]}, {"choices": "ab"}, {"choices": []}, {"regex": 1}, {"json_schema": [1]}]
)
def test_a_constraint_of_the_wrong_type_raises(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        dataclasses.replace(SamplingParams(), **fields)
