"""Puts a conversation through the model's chat template, and refuses whatever that template would leave out."""

import dataclasses
import functools
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fusedops.checkpoints.files import one_line
from fusedops.engine.params import SamplingParams

Conversation = Sequence[Mapping[str, Any]]

_TRANSFORMERS_OPTIONS = ("add_generation_prompt", "continue_final_message", "chat_template", "sanitize_control_tokens")
# The order of the messages already says which call a tool's result answers. The other two are notes for a program.
_HARMLESS_KEYS = ("tool_call_id", "id", "cache_control")
_REASONING_KEYS = {"reasoning_content", "reasoning", "thinking"}  # transformers gives a template any under all names.
_MARK = re.compile("\ue000(\\d+)\ue001")  # Characters for private use, which no template treats specially.


class _Names(NamedTuple):
    variables: frozenset[str]
    all: frozenset[str]  # With the keys that it looks up.


@functools.lru_cache(8)
def _names_in(template: str) -> _Names:
    import jinja2

    tokens = [(kind, text) for _, kind, text in jinja2.Environment().lex(template) if kind != "whitespace"]
    variables = {text for (_, before), (kind, text) in itertools.pairwise(tokens) if kind == "name" and before != "."}
    return _Names(
        frozenset(variables), frozenset(text.strip("\"'") for kind, text in tokens if kind in ("name", "string"))
    )


def refuse_options(options: Mapping[str, Any], reason: str) -> None:
    for name, value in options.items():
        if value is not None:
            is_sampling = any(field.name == name for field in dataclasses.fields(SamplingParams))
            raise TypeError(f"unexpected keyword {name!r}: {'it belongs in SamplingParams' if is_sampling else reason}")


class ChatTemplate:
    def __init__(self, hf_tokenizer: Any) -> None:
        self._hf = hf_tokenizer

    def reads(self, option: str, options: Mapping[str, Any] | None = None) -> bool:
        """A model may have several templates, and the other options choose between them."""
        return option in _TRANSFORMERS_OPTIONS or option in self._names(options or {}).variables

    def check_options(self, options: Mapping[str, Any]) -> None:
        """Raises TypeError, since an option belongs to the call and not to one conversation."""
        refuse_options(self._unread(options), "the model's chat template never reads it")

    def check_options_from_outside(self, options: Mapping[str, Any]) -> None:
        """Raises ValueError. A template is a program, so a client or a line of a file may not bring its own."""
        if "chat_template" in options:
            raise ValueError("chat_template_kwargs cannot have chat_template")
        if unread := self._unread(options):
            raise ValueError(f"{min(unread):.80}: the model's chat template never reads it")

    def _unread(self, options: Mapping[str, Any]) -> dict[str, Any]:
        if not self._exists(options):
            return {}
        return {name: value for name, value in options.items() if value is not None and not self.reads(name, options)}

    def checked(self, conversation: Conversation, options: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Returns the messages in the form that templates expect, with the parts of each one's content joined."""
        if not self._exists(options):
            raise ValueError("the model has no chat template")
        is_list = isinstance(conversation, Sequence) and len(conversation) > 0
        if not is_list or not all(isinstance(m, Mapping) and isinstance(m.get("role"), str) for m in conversation):
            raise ValueError('a conversation must be a list of messages, such as [{"role": "user", "content": "Hi"}]')
        known, messages = self._names(options).all, []
        for index, message in enumerate(conversation):
            try:
                messages.append(_plain_message(message, known))
            except ValueError as error:
                raise ValueError(f"message {index}: {error}") from error
        self._check_all_is_shown(messages, options)
        return messages

    def apply(self, messages: list[dict[str, Any]], options: Mapping[str, Any], *, tokenize: bool = False) -> Any:
        """The text or the ids, up to where the assistant's answer begins."""
        given = {name: value for name, value in options.items() if value is not None}
        given.setdefault("add_generation_prompt", not given.get("continue_final_message"))
        if not tokenize:
            given.pop("sanitize_control_tokens", None)
        try:
            return self._hf.apply_chat_template(messages, tokenize=tokenize, return_dict=False, **given)
        except Exception as error:  # A template can raise anything.
            raise ValueError(f"the chat template refused the messages: {one_line(error):.500}") from error

    def _exists(self, options: Mapping[str, Any]) -> bool:
        return self._hf.chat_template is not None or options.get("chat_template") is not None

    def _names(self, options: Mapping[str, Any]) -> _Names:
        try:
            return _names_in(self._hf.get_chat_template(options.get("chat_template"), options.get("tools")))
        except Exception as error:  # Jinja has exceptions of its own.
            raise ValueError(f"the chat template cannot be read: {one_line(error):.500}") from error

    def _check_all_is_shown(self, messages: list[dict[str, Any]], options: Mapping[str, Any]) -> None:
        """Most templates skip a role that they do not know. A trial with a mark after each text shows which."""
        marked, places = [dict(message) for message in messages], list[tuple[int, str]]()
        for index, message in enumerate(marked):
            # Some templates show a call in place of the words around it, and a result without its tool's name.
            keys = ["content"] * ("tool_calls" not in message) + ["name"] * (message["role"] != "tool")
            for key in filter(message.get, keys):
                message[key] = f"{message[key]}\ue000{len(places)}\ue001"
                places.append((index, key))
        shown = set(_MARK.findall(self.apply(marked, options)))
        for number, (index, key) in enumerate(places):
            if str(number) not in shown:
                role = messages[index]["role"]
                raise ValueError(
                    f"message {index}: the chat template leaves out the {key} of this {role!r:.80} message"
                )


def _plain_message(message: Mapping[str, Any], known: frozenset[str]) -> dict[str, Any]:
    """`known` holds the names in the template."""
    plain = {key: value for key, value in message.items() if value is not None and (value != [] or key == "content")}
    for key, value in plain.items():
        is_read = key in known or (key in _REASONING_KEYS and not known.isdisjoint(_REASONING_KEYS))
        if not (is_read or value == "" or key in ("role", "content", "name", *_HARMLESS_KEYS)):
            raise ValueError(f"the chat template never reads {key!r:.80}")
    if "tool_calls" in plain:
        plain["tool_calls"] = _plain_calls(plain["tool_calls"])
    elif "content" not in plain:
        raise ValueError("it has no content")
    return plain | {"content": _text_of(plain.get("content", ""))}


def _text_of(content: Any) -> str:
    """OpenAI's form allows a list of parts, which the templates of text models take for an empty text."""
    if isinstance(content, str):
        return content
    if not isinstance(content, Sequence) or not content:
        raise ValueError(f"its content must be a string or a list of text parts, got {content!r:.80}")
    return "".join(map(_text_of_part, content))


def _text_of_part(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type", "text") if isinstance(part, Mapping) else type(part).__name__
    if kind not in ("text", "input_text", "output_text"):
        raise ValueError(f"the model reads only text, and this has a part of type {kind!r:.80}")
    for key, value in part.items():
        if value not in (None, []) and key not in ("type", "text", *_HARMLESS_KEYS):
            raise ValueError(f"a text part cannot have {key!r:.80}")
    if not isinstance(part.get("text"), str):
        raise ValueError(f"a text part must have a string as its text, got {part.get('text')!r:.80}")
    return part["text"]


def _plain_calls(calls: Any) -> list[Any]:
    """OpenAI's form holds a call's arguments as JSON text, and templates expect the object."""

    def plain(call: Mapping[str, Any]) -> Mapping[str, Any]:
        function = call.get("function")
        if not (isinstance(function, Mapping) and isinstance(function.get("arguments"), str)):
            return call
        try:
            return {**call, "function": {**function, "arguments": json.loads(function["arguments"] or "{}")}}
        except (ValueError, RecursionError) as error:
            raise ValueError(f"the arguments of a tool call are not valid JSON: {error}") from error

    if not isinstance(calls, Sequence) or not all(isinstance(call, Mapping) for call in calls):
        raise ValueError(f"tool_calls must be a list of objects, got {calls!r:.80}")
    return [plain(call) for call in calls]
