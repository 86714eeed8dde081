"""Takes a message in OpenAI's form to the one that chat templates expect, and refuses what a text model cannot read."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Message = dict[str, Any]

# transformers gives a template any of these under all the names. Many templates drop earlier thinking on purpose.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
# These are notes for a program. The order of the messages already says which call a tool's result answers.
_HARMLESS_KEYS = ("tool_call_id", "id", "cache_control", "prompt_cache_breakpoint", "annotations", "parsed")
_PART_TYPES = ("text", "input_text", "output_text", "refusal")
_MEDIA_TYPES = ("image", "image_url", "input_image", "audio", "input_audio", "video", "video_url", "file", "input_file")


def plain_message(message: Mapping[str, Any], known: frozenset[str]) -> Message:
    """`known` holds the names in the template. The content becomes a text, a list of text parts, or a tool's object."""
    plain = {key: value for key, value in message.items() if value is not None and (value != [] or key == "content")}
    if "refusal" in plain and not plain.get("content"):
        plain["content"] = plain.pop("refusal")
    for key, value in plain.items():
        is_usual = key in ("role", "content", "name", "tool_calls", *REASONING_KEYS, *_HARMLESS_KEYS)
        if not (is_usual or key in known or value == ""):
            raise ValueError(f"the chat template never reads {key!r:.80}")
    if "tool_calls" in plain:
        plain["tool_calls"] = _plain_calls(plain["tool_calls"])
    elif "content" not in plain and plain.keys().isdisjoint(REASONING_KEYS):
        raise ValueError("it has no content")
    content = plain.get("content", "")
    if isinstance(content, str) or (plain["role"] in ("tool", "ipython") and not _looks_like_parts(content)):
        return plain | {"content": content}
    if not isinstance(content, Sequence) or not content:
        raise ValueError(f"its content must be a string or a list of text parts, got {content!r:.80}")
    return plain | {"content": TextParts({"type": "text", "text": _text_of_part(part)} for part in content)}


class TextParts(list[dict[str, str]]):
    """Its type tells it from a list that a tool has returned."""


def with_text_content(message: Message) -> Message:
    """For a template that takes only strings."""
    content = message["content"]
    if isinstance(content, TextParts):
        return message | {"content": "".join(part["text"] for part in content)}
    try:
        return message if isinstance(content, str) else message | {"content": json.dumps(content, ensure_ascii=False)}
    except (TypeError, RecursionError) as error:
        raise ValueError(f"a tool's result cannot be written as JSON: {error}") from error


def with_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of all that a template could read of the value, with each string and each key changed."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {with_strings(key, change): with_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [with_strings(item, change) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return with_strings(dataclasses.asdict(value), change)
    return with_strings(value.model_dump(), change) if hasattr(value, "model_dump") else value


def _looks_like_parts(content: Any) -> bool:
    kinds = (*_PART_TYPES, *_MEDIA_TYPES)
    return isinstance(content, Sequence) and any(isinstance(p, Mapping) and p.get("type") in kinds for p in content)


def _text_of_part(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type", "text") if isinstance(part, Mapping) else type(part).__name__
    if kind not in _PART_TYPES:
        raise ValueError(f"the model reads only text, and this has a part of type {kind!r:.80}")
    text_key = "refusal" if kind == "refusal" else "text"
    for key, value in part.items():
        if value not in (None, []) and key not in ("type", text_key, *_HARMLESS_KEYS):
            raise ValueError(f"a text part cannot have {key!r:.80}")
    if not isinstance(part.get(text_key), str):
        raise ValueError(f"a text part must have a string as its text, got {part.get(text_key)!r:.80}")
    return part[text_key]


def _plain_calls(calls: Any) -> list[Any]:
    """OpenAI's form holds a call's arguments as JSON text, and templates expect the object."""

    def plain(call: Mapping[str, Any]) -> Mapping[str, Any]:
        if call.get("type") not in (None, "function"):
            raise ValueError(f"a tool call must be of a function, and this has the type {call['type']!r:.80}")
        function = call.get("function")
        if not (isinstance(function, Mapping) and isinstance(function.get("arguments"), str)):
            return call
        try:
            arguments = json.loads(function["arguments"] or "{}")
        except (ValueError, RecursionError) as error:
            raise ValueError(f"the arguments of a tool call are not valid JSON: {error}") from error
        # OpenAI's client adds `parsed_arguments`, which a template that prints the whole function would show.
        own = {key: value for key, value in function.items() if key != "parsed_arguments"}
        return {**call, "function": own | {"arguments": arguments}}

    if not isinstance(calls, Sequence) or not all(isinstance(call, Mapping) for call in calls):
        raise ValueError(f"tool_calls must be a list of objects, got {calls!r:.80}")
    return [plain(call) for call in calls]
