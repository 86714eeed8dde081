"""How a model marks the thinking and the tool calls in its replies, as its tokenizer and its chat template show."""

import enum
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fusedops.checkpoints.files import one_line
from fusedops.engine.messages import REASONING_KEYS
from fusedops.engine.text import Vocabulary


class Thinking(enum.Enum):
    """Where a reply stands. A prompt leaves it in any of the three."""

    POSSIBLE = enum.auto()  # The model's first token may open it.
    OPEN = enum.auto()
    OVER = enum.auto()


class Calls(enum.Enum):
    QWEN = enum.auto()  # <tool_call>{"name": ..., "arguments": ...}</tool_call>, or Qwen3-Coder's tags in there.
    GPT_OSS = enum.auto()  # A message to=functions.NAME, on a channel.
    LLAMA = enum.auto()  # The whole reply is {"name": ..., "parameters": ...}.
    MISTRAL = enum.auto()  # [TOOL_CALLS]NAME[ARGS]{...}
    MISTRAL_LIST = enum.auto()  # [TOOL_CALLS][{"name": ..., "arguments": ...}], before Mistral Small 3.2.
    UNKNOWN = enum.auto()  # A call can still be forced, and is then written as Llama writes it.


class ThinkingMarks(NamedTuple):
    opening: str
    closing: str


CALL_OPENING, CALL_CLOSING = "<tool_call>", "</tool_call>"

_THINKING_MARKS = (ThinkingMarks("<think>", "</think>"), ThinkingMarks("[THINK]", "[/THINK]"))
_CALL_MARKS = {
    Calls.QWEN: (CALL_OPENING, CALL_CLOSING),
    Calls.GPT_OSS: ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
    Calls.LLAMA: ("<|python_tag|>",),
    Calls.MISTRAL: ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    Calls.MISTRAL_LIST: ("[TOOL_CALLS]",),
    Calls.UNKNOWN: (),
}
# These end a reply, whether or not the checkpoint's configs say so.
_ENDS = {Calls.GPT_OSS: ("<|call|>", "<|return|>"), Calls.LLAMA: ("<|eom_id|>",)}


@dataclass(frozen=True, eq=False)
class ReplyFormat:
    thinking: ThinkingMarks | None  # None for gpt-oss too, which thinks on a channel.
    calls: Calls
    marks: Mapping[str, int]  # The tokens that divide a reply into its parts, by their text.
    end_ids: frozenset[int]
    own_template: Any  # The checkpoint's `response_template`, compiled, or None.
    has_call_ids: bool  # Mistral Small 3.2 writes an id between a call's name and its arguments.

    @property
    def reads_calls(self) -> bool:
        """Whether the calls that the model writes of its own accord can be read."""
        return (
            self.calls is not Calls.UNKNOWN if self.own_template is None else "tool_calls" in self.own_template.fields
        )

    @property
    def marks_in_content(self) -> list[str]:
        """Those that an earlier reply may have in its content. gpt-oss's marks can start a turn, so they may not."""
        own = () if self.calls is Calls.GPT_OSS else (*(self.thinking or ()), *_CALL_MARKS[self.calls])
        return [mark for mark in own if mark in self.marks]

    def thinking_after(self, prompt: Sequence[int], vocabulary: Vocabulary) -> Thinking:
        """A chat template may open the thinking, or close it to switch it off. A special token starts the last turn."""
        if self.calls is Calls.GPT_OSS:
            return self._channel_after(prompt, vocabulary)
        if self.thinking is None:
            return Thinking.OVER
        opening, closing = (self.marks[mark] for mark in self.thinking)
        for token in reversed(prompt):
            if token in (opening, closing) or token in vocabulary.special:
                return {opening: Thinking.OPEN, closing: Thinking.OVER}.get(token, Thinking.POSSIBLE)
        return Thinking.POSSIBLE

    def _channel_after(self, prompt: Sequence[int], vocabulary: Vocabulary) -> Thinking:
        known = vocabulary.special.keys() | vocabulary.marks.keys()  # A GGUF may not call the marks special.
        specials = (index for index in reversed(range(len(prompt))) if prompt[index] in known)
        last, before = next(specials, None), next(specials, 0)
        if last is None or prompt[last] not in (self.marks["<|start|>"], self.marks["<|message|>"]):
            return Thinking.OVER
        if prompt[last] == self.marks["<|start|>"]:
            return Thinking.POSSIBLE
        return Thinking.OPEN if vocabulary.decode(list(prompt[before:last])) == "analysis" else Thinking.OVER


def format_of(hf_tokenizer: Any) -> ReplyFormat:
    added = {token.content: index for index, token in hf_tokenizer.added_tokens_decoder.items()}
    templates = hf_tokenizer.chat_template or ""
    template = "".join(templates.values()) if isinstance(templates, dict) else templates
    own_template, own_source = _own_template(hf_tokenizer)
    calls = _calls_of(added, template)
    candidates = [*_own_thinking_marks(own_template, added), *_THINKING_MARKS]
    thinking = (
        None if calls is Calls.GPT_OSS else next((each for each in candidates if added.keys() >= set(each)), None)
    )
    named = {*(thinking or ()), *_CALL_MARKS[calls], *(text for text in added if text.strip() and text in own_source)}
    end_ids = frozenset(added[text] for text in _ENDS.get(calls, ()) if text in added)
    marks = {text: index for text, index in added.items() if text in named and index != hf_tokenizer.eos_token_id}
    return ReplyFormat(thinking, calls, marks, end_ids, own_template, "[CALL_ID]" in template)


def _calls_of(added: Mapping[str, int], template: str) -> Calls:
    """The template goes first, since a fine-tuned model keeps the tokens of the one that it came from."""
    if added.keys() >= {"<|start|>", "<|channel|>", "<|message|>", "<|end|>"}:
        return Calls.GPT_OSS
    if CALL_OPENING in template:
        return Calls.QWEN
    if "[TOOL_CALLS]" in template:
        return Calls.MISTRAL if "[ARGS]" in template else Calls.MISTRAL_LIST
    if CALL_OPENING in added and CALL_CLOSING in added:
        return Calls.QWEN
    if "[TOOL_CALLS]" in added:
        return Calls.MISTRAL if "[ARGS]" in added else Calls.MISTRAL_LIST
    return Calls.LLAMA if "<|python_tag|>" in added or '"parameters": ' in template else Calls.UNKNOWN


def _own_template(hf_tokenizer: Any) -> tuple[Any, str]:
    """The compiled template, and its text without the escapes, in which the names of its marks can be found."""
    from transformers.utils.chat_parsing.response_templates import load_response_template

    if (template := getattr(hf_tokenizer, "response_template", None)) is None:
        return None, ""
    try:
        compiled = load_response_template(template)
    except (ValueError, TypeError) as error:
        raise ValueError(f"the tokenizer's response_template cannot be read: {one_line(error):.500}") from error
    return compiled, json.dumps(template["fields"], ensure_ascii=False).replace("\\", "")


def _own_thinking_marks(template: Any, added: Mapping[str, int]) -> list[ThinkingMarks]:
    fields = [field for name, field in (template.fields if template else {}).items() if name in REASONING_KEYS]
    return [
        ThinkingMarks(opening, closing)
        for field in fields
        if field.open_re is not None and field.close_re is not None
        for opening in filter(field.open_re.fullmatch, filter(str.strip, added))
        for closing in filter(field.close_re.fullmatch, filter(str.strip, added))
    ]
