"""One reply on its way from tokens to parts, up to its first stop string."""

import bisect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from fusedops.engine.replies.formats import Calls, ReplyFormat, Thinking
from fusedops.engine.replies.reader import Kind, Part, Reader, Syntax
from fusedops.engine.replies.templates import GPT_OSS_ANALYSIS, template_for
from fusedops.engine.replies.tools import ToolCall, Tools
from fusedops.engine.stops import StopFilter, StopStrings
from fusedops.engine.text import TextStream, Vocabulary

_MOST_PREFIX_TOKENS = 4096  # Only so many of a prompt's last tokens are searched for the reply's start.


def syntax_after(
    prompt: Sequence[int], reply_format: ReplyFormat, vocabulary: Vocabulary, tools: Tools | None, has_grammar: bool
) -> Syntax | None:
    """None if the reply is all content. A grammar writes one of our forms, so our template reads what it allows."""
    thinking, marks = reply_format.thinking_after(prompt, vocabulary), reply_format.thinking
    if reply_format.own_template is not None and not has_grammar:
        template, text = reply_format.own_template, vocabulary.decode(list(prompt[-_MOST_PREFIX_TOKENS:]), False)
        prefix = template.truncate_past_last_anchor(text) if template.start_anchor_re.search(text) else ""
    else:
        template = template_for(reply_format.calls, None if thinking is Thinking.OVER else marks, tools is not None)
        opening = GPT_OSS_ANALYSIS if reply_format.calls is Calls.GPT_OSS else marks.opening if marks else ""
        prefix = opening if thinking is Thinking.OPEN else ""
    if template is None:
        return None
    tools_for_parser, is_own = tools.for_parser() if tools else [], template is reply_format.own_template
    return Syntax(template, prefix, tuple(reply_format.marks), marks and marks.closing, tools, tools_for_parser, is_own)


@dataclass(frozen=True)
class ReplyRules:
    syntax: Syntax | None = None
    stops: StopStrings | None = None  # Those that apply to the content alone.
    keeps_line_breaks: bool = False  # Its constraint says whether the content begins with any.
    eos_text: Callable[[int], str] | None = None  # For a checkpoint's own template, which may expect it.

    @property
    def may_end_it(self) -> bool:
        """Whether the reply must be read after every token, since reading may show that it has ended."""
        return bool(self.stops or (self.syntax and self.syntax.tools and self.syntax.tools.is_single))


class Reply:
    """`parts` and `pieces` only grow. The line breaks around a mark count as markup."""

    def __init__(self, text: TextStream, rules: ReplyRules) -> None:
        self._text, self._rules = text, rules
        self._reader = None if rules.syntax is None else Reader(rules.syntax, self._take)
        self._stops = StopFilter(rules.stops) if rules.stops else None
        self._pieces_read = self._characters_read = self._characters_taken = 0
        self._line_breaks = Part(Kind.CONTENT, "")  # They are held until it is known whether a mark follows.
        self._follows_mark = rules.syntax is not None and bool(rules.syntax.prefix) and not rules.keeps_line_breaks
        self._texts: dict[Kind, list[str]] = {Kind.REASONING: [], Kind.CONTENT: []}
        self._answer: list[str] = []
        self._is_finished = self._has_ended_early = self.is_changing = False
        self._eos, self.token_count = "", 0
        self.parts: list[Part] = []
        # The whole text in pieces. They wait for the reader only if reading can cut the text short.
        self.pieces: list[str] = [] if rules.may_end_it else text.pieces
        self.calls: list[ToolCall] = []

    @property
    def reasoning(self) -> str:
        return "".join(self._texts[Kind.REASONING])

    @property
    def content(self) -> str:
        return "".join(self._texts[Kind.CONTENT])

    @property
    def answer(self) -> str:
        """The content, and the calls as they were written."""
        return "".join(self._answer)

    @property
    def stopped(self) -> bool:
        """Whether it has reached a stop string, or the one call that it may make."""
        return self._has_ended_early or self._text.stopped

    def read(self, new_tokens: Sequence[int], stop_ids: Collection[int], *, is_last: bool) -> None:
        if self._is_finished:
            return
        self.is_changing = True
        for token in new_tokens:
            if token not in stop_ids:
                self._text.add(token)
            elif self._rules.eos_text is not None:
                self._eos = self._rules.eos_text(token)
        self.token_count += len(new_tokens)
        if is_last := is_last or self._text.stopped:
            self._text.finish()
        self._read_new_text()
        if is_last and self._reader is not None:
            self._reader.finish(self._eos)
            self._release(self._line_breaks)
            self._flush_stops()
        self._is_finished, self.is_changing = is_last or self._has_ended_early, False

    def _read_new_text(self) -> None:
        """A mark that came as a token is given to the reader by itself."""
        new_text = "".join(self._text.pieces[self._pieces_read :])
        start, marks = self._characters_read, self._text.marks
        self._pieces_read, self._characters_read = len(self._text.pieces), start + len(new_text)
        if self._reader is None:
            self._keep(Part(Kind.CONTENT, new_text))
            return
        done = 0
        for position, mark in marks[bisect.bisect_left(marks, (start, "")) :]:
            if new_text.startswith(mark, position - start):
                if position - start > done:
                    self._reader.add(new_text[done : position - start])
                self._reader.add(mark, is_mark=True)
                done = position - start + len(mark)
        if done < len(new_text):
            self._reader.add(new_text[done:])

    def _take(self, part: Part) -> None:
        kind, text, held = part.kind, part.text, self._line_breaks
        if kind is not held.kind and held.text:
            self._release(Part(Kind.MARKUP, held.text))
            held = Part(kind, "")
        if kind in (Kind.CALL, Kind.MARKUP):
            self._line_breaks, self._follows_mark = Part(kind, ""), not self._rules.keeps_line_breaks
            self._release(part)
            return
        if self._follows_mark:
            text = text.lstrip("\n")
            self._release(Part(Kind.MARKUP, part.text[: len(part.text) - len(text)]))
            self._follows_mark = not text
        text = held.text + text
        may_precede_mark = kind is Kind.REASONING or (self._rules.syntax is not None and self._rules.syntax.tools)
        words = text.rstrip("\n") if may_precede_mark else text
        self._line_breaks = Part(kind, text[len(words) :])
        self._release(Part(kind, words))

    def _release(self, part: Part) -> None:
        if self._has_ended_early or not part.text:
            return
        start, self._characters_taken = self._characters_taken, self._characters_taken + len(part.text)
        if self._stops is not None and part.kind is Kind.CONTENT:
            exempt = max(self._text.unstoppable - start, 0)
            self._keep(Part(Kind.CONTENT, part.text[:exempt] + self._stops.add(part.text[exempt:])))
            self._has_ended_early = self._stops.stopped
            return
        self._flush_stops()
        tools = self._rules.syntax and self._rules.syntax.tools
        self._has_ended_early = bool(part.calls and tools and tools.is_single)
        self._keep(part._replace(calls=part.calls[:1]) if self._has_ended_early else part)

    def _flush_stops(self) -> None:
        if self._stops is not None:
            self._keep(Part(Kind.CONTENT, self._stops.flush()))

    def _keep(self, part: Part) -> None:
        if not part.text:
            return
        if part.kind in self._texts:
            self._texts[part.kind].append(part.text)
        if part.kind in (Kind.CONTENT, Kind.CALL) or (self._answer and part.text.isspace()):
            self._answer.append(part.text)
        self.calls += part.calls
        if self._rules.may_end_it:
            self.pieces.append(part.text)
        self.parts.append(part)
