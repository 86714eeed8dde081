"""Takes a chat model's text apart as it comes: into its thinking, its words and its tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from fusedops.engine import thinking
from fusedops.engine.thinking import Thinking
from fusedops.serving import tools
from fusedops.serving.bodies import Function


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[tools.ToolCall] = field(default_factory=list)


class Reply:
    """The parts are the same however the text is cut into pieces. The line breaks around a mark belong to no part."""

    def __init__(self, start: Thinking, functions: Sequence[Function] = ()) -> None:
        self._thinking, self._functions = start, functions
        self._held = ""  # This may yet become a mark, or is an unfinished call.
        self._follows_mark = start is Thinking.OPEN

    def add(self, text: str, *, is_last: bool = False) -> Parts:
        """Returns what is now settled."""
        self._held += text
        parts = Parts()
        if self._thinking is Thinking.POSSIBLE:
            if self._held.startswith(thinking.OPENING):
                self._skip(len(thinking.OPENING))
                self._thinking = Thinking.OPEN
            elif thinking.OPENING.startswith(self._held) and not is_last:
                return parts
            else:
                self._thinking = Thinking.OVER
        if self._thinking is Thinking.OPEN:
            parts.reasoning, has_mark = self._take_until(thinking.CLOSING, is_last)
            if not has_mark:
                return parts
            self._skip(self._held.index(thinking.CLOSING) + len(thinking.CLOSING))
            self._thinking = Thinking.OVER
        while True:
            words, has_mark = self._take_until(tools.OPENING if self._functions else "", is_last)
            parts.content += words
            if not has_mark or (call := self._take_call(is_last)) is None:
                break
            parts.calls.append(call)
        if is_last:  # A call that is cut off or malformed stays in the text, where the caller can see it.
            parts.content, self._held = parts.content + self._held, ""
        return parts

    def _skip(self, count: int) -> None:
        self._held, self._follows_mark = self._held[count:], True

    def _take_until(self, mark: str, is_last: bool) -> tuple[str, bool]:
        """The text before the mark, or as much as cannot be part of one, and whether the mark has come."""
        if self._follows_mark:
            self._held = self._held.lstrip("\n")
            self._follows_mark = not self._held
        text, has_mark = self._held, bool(mark) and mark in self._held
        if has_mark:
            text = text[: text.index(mark)].rstrip("\n")
        elif mark and not is_last:
            started = max(length for length in range(len(mark)) if text.endswith(mark[:length]))
            text = text[: len(text) - started].rstrip("\n")
        self._held = self._held[len(text) :]
        return text, has_mark

    def _take_call(self, is_last: bool) -> tools.ToolCall | None:
        """An argument may spell the closing mark, and a stop string may have removed the last one."""
        start = end = self._held.index(tools.OPENING) + len(tools.OPENING)
        text = self._held + tools.CLOSING * is_last
        while (end := text.find(tools.CLOSING, end)) >= 0:
            call, end = tools.parse_call(text[start:end], self._functions), end + len(tools.CLOSING)
            if call is not None:
                self._skip(end)
                return call
        return None
