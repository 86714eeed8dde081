"""An answer that ends with "stop" satisfies its constraint, as jsonschema says."""

import json
import time

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fusedops import LLM, SamplingParams
from fusedops.engine.constraints import checks

PROMPT = "</think>"
# The model prefers to close whatever is open, and likes the digits that lie on a bound.
EAGER = '"]},0-'


@pytest.fixture(scope="module")
def llm(babbler):
    return LLM(babbler)


def answers(llm, count=8, **constraint):
    biases = {llm.tokenizer.encode(letter)[0]: 4 for letter in EAGER} | {llm.tokenizer.eos_token_id: 6}
    params = [SamplingParams(1.5, seed=seed, logit_bias=biases, max_tokens=100, **constraint) for seed in range(count)]
    return llm.generate([PROMPT] * count, params)


def some_of(always, **optional):
    return st.fixed_dictionaries({key: st.just(value) for key, value in always.items()}, optional=optional)


EDGES = st.sampled_from([-(2**63), -10, -1, -0.5, 0, 0.0, 0.25, 1, 1.5, 10, 2**53, 2**63 - 1, 1e30])
BOUNDS = dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), EDGES)
SIZES, KEYS = st.integers(0, 3), st.sampled_from(["a", "b", "<think>", "é\n", "enum"])
VALUES = st.one_of(EDGES, st.none(), st.booleans(), KEYS, st.just({"a": [1234567890123456789]}), st.just([]))
LEAVES = st.one_of(
    some_of({"type": "number"}, **BOUNDS),
    some_of({"type": "integer"}, **BOUNDS, multipleOf=st.sampled_from([2, 7])),
    some_of({"type": ["integer", "null"]}, **BOUNDS),
    some_of({"type": "string"}, minLength=SIZES, maxLength=SIZES, pattern=st.sampled_from(["^a+$", r"\d", "^[^a]$"])),
    some_of({"type": "string"}, format=st.sampled_from(["date", "uuid", "ipv4"])),
    st.fixed_dictionaries({"enum": st.lists(VALUES, min_size=1, max_size=3)}),
    st.fixed_dictionaries({"const": VALUES}),
)


def containers(inner):
    objects = some_of(
        {"type": "object"}, properties=st.dictionaries(KEYS, inner, max_size=2),
        required=st.lists(KEYS, unique=True, max_size=2),
        additionalProperties=st.booleans() | inner, patternProperties=st.dictionaries(st.just("^x$"), inner),
        minProperties=SIZES, maxProperties=SIZES,
    )  # fmt: skip
    arrays = some_of(
        {"type": "array"}, items=inner, prefixItems=st.lists(inner, max_size=2), minItems=SIZES, maxItems=SIZES
    )
    combined = st.dictionaries(
        st.sampled_from(["anyOf", "allOf", "oneOf"]), st.lists(inner, min_size=1, max_size=2), max_size=1
    )
    return objects | arrays | combined


@given(st.recursive(LEAVES, containers, max_leaves=4))
def test_a_schema_is_refused_beforehand_or_holds(llm, schema):
    for completion in answers(llm, json_schema=schema):
        if completion.finish_reason == "stop":
            validator = jsonschema.Draft202012Validator(
                schema, format_checker=jsonschema.FormatChecker(["date", "uuid", "ipv4"])
            )
            validator.validate(json.loads(completion.answer))
        elif completion.finish_reason == "error":
            assert not completion.token_ids, completion


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5},
        {"type": "number", "minimum": -0.5, "exclusiveMaximum": 0},
        {"type": "number", "minimum": 0, "exclusiveMinimum": True, "maximum": 0.5},
        {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        {"type": "number", "multipleOf": 0.1, "minimum": 0.1, "maximum": 0.9},
        {"type": "array", "items": [{"const": 1}], "additionalItems": False},
        {"type": "string", "pattern": r"^\p{Lu}\x{e9}$"},
    ],
    ids=json.dumps,
)
def test_a_schema_at_the_edge_of_what_a_grammar_holds(llm, schema):
    completions = answers(llm, 16, json_schema=schema)
    assert {completion.error for completion in completions} == {None}
    values = [json.loads(each.answer) for each in completions if each.finish_reason == "stop"]
    assert values
    assert 0 not in values or schema["type"] == "integer"


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"enum": [1234567890123456789]}, "beyond the 53 bits"),
        ({"properties": {"a": {"const": [-(2**60)]}}}, "beyond the 53 bits"),
        ({"type": "integer", "minimum": 2**60 + 1}, "beyond the 53 bits"),
        ({"patternProperties": {"^a$": {}}, "additionalProperties": False, "minProperties": 2}, "minProperties"),
        ({"allOf": [{"type": "string", "pattern": f"a.{{{i}}}b"} for i in range(300)]}, "within 1 second or 256 MiB"),
    ],
)
def test_what_a_grammar_cannot_hold_is_refused_beforehand(llm, schema, cause):
    (refused,), (spared,) = answers(llm, 1, json_schema=schema), answers(llm, 1, regex=f"a{time.time_ns()}")
    assert (cause in refused.error, refused.token_ids, spared.finish_reason) == (True, [], "stop")


@pytest.mark.parametrize("text", ["<|im_end|>", "<think>a</think>b", "</think>", "<tool_call>", "\n\na\n"])
@pytest.mark.parametrize("prompt", ["a", "<think>"])
def test_a_choice_that_spells_a_mark_stays_text(llm, text, prompt):
    biases = {llm.tokenizer.encode("</think>")[0]: 100, llm.tokenizer.encode("<think>")[0]: -100}
    (completion,) = llm.generate(prompt, SamplingParams(choices=[text], logit_bias=biases))
    assert (completion.answer, completion.finish_reason) == (text, "stop")


@pytest.mark.parametrize("constraint", [{"json_schema": {"const": "a.b"}}, {"regex": r"a\.b"}, {"choices": ["a.b"]}])
def test_an_answer_that_a_stop_string_cuts_short_is_an_error(llm, constraint):
    params = SamplingParams(stop=".", **constraint)
    (completion,) = llm.generate(PROMPT, params)
    assert (completion.finish_reason, "breaks its constraint" in completion.error) == ("error", True)
    with pytest.raises(ValueError, match="breaks its constraint"):
        list(llm.stream(PROMPT, params))


def test_a_check_that_would_take_exponential_time_ends():
    doubling = {str(i): {"allOf": [{"$ref": f"#/$defs/{i + 1}"}] * 2} for i in range(40)}
    assert "takes too long" in checks.fault_in_json("1", {"$defs": doubling | {"40": {}}, "$ref": "#/$defs/0"})
    assert "takes too long" in checks.fault_in_json(json.dumps("a" * 60 + "!"), {"pattern": "^(a|a|aa)+$"})
