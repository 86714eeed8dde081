"""A reply's text comes apart in the same way, wherever it is cut."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fusedops.engine.thinking import Thinking
from fusedops.serving.bodies import Function
from fusedops.serving.reply import Reply

TYPES = {
    "city": {"type": "string"},
    "days": {"type": "integer"},
    "unit": {"anyOf": [{"type": "string"}, {"type": "null"}]},
}
FUNCTIONS = [Function(name="weather", parameters={"properties": TYPES})]


def in_json(**arguments):
    return f"<tool_call>\n{json.dumps({'name': 'weather', 'arguments': arguments})}\n</tool_call>"


def in_tags(**arguments):
    tags = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in arguments.items())
    return f"<tool_call>\n<function=weather>\n{tags}</function>\n</tool_call>"


def parts_of(pieces, start=Thinking.POSSIBLE):
    reply = Reply(start, FUNCTIONS)
    parts = [*map(reply.add, pieces), reply.add("", is_last=True)]
    calls = [json.loads(call.arguments) for part in parts for call in part.calls]
    return "".join(part.reasoning for part in parts), "".join(part.content for part in parts), calls


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\nHello <think> <\n", ("", "\nHello <think> <\n", [])),
        ("<think>\nA\n\nB\n</think>\n\nHello", ("A\n\nB", "Hello", [])),
        ("<think>\nCut off", ("Cut off", "", [])),
        (f"<think>{in_json()}</think>", (in_json(), "", [])),
        (f"Sure.\n\n{in_json(days=1)}\n{in_json()}", ("", "Sure.", [{"days": 1}, {}])),
        (in_json(city="</tool_call>"), ("", "", [{"city": "</tool_call>"}])),
        (in_json().removesuffix("</tool_call>"), ("", "", [{}])),
        (in_tags(city="12", days=12, unit=None), ("", "", [{"city": "12", "days": 12, "unit": None}])),
        (in_tags(city=" a\n", other=True, more=[1]), ("", "", [{"city": " a\n", "other": True, "more": [1]}])),
        *(
            (bad, ("", bad, []))
            for bad in (in_json()[:20], in_json().replace("weather", "x"), "<tool_call>[]</tool_call>")
        ),
    ],
)
def test_the_parts(text, expected):
    assert parts_of([text]) == parts_of(text) == expected


WORDS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "\n", "<", "a ", in_json(days=1), in_tags(days=2)]


@given(st.lists(st.sampled_from(WORDS), max_size=8), st.sampled_from(Thinking))
def test_the_cuts_change_nothing(words, start):
    assert parts_of(words, start) == parts_of(["".join(words)], start) == parts_of("".join(words), start)
