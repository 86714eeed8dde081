"""The functions that a reply may call, and the calls that it makes."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from fusedops.engine.replies.formats import CALL_CLOSING, CALL_OPENING

_ANY_TYPE = ("integer", "number", "boolean", "null", "object", "array", "string")
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_TAG = re.compile(r"<(?=/?\w+>)")
_MOST_SUBSCHEMAS = 256  # That are read for the type of one argument.


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]

    def as_message_part(self) -> dict[str, Any]:
        """In the form of transformers, so that it can go back into a conversation."""
        return {"type": "function", "function": self._asdict()}


@dataclass(frozen=True)
class Tools:
    schemas: Mapping[str, Any]  # Of each function's parameters, by its name.
    is_required: bool = False  # The reply must call one.
    is_single: bool = False  # The reply ends with its first call.
    is_strict: bool = False  # A call must follow its schema.

    @classmethod
    def described_by(cls, descriptions: Iterable[Any] | None) -> "Tools | None":
        """From the `tools` of a chat template, which has them with or without OpenAI's wrapper."""
        functions = [each.get("function", each) for each in descriptions or () if isinstance(each, Mapping)]
        named = [each for each in functions if isinstance(each, Mapping) and isinstance(each.get("name"), str)]
        return cls({each["name"]: each.get("parameters") or {} for each in named}) if named else None

    def for_parser(self) -> list[dict[str, Any]]:
        """Tags give a string no quotes, so only its schema says whether 3.10 is a number.

        `ResponseParser` follows no `$ref` and reads no `enum`, so it is given the plain types of each argument.
        """
        described = []
        for name, root in self.schemas.items():
            listed = (each.get("properties") for each in _alternatives(root, root))
            properties = {key: value for each in listed if isinstance(each, Mapping) for key, value in each.items()}
            types = {key: {"type": _types_of(schema, root)} for key, schema in properties.items()}
            described.append({"name": name, "parameters": {"properties": types}})
        return described

    def calls_in(self, value: Any) -> list[ToolCall]:
        """From what the parser made of a call's text. Empty unless it is all well-formed calls to the functions."""
        inner = value.get("function", value) if isinstance(value, dict) else value
        calls = []
        for item in inner if isinstance(inner, list) else [inner]:
            function = item.get("function", item) if isinstance(item, dict) else None
            if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
                return []
            has_only_a_name = function.keys() <= {"name", "type", "id"}
            arguments = function.get("arguments", function.get("parameters", {} if has_only_a_name else None))
            try:
                arguments = json.loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
                json.dumps(arguments, allow_nan=False)
            except (ValueError, RecursionError):
                return []
            if name not in self.schemas or not isinstance(arguments, dict):
                return []
            calls.append(ToolCall(name, arguments))
        return calls


def written_as_qwen_does(calls: Iterable[Mapping[str, Any]]) -> str:
    """For a template that describes the tools and asks for such calls, but cannot show earlier ones, as SmolLM3's."""
    functions = (call.get("function", call) for call in calls)
    texts = (json.dumps({key: each.get(key) for key in ToolCall._fields}, ensure_ascii=False) for each in functions)
    escaped = (_TAG.sub(r"\\u003c", text) for text in texts)  # An argument must not be read as one of the marks.
    return "\n".join(f"{CALL_OPENING}\n{text}\n{CALL_CLOSING}" for text in escaped)


def _types_of(schema: Any, root: Any) -> list[str]:
    types: set[Any] = set()
    for each in _alternatives(schema, root):
        declared, values = each.get("type"), [each["const"]] if "const" in each else each.get("enum")
        types.update(name for name in (declared if isinstance(declared, list) else [declared]) if name in _ANY_TYPE)
        types.update(_TYPE_NAMES.get(type(value), "null") for value in (values if isinstance(values, list) else ()))
        types.update(["null"] if each.get("nullable") else ())
    if "string" in types:  # Any text is a string as it stands, so reading it as something else could only lose digits.
        types &= {"string", "null"}
    return [name for name in _ANY_TYPE if name in types or not types]


def _alternatives(schema: Any, root: Any) -> list[Mapping[str, Any]]:
    """The schema, and those that it combines or refers to."""
    found, unvisited = list[Mapping[str, Any]](), [schema]
    while unvisited and len(found) < _MOST_SUBSCHEMAS:
        if isinstance(each := unvisited.pop(), Mapping):
            found.append(each)
            for branches in map(each.get, ("allOf", "anyOf", "oneOf")):
                unvisited += branches[:_MOST_SUBSCHEMAS] if isinstance(branches, list) else ()
            if isinstance(ref := each.get("$ref"), str):
                unvisited.append(_referred_to(ref, root))
    return found


def _referred_to(ref: str, root: Any) -> Any:
    import referencing.exceptions
    import referencing.jsonschema

    resolver = referencing.Registry[Any]().resolver_with_root
    try:
        return resolver(referencing.jsonschema.DRAFT202012.create_resource(root)).lookup(ref).contents
    except (referencing.exceptions.Unresolvable, AttributeError, TypeError, ValueError):  # The schema is malformed.
        return None
