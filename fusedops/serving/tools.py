"""Tool calls, as the Qwen families write them between two marks: in JSON, or since Qwen3-Coder in tags."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from fusedops.engine import grammars
from fusedops.engine.params import SamplingParams
from fusedops.engine.text import TOOL_CALL_MARKS, Vocabulary
from fusedops.serving.bodies import ChatBody, Function, Tool

OPENING, CLOSING = TOOL_CALL_MARKS

_MAX_GRAMMAR_CHARACTERS = 4 * grammars.MAX_CHARACTERS
_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*", re.DOTALL)
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}  # Templates print them so, and the models copy that.


class ToolCall(NamedTuple):
    name: str
    arguments: str  # JSON text.


def offered(body: ChatBody, vocabulary: Vocabulary) -> list[Function]:
    """The functions that the model may call."""
    functions, choice = [tool.function for tool in body.tools], body.tool_choice
    if choice == "none" or (choice == "auto" and not functions):
        return []
    if isinstance(choice, Tool):
        functions = [function for function in functions if function.name == choice.function.name]
    if not functions:
        raise ValueError("tool_choice asks for a function that is not in tools")
    if OPENING not in vocabulary.marks or CLOSING not in vocabulary.marks:
        raise ValueError(f"tools: calls can be read only from a model that writes {OPENING}, as the Qwen families do")
    return functions


def grammar_for(
    body: ChatBody, functions: Sequence[Function], params: SamplingParams, vocabulary: Vocabulary
) -> str | None:
    """None if the model is free to write calls in its own way."""
    must_call, answer = body.tool_choice != "auto", grammars.grammar_of(params)
    if not (must_call or answer or any(function.strict for function in functions)):
        return None
    opening, closing = (f"<[{vocabulary.marks[mark]}]>" for mark in TOOL_CALL_MARKS)
    is_single = isinstance(body.tool_choice, Tool) or not body.parallel_tool_calls
    rules = [
        "start: calls" if must_call else "start: answer | calls" if answer else "start: WORDS? calls?",
        f"WORDS: /(?s:.+)/ & ~/(?s:.*){OPENING}(?s:.*)/",
        (answer or 'start: ""').replace("start:", "answer:", 1),
        "calls: call" if is_single else 'calls: call ("\\n" call)*',
        f'call: {opening} "\\n" ({" | ".join(f"function{i}" for i in range(len(functions)))}) "\\n" {closing}',
    ]
    for index, function in enumerate(functions):
        start = grammars.literal(f'{{"name": {grammars.literal(function.name)}, "arguments": ')
        schema = {"type": "object", **(function.parameters or {"additionalProperties": False})}
        rules += [f'function{index}: {start} arguments{index} "}}"', f"arguments{index}: {grammars.json_rule(schema)}"]
    if len(grammar := "\n".join(rules)) > _MAX_GRAMMAR_CHARACTERS:
        raise ValueError(f"tools: their schemas have more than {_MAX_GRAMMAR_CHARACTERS} characters")
    return grammar


def parse_call(text: str, functions: Sequence[Function]) -> ToolCall | None:
    """Reads what lies between the marks. None if that is not a whole call to one of the functions."""
    schemas = {function.name: function.parameters for function in functions}
    try:
        if tagged := _FUNCTION.fullmatch(text):
            name, arguments = tagged[1], _tagged_arguments(tagged[2].strip(), schemas[tagged[1]])
        else:
            call = json.loads(text)
            name, arguments = call["name"], call.get("arguments", {})
        is_call = name in schemas and isinstance(arguments, dict)
        return ToolCall(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False)) if is_call else None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None


def _tagged_arguments(text: str, schema: dict[str, Any]) -> dict[str, Any]:
    arguments, position = {}, 0
    while position < len(text):
        if not (parameter := _PARAMETER.match(text, position)):
            raise ValueError("a parameter is malformed")
        name, value = parameter.groups()
        arguments[name], position = _typed(value, schema.get("properties", {}).get(name, {})), parameter.end()
    return arguments


def _typed(value: str, schema: Any) -> Any:
    """Tags give a string no quotes, so only its schema says whether 12 is a number."""
    branches = [schema, *schema.get("anyOf", ()), *schema.get("oneOf", ())] if isinstance(schema, dict) else []
    types = str([branch.get("type") for branch in branches])
    if "string" in types and not ("null" in types and value in ("null", "None")):
        return value
    try:
        return _PYTHON_CONSTANTS[value] if value in _PYTHON_CONSTANTS else json.loads(value)
    except ValueError:
        return value
