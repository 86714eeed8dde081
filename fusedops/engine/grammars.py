"""Writes a JSON schema, a regex or a list of choices as a grammar, in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from fusedops.engine.params import SamplingParams
from fusedops.engine.text import is_unicode

MAX_CHARACTERS = 1 << 16  # Of a schema, or of all the choices.
MAX_PATTERN_CHARACTERS = 4096  # The time to compile a pattern can grow with the square of its length.
# llguidance follows a $ref by recursion, and a long chain of them would overflow the stack and end the process. No
# chain is deeper than the sum of the depths at which each different $ref stands.
MAX_REF_DEPTH = 800

# With whitespace left free, a model can write it for ever.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def grammar_of(params: SamplingParams) -> str | None:
    if params.json_schema is not None:
        return f"start: {json_rule(params.json_schema)}"
    if params.regex is not None:
        return f"start: {_regex_rule(params.regex)}"
    return None if params.choices is None else f"start: CHOICE\nCHOICE: {_choices_rule(params.choices)}"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def json_rule(schema: Mapping[str, Any] | str) -> str:
    try:
        _check_length("it", schema if isinstance(schema, str) else "", MAX_CHARACTERS)
        root = json.loads(schema) if isinstance(schema, str) else dict(schema)
        if not isinstance(root, dict):
            raise ValueError("it must be a JSON object")
        if "x-guidance" in root:
            raise ValueError("x-guidance is not supported")
        text = json.dumps(root, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        _check_length("it", text, MAX_CHARACTERS)
        if not is_unicode(text):
            raise ValueError("it is not valid UTF-8")
        _check_parts(root := json.loads(text))
        return f"%json {json.dumps(root | {'x-guidance': _JSON_OPTIONS})}"
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"the JSON schema cannot be used: {error}") from error


def _check_parts(root: dict[str, Any]) -> None:
    depths: dict[tuple[int, str], int] = {}
    unvisited: list[tuple[Any, int, int]] = [(root, 1, 0)]
    while unvisited:
        node, depth, scope = unvisited.pop()
        if isinstance(node, dict):
            if isinstance(node.get("$id", node.get("id")), str):  # Below an id, the same $ref has another meaning.
                scope = id(node)
            if isinstance(ref := node.get("$ref"), str):
                depths[scope, ref] = max(depths.get((scope, ref), 0), depth)
            keyed = node.get("patternProperties")
            for pattern in (node.get("pattern"), *(keyed if isinstance(keyed, dict) else ())):
                _check_length("a pattern", pattern if isinstance(pattern, str) else "", MAX_PATTERN_CHARACTERS)
        children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
        unvisited += [(child, depth + 1, scope) for child in children]
    if (total := sum(depths.values())) > MAX_REF_DEPTH:
        raise ValueError(f"the depths of its {len(depths)} $refs add up to {total}; the limit is {MAX_REF_DEPTH}")


def _regex_rule(pattern: str) -> str:
    """`\\d` stands for the ASCII digits alone, as a program that reads the answer expects."""
    from llguidance import regex_to_lark

    _check_length("regex", pattern, MAX_PATTERN_CHARACTERS)
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise ValueError("regex ends with a lone backslash")
    return f"/{regex_to_lark(pattern, 'd')}/" if pattern else '""'


def _choices_rule(choices: Sequence[str]) -> str:
    _check_length("choices", "|".join(choices), MAX_CHARACTERS)
    return " | ".join(map(literal, choices))


def _check_length(what: str, text: str, limit: int) -> None:
    if len(text) > limit:
        raise ValueError(f"{what} has {len(text)} characters; the limit is {limit}")
