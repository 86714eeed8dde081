"""Reads a JSON schema, refuses one that a grammar cannot hold, and writes the others as llguidance needs them."""

import copy
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, TypeGuard

from fusedops.engine.text import is_unicode

MAX_CHARACTERS = 1 << 16  # Of a schema, or of all the choices.
MAX_PATTERN_CHARACTERS = 4096  # The time to compile a pattern can grow with the square of its length.
# llguidance follows a $ref by recursion, and a long chain of them would overflow the stack and end the process. No
# chain is deeper than the sum of the depths at which each different $ref stands.
MAX_REF_DEPTH = 800

_LARGEST_INTEGER = 2**53 - 1  # llguidance holds numbers as doubles, which have every integer up to here.
_MARGIN = 1e-9  # By which an exclusive bound moves inwards.
_NAMED_SUBSCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_VALUES = ("const", "enum", "default", "examples")
# With whitespace left free, a model can write it for ever.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NONZERO_YEAR = "^([1-9]|.[1-9]|..[1-9]|...[1-9])"


def check_length(what: str, text: str, limit: int) -> None:
    if len(text) > limit:
        raise ValueError(f"{what} has {len(text)} characters; the limit is {limit}")


def read_schema(schema: Mapping[str, Any] | str) -> dict[str, Any]:
    """Returns a copy that is plain JSON and within the limits."""
    try:
        check_length("it", schema if isinstance(schema, str) else "", MAX_CHARACTERS)
        root = json.loads(schema) if isinstance(schema, str) else dict(schema)
        if not isinstance(root, dict):
            raise ValueError("it must be a JSON object")
        if "x-guidance" in root:
            raise ValueError("x-guidance is not supported")
        text = json.dumps(root, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        check_length("it", text, MAX_CHARACTERS)
        if not is_unicode(text):
            raise ValueError("it is not valid UTF-8")
        _check_parts(root := json.loads(text))
        for each in subschemas(root):
            _use_todays_keywords(each)
        return root
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"the JSON schema cannot be used: {error}") from error


def for_llguidance(schema: dict[str, Any]) -> str:
    """The JSON text of a schema that allows no more than this one does, even as llguidance reads it."""
    try:
        narrowed = copy.deepcopy(schema)
        for each in subschemas(narrowed):
            _refuse_what_cannot_be_held(each)
            _narrow(each)
        return json.dumps(narrowed | {"x-guidance": _JSON_OPTIONS})
    except (ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"the JSON schema cannot be used: {error}") from error


def subschemas(root: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A `$ref` may point below any key, so all that is not a value or a table of names counts as a schema."""
    unvisited: list[Any] = [root]
    while unvisited:
        if isinstance(node := unvisited.pop(), list):
            unvisited += node
        elif isinstance(node, dict):
            yield node
            for key, child in node.items():
                is_table = key in _NAMED_SUBSCHEMAS and isinstance(child, dict)
                unvisited += child.values() if is_table else () if key in _VALUES else [child]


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
                check_length("a pattern", pattern if isinstance(pattern, str) else "", MAX_PATTERN_CHARACTERS)
        children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
        unvisited += [(child, depth + 1, scope) for child in children]
    if (total := sum(depths.values())) > MAX_REF_DEPTH:
        raise ValueError(f"the depths of its {len(depths)} $refs add up to {total}; the limit is {MAX_REF_DEPTH}")


def _use_todays_keywords(schema: dict[str, Any]) -> None:
    """llguidance takes the keywords of every draft at once. After this, a validator of the latest reads the same."""
    if isinstance(schema.get("$schema"), str):
        del schema["$schema"]
    if isinstance(schema.get("items"), list):
        schema["prefixItems"], schema["items"] = schema["items"], schema.pop("additionalItems", True)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)


def _is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _numbers_in(value: Any) -> Iterator[int | float]:
    if _is_number(value):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _numbers_in(item)


def _refuse_what_cannot_be_held(schema: dict[str, Any]) -> None:
    lowest = [schema[key] for key in ("minimum", "exclusiveMinimum") if _is_number(schema.get(key))]
    highest = [schema[key] for key in ("maximum", "exclusiveMaximum") if _is_number(schema.get(key))]
    needed = [*_numbers_in([schema.get("const"), schema.get("enum")]), max([0, *lowest]), min([0, *highest])]
    if large := [number for number in needed if abs(number) > _LARGEST_INTEGER]:
        raise ValueError(f"{large[0]!r:.80} is beyond the 53 bits that a grammar holds exactly; give it as a string")
    required, least = schema.get("required"), schema.get("minProperties")
    has_free_keys = schema.get("additionalProperties") is not False or schema.get("patternProperties")
    if _is_number(least) and has_free_keys and least > max(len(required) if isinstance(required, list) else 0, 1):
        raise ValueError("minProperties above 1 needs as many required keys, since a grammar cannot keep keys distinct")


def _narrow(schema: dict[str, Any]) -> None:
    """llguidance lets a number equal an exclusive bound that is whole, and lets a date have the year 0."""
    for bound, exclusive, inwards in (("minimum", "exclusiveMinimum", 1), ("maximum", "exclusiveMaximum", -1)):
        given = [schema[bound]] if _is_number(schema.get(bound)) else []
        if _is_number(edge := schema.get(exclusive)) and edge == math.floor(edge):
            step = max(_MARGIN, 4 * math.ulp(edge))
            given.append(schema.pop(exclusive) + inwards * (1 if schema.get("type") == "integer" else step))
        if given:
            schema[bound] = inwards * max(-_LARGEST_INTEGER, *(inwards * each for each in given))
    if schema.get("format") in ("date", "date-time") and "pattern" not in schema:
        schema["pattern"] = _NONZERO_YEAR
