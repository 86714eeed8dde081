"""Runs transformers' `ResponseParser` over a reply, and says what each stretch of its text is.

The parser reads the marks, the JSON and the tags. Three things are beyond it, and are done here. It cannot tell a
closing mark inside an argument from the end of the call. It cannot know whether a call inside the thinking is only
being considered. And it fails on a malformed call, whose text must not be lost.
"""

import enum
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from fusedops.engine.messages import REASONING_KEYS, with_strings
from fusedops.engine.replies.formats import CALL_CLOSING, CALL_OPENING
from fusedops.engine.replies.tools import ToolCall, Tools

_ESCAPE = re.compile(r"\\.", re.DOTALL)
_CALL_STARTS = (CALL_OPENING, "[TOOL_CALLS]")
# Marks end in an ASCII character. A surrogate in its place, which no text has, keeps the parser from seeing the mark.
_DISGUISES = 0xDB80
_UNDISGUISED = {_DISGUISES + code: code for code in range(128)}


class Kind(enum.Enum):
    REASONING = enum.auto()
    CONTENT = enum.auto()
    CALL = enum.auto()
    MARKUP = enum.auto()


class Part(NamedTuple):
    kind: Kind
    text: str
    calls: tuple[ToolCall, ...] = ()


@dataclass(frozen=True)
class Syntax:
    """What the readers of one prompt's replies share."""

    template: Any
    prefix: str = ""  # The start of the reply, where the prompt holds it.
    marks: tuple[str, ...] = ()  # Those that count only as tokens. Spelled out, they are ordinary text.
    end_of_thinking: str | None = None
    tools: Tools | None = None
    tools_for_parser: list[Any] = field(default_factory=list)
    may_fail: bool = False  # Our templates return a malformed call as text, and a checkpoint's may raise.


def _disguised(mark: str) -> str:
    return mark[:-1] + chr(_DISGUISES + ord(mark[-1])) if mark[-1].isascii() else mark


def _undisguised(text: str) -> str:
    return text if text.isascii() else text.translate(_UNDISGUISED)


def _kind_of(name: str) -> Kind:
    return Kind.REASONING if name in REASONING_KEYS else Kind.CALL if name.startswith("tool_calls") else Kind.CONTENT


def _ends_inside_an_argument(call: str) -> bool:
    if call.partition(CALL_OPENING)[2].lstrip().startswith("{"):
        return _ESCAPE.sub("", call).count('"') % 2 == 1
    return call.rfind("<parameter=") > call.rfind("</parameter>")


class Reader:
    """Gives `take` parts whose texts add up to the reply. They mean the same however the reply is cut into pieces."""

    def __init__(self, syntax: Syntax, take: Callable[[Part], None]) -> None:
        self._syntax, self._take = syntax, take
        self._longest_mark = max(map(len, syntax.marks), default=0)
        self._last_characters = {mark[-1] for mark in syntax.marks}
        self._recent = ""  # The last of the text since a mark, in which the spelling of one may have begun.
        self._considered: list[tuple[str, bool]] = []  # All that has come since a call began inside the thinking.
        self._has_found_a_field = False
        self._length: int | None  # Of the reply, once it has ended.
        self._start_parser(syntax.prefix)

    def add(self, text: str, is_mark: bool = False) -> None:
        is_thinking = self._field is not None and _kind_of(self._field) is Kind.REASONING
        if self._considered and is_mark and text == self._syntax.end_of_thinking:
            self._keep_as_thinking()
        elif self._considered or (is_mark and is_thinking and self._syntax.tools and text in _CALL_STARTS):
            self._considered.append((text, is_mark))
            return
        if not is_mark:
            text = self._without_spelled_marks(text)
        else:
            self._recent = ""
            if text in (CALL_OPENING, CALL_CLOSING) and _ends_inside_an_argument(self._open_call()):
                text = _disguised(text)
        self._feed(text)

    def finish(self, eos: str = "") -> None:
        """A checkpoint's own template may expect the text of the EOS, which is no part of the reply."""
        after_thinking = self._parts_if_called()
        if not after_thinking:
            self._keep_as_thinking()
        self._length = len(self._text)
        self._feed(eos)
        self._handle(lambda: self._parser.finalize()[1])
        self._give(Kind.MARKUP if self._has_found_a_field or self._read else Kind.CONTENT, len(self._text))
        for part in after_thinking:
            self._take(part)

    def _start_parser(self, prefix: str) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        self._parser = ResponseParser(self._syntax.template, prefix="", tools=self._syntax.tools_for_parser)
        self._text = ""
        self._length = None
        self._read, self._given = 0, len(prefix)  # How far the parser has come in the text, and how far `take` has.
        self._field: str | None = None
        if prefix:
            self._feed(prefix)

    def _parts_if_called(self) -> list[Part]:
        """The thinking was never closed, so a well-formed call in it has ended it."""
        parts: list[Part] = []
        if self._considered:
            reader = Reader(replace(self._syntax, prefix=""), parts.append)
            for piece in self._considered:
                reader.add(*piece)
            reader.finish()
        first_call = next((index for index, part in enumerate(parts) if part.calls), None)
        if first_call is None:
            return []
        return [Part(Kind.REASONING, part.text) for part in parts[:first_call]] + parts[first_call:]

    def _keep_as_thinking(self) -> None:
        considered, self._considered = self._considered, []
        self._feed(self._without_spelled_marks("".join(text for text, _ in considered)))

    def _open_call(self) -> str:
        is_call = self._field is not None and _kind_of(self._field) is Kind.CALL
        return self._text[self._given :] if is_call else ""

    def _without_spelled_marks(self, text: str) -> str:
        recent = self._recent + text
        if not self._last_characters.isdisjoint(text):
            for mark in self._syntax.marks:
                recent = recent.replace(mark, _disguised(mark))
        text, self._recent = recent[len(self._recent) :], recent[-self._longest_mark - 1 :]
        return text

    def _feed(self, text: str) -> None:
        # A failure takes with it all that the parser has read in that call.
        for piece in text if self._syntax.may_fail else [text]:
            self._text += piece
            self._handle(functools.partial(self._parser.feed, piece))

    def _handle(self, parse: Callable[[], list[dict[str, Any]]]) -> None:
        try:
            events = parse()
        except (ValueError, KeyError, RecursionError):  # It could not read the field that had just ended.
            self._give(Kind.CONTENT, len(self._text))
            self._start_parser("")
            return
        for event in events:
            self._follow(event, self._syntax.template.fields[event["field"]])

    def _follow(self, event: dict[str, Any], spec: Any) -> None:
        """An event has no position, so the delimiter that the parser has passed over is matched again."""
        kind = _kind_of(spec.name)
        if event["type"] == "region_open":
            self._field, self._has_found_a_field = spec.name, True
            if spec.open_re is None:
                while spec.close_re is not None and self._pass_over(spec.close_re):
                    pass
                self._give(Kind.MARKUP, self._read)
            elif opening := spec.open_re.search(self._text, self._read):
                self._read = opening.end()
                self._give(Kind.MARKUP, opening.start() if kind is Kind.CALL else opening.end())
        elif event["type"] == "region_chunk":
            self._read += len(event["text"])
            if kind is not Kind.CALL:
                self._give(kind, self._read)
        else:
            self._field, is_closed = None, spec.close_re is not None and self._pass_over(spec.close_re)
            if kind is Kind.CALL:
                self._give_call(event["value"], is_closed or spec.content != "xml-inline")
            self._give(Kind.MARKUP, self._read)

    def _pass_over(self, delimiter: Any) -> bool:
        start, match = self._read, delimiter.match(self._text, self._read)
        self._read = match.end() if match else start
        return self._read > start

    def _give_call(self, value: Any, is_whole: bool) -> None:
        """JSON shows by itself whether it was cut off. Tags would merely have fewer arguments."""
        text, tools = self._text[self._given : self._read], self._syntax.tools
        is_whole = is_whole or (text.rstrip().endswith("</function>") and not _ends_inside_an_argument(text))
        try:
            calls = tools.calls_in(with_strings(value, _undisguised)) if tools and is_whole else []
        except RecursionError:
            calls = []
        self._give(Kind.CALL if calls else Kind.CONTENT, self._read, tuple(calls))

    def _give(self, kind: Kind, end: int, calls: tuple[ToolCall, ...] = ()) -> None:
        end = end if self._length is None else min(end, self._length)
        if end > self._given:
            text, self._given = self._text[self._given : end], end
            self._take(Part(kind, _undisguised(text), calls))
