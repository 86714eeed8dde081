"""Puts a conversation through the model's chat template, and refuses whatever that template would leave out."""

import collections
import dataclasses
import functools
import inspect
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fusedops.checkpoints.files import one_line
from fusedops.engine.messages import REASONING_KEYS, Message, TextParts, plain_message, with_text_content
from fusedops.engine.params import SamplingParams
from fusedops.engine.replies.formats import CALL_OPENING
from fusedops.engine.replies.tools import written_as_qwen_does

Conversation = Sequence[Mapping[str, Any]]

_TRANSFORMERS_OPTIONS = ("add_generation_prompt", "continue_final_message", "chat_template", "sanitize_control_tokens")
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
# A number between two rare letters, which no template treats specially and neither JSON nor repr() escapes.
_MARK_FORMAT, _MARK = "\ua000{}\ua001", re.compile("\ua000([0-9]{1,9})\ua001")


class Chat(NamedTuple):
    messages: list[Message]
    options: Mapping[str, Any]


class _RefusedByTemplateError(ValueError):
    pass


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

    def checked(self, conversation: Conversation, options: Mapping[str, Any]) -> Chat:
        """Returns the messages and the options in the form that this template expects."""
        if not self._exists(options):
            raise ValueError("the model has no chat template")
        is_list = isinstance(conversation, Sequence) and len(conversation) > 0
        if not is_list or not all(isinstance(m, Mapping) and isinstance(m.get("role"), str) for m in conversation):
            raise ValueError('a conversation must be a list of messages, such as [{"role": "user", "content": "Hi"}]')
        if isinstance(options.get("tools"), list | tuple):
            options = {**options, "tools": [_as_schema(tool) for tool in options["tools"]]}
        known, messages = self._names(options).all, []
        for index, message in enumerate(conversation):
            try:
                messages.append(self._with_calls_shown(plain_message(message, known), options))
            except ValueError as error:
                raise ValueError(f"message {index}: {error}") from error
        chat = Chat(messages, options)
        try:
            self._check_all_is_shown(chat := self._in_the_templates_forms(chat))
        except _RefusedByTemplateError:
            self._check_all_is_shown(chat := self._in_the_templates_forms(_for_a_strict_template(messages, options)))
        return chat

    def source(self, options: Mapping[str, Any]) -> str:
        return self._hf.get_chat_template(options.get("chat_template"), options.get("tools"))

    def render(self, messages: list[Message], options: Mapping[str, Any]) -> str:
        """The text up to where the assistant's answer begins."""
        given = {name: value for name, value in options.items() if value is not None}
        given.setdefault("add_generation_prompt", not given.get("continue_final_message"))
        given.pop("sanitize_control_tokens", None)
        try:
            return self._hf.apply_chat_template(messages, tokenize=False, **given)
        except Exception as error:  # A template can raise anything.
            raise _RefusedByTemplateError(f"the chat template refused the messages: {one_line(error):.500}") from error

    def _exists(self, options: Mapping[str, Any]) -> bool:
        return self._hf.chat_template is not None or options.get("chat_template") is not None

    def _names(self, options: Mapping[str, Any]) -> _Names:
        try:
            return _names_in(self.source(options))
        except Exception as error:  # Jinja has exceptions of its own.
            raise ValueError(f"the chat template cannot be read: {one_line(error):.500}") from error

    def _with_calls_shown(self, message: Message, options: Mapping[str, Any]) -> Message:
        if "tool_calls" not in message or "tool_calls" in self._names(options).all:
            return message
        if CALL_OPENING not in self.source(options):
            raise ValueError("the chat template never reads 'tool_calls'")
        message = with_text_content(message)
        calls = written_as_qwen_does(message.pop("tool_calls"))
        return message | {"content": f"{message['content']}\n{calls}" if message["content"] else calls}

    def _in_the_templates_forms(self, chat: Chat) -> Chat:
        """Some templates join a message's text parts themselves, or write out a tool's object. Others need a string."""
        forms = {_form_of(m) for m in chat.messages if not isinstance(m["content"], str) and m["role"] in _ROLES}
        as_text = [with_text_content(message) for message in chat.messages]
        kept = {form for form in forms if self._reads_form(form, chat, as_text)}
        pairs = zip(chat.messages, as_text, strict=True)
        return Chat([given if _form_of(given) in kept else text for given, text in pairs], chat.options)

    def _reads_form(self, form: tuple[str, type], chat: Chat, as_text: list[Message]) -> bool:
        """A trial in which the template must show two marks. It shows the third only if it prints the list of parts."""
        first, second, hidden = map(_MARK_FORMAT.format, range(3))
        parts = [{"type": "text", "text": first, "note": hidden}, {"type": "text", "text": second}]
        content = parts if form[1] is TextParts else {first: second} if form[1] is dict else [{first: second}]
        pairs = zip(chat.messages, as_text, strict=True)
        trial = [text | {"content": content} if _form_of(given) == form else text for given, text in pairs]
        try:
            shown = collections.Counter(_MARK.findall(self.render(trial, chat.options)))
        except _RefusedByTemplateError:
            return False
        return shown["0"] == shown["1"] >= sum(each["content"] is content for each in trial) and not shown["2"]

    def _check_all_is_shown(self, chat: Chat) -> None:
        """Most templates skip a role that they do not know. A trial with a mark after each text shows which."""
        # Some templates show a call in place of the words around it.
        needed = {i for i, message in enumerate(chat.messages) if message["content"] and "tool_calls" not in message}
        marked = [
            message | {"content": _marked(message["content"], _MARK_FORMAT.format(index))}
            if index in needed
            else message
            for index, message in enumerate(chat.messages)
        ]
        if missing := needed - set(map(int, _MARK.findall(self.render(marked, chat.options)))):
            index, role = min(missing), chat.messages[min(missing)]["role"]
            raise ValueError(f"message {index}: the chat template leaves out the content of this {role!r:.80} message")


def _form_of(message: Message) -> tuple[str, type]:
    content = message["content"]
    return message["role"], next((kind for kind in (str, TextParts, list) if isinstance(content, kind)), dict)


def _marked(content: Any, mark: str) -> Any:
    """Content of the same form, in which a template that shows all of it shows the mark."""
    if isinstance(content, TextParts):
        return [*content[:-1], {"type": "text", "text": content[-1]["text"] + mark}]
    return content + mark if isinstance(content, str) else [{mark: 0}] if isinstance(content, list) else {mark: 0}


def _for_a_strict_template(messages: list[Message], options: Mapping[str, Any]) -> Chat:
    """gpt-oss's template refuses a tool without a description, and a call after both thinking and words."""

    def with_description(tool: Any) -> Any:
        is_wrapped = isinstance(tool, Mapping) and isinstance(tool.get("function"), Mapping)
        return {**tool, "function": {"description": "", **tool["function"]}} if is_wrapped else tool

    def without_reasoning(message: Message) -> Message:
        return {key: value for key, value in message.items() if key not in REASONING_KEYS}

    tools = {"tools": [with_description(tool) for tool in options["tools"]]} if options.get("tools") else {}
    return Chat(
        [without_reasoning(m) if m["content"] and "tool_calls" in m else m for m in messages], {**options, **tools}
    )


def _as_schema(tool: Any) -> Any:
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(tool) if inspect.isfunction(tool) or inspect.ismethod(tool) else tool
    except Exception as error:  # transformers has exceptions of its own for a missing hint or docstring.
        raise ValueError(f"a tool cannot be described: {one_line(error):.500}") from error
