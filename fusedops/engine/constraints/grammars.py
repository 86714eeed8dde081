"""Writes the grammar of a whole reply, in llguidance's dialect of Lark: free thinking, and then an answer or calls."""

from fusedops.engine.constraints.constraint import Constraint, literal
from fusedops.engine.replies.formats import CALL_CLOSING, CALL_OPENING, Calls, ReplyFormat, Thinking

# llguidance would tokenise a stretch of text that the grammar forces, and so turn a choice such as <|im_end|> into
# the special token.
_OPTIONS = '%llguidance {"no_forcing": true}'
_ANY_TEXT = "/(?s:.+)/"
# What the reader would take for the start of a call, where that start is not a token.
_SPELLED_CALLS = {
    Calls.QWEN: f"/(?s:.*){CALL_OPENING}(?s:.*)/",
    Calls.LLAMA: r'/\s*\{\s*"(name|type)"(?s:.*)/',
    Calls.UNKNOWN: r'/\s*\{\s*"(name|type)"(?s:.*)/',
}


def trial_grammar(constraint: Constraint) -> str:
    """All that the caller wrote, without the model's marks, so that it compiles for any tokenizer."""
    names = ["answer"] * (constraint.answer is not None) + [f"arguments{i}" for i in range(len(constraint.arguments))]
    return "\n".join([_OPTIONS, f"start: {' | '.join(names)}", *constraint.rules()])


def grammar_of(constraint: Constraint, reply_format: ReplyFormat, thinking: Thinking) -> str:
    writer = _Writer(constraint, reply_format)
    own = writer.channels(thinking) if reply_format.calls is Calls.GPT_OSS else writer.marked(thinking)
    return "\n".join([_OPTIONS, *own, f"THOUGHT: {_ANY_TEXT}", *constraint.rules()])


class _Writer:
    def __init__(self, constraint: Constraint, reply_format: ReplyFormat) -> None:
        self._constraint, self._format, tools = constraint, reply_format, constraint.tools
        self._must_call, self._is_single = bool(tools and tools.is_required), bool(tools and tools.is_single)
        self._functions = [(name, f"arguments{index}") for index, name in enumerate(constraint.arguments)]

    def marked(self, thinking: Thinking) -> list[str]:
        """For a model that thinks between two marks. A call ends the thinking too, if its start is a token."""
        answer, rules = self._constraint.answer, self._calls() if self._functions else []
        if not self._functions:
            rules.append("body: answer")
        elif self._must_call or answer is not None:
            rules.append("body: calls" if self._must_call else "body: answer | calls")
        else:
            spelled = _SPELLED_CALLS.get(self._format.calls)
            has_words_first = self._format.calls not in (Calls.LLAMA, Calls.UNKNOWN)
            rules.append("body: WORDS? calls?" if has_words_first else "body: WORDS? | calls")
            rules.append(f"WORDS: {_ANY_TEXT}" + (f" & ~{spelled}" if spelled else ""))
        if thinking is Thinking.OVER or self._format.thinking is None:
            return ["start: body", *rules]
        opening, closing = map(self._mark, self._format.thinking)
        line_breaks = "" if answer is not None and answer.may_begin_with_a_line_break else r"/\n{1,2}/?"
        may_call_at_once = self._functions and not self._format.marks.keys().isdisjoint((CALL_OPENING, "[TOOL_CALLS]"))
        thought = f"THOUGHT? ({closing} {line_breaks} body{' | calls' if may_call_at_once else ''})"
        return [f"start: {thought}" if thinking is Thinking.OPEN else f"start: {opening} {thought} | body", *rules]

    def channels(self, thinking: Thinking) -> list[str]:
        """For gpt-oss, whose reply is a row of messages. A prompt may have begun the final one."""
        channel, message = self._mark("<|channel|>"), self._mark("<|message|>")
        next_message = f'{self._mark("<|end|>")} {self._mark("<|start|>")} "assistant"'
        is_free, constrain = self._constraint.answer is None, self._mark("<|constrain|>")
        words, bodies = "THOUGHT?" if is_free else "answer", []
        if thinking is Thinking.OVER:
            if self._must_call:
                raise ValueError("tool_choice requires a call, and the prompt has already begun the final answer")
            return [f"start: {words}"]
        if not self._must_call:
            bodies.append(f'{channel} "final" (" " {constrain} "json")? {message} {words}')
        for name, arguments in self._functions:
            recipient = f"to=functions.{name}"
            before, after = literal(f" {recipient}"), literal(f"commentary {recipient} ")
            header = f'({before} {channel} "commentary " | {channel} {after})'
            bodies.append(f'{header} {constrain}? "json" {message} {arguments}')
        # It may tell the user what it is about to do.
        preamble = f'({channel} "commentary" {message} THOUGHT? {next_message})?' if is_free and self._functions else ""
        thought = f"THOUGHT? {next_message}"
        start = thought if thinking is Thinking.OPEN else f'({channel} "analysis" {message} {thought})?'
        return [f"start: {start} {preamble} ({' | '.join(bodies)})"]

    def _calls(self) -> list[str]:
        kind, more = self._format.calls, "" if self._is_single else "({} call)*"
        if kind is Calls.MISTRAL:
            call_id = f"({self._mark('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/)?" if self._format.has_call_ids else ""
            each = [f"{literal(name)} {call_id} {self._mark('[ARGS]')} {rule}" for name, rule in self._functions]
            return [f"calls: call {more.format('')}", f"call: {self._mark('[TOOL_CALLS]')} ({' | '.join(each)})"]
        if kind is Calls.MISTRAL_LIST:
            start, separator = self._mark("[TOOL_CALLS]"), literal(", ")
            call = self._json_call("arguments", r'/, "id": "[a-zA-Z0-9]{9}"/?')
            return [f'calls: {start} " "? "[" call {more.format(separator)} "]"', f"call: {call}"]
        if kind is Calls.QWEN:
            call = f'{self._mark(CALL_OPENING)} "\\n" {self._json_call("arguments")} "\\n" {self._mark(CALL_CLOSING)}'
            return ["calls: call " + more.format(literal("\n")), f"call: {call}"]
        tag = f"{self._mark('<|python_tag|>')}?" if "<|python_tag|>" in self._format.marks else ""
        return [f"calls: {tag} {self._json_call('parameters')}"]

    def _json_call(self, key: str, ending: str = "") -> str:
        """The lexer takes the longest terminal and never goes back. So these are cut where those of JSON are, and an
        answer in JSON can begin as a call does."""

        def terminals(*texts: str) -> str:
            return " ".join(map(literal, texts))

        each = [f"{terminals(literal(name), ', ', literal(key), ': ')} {rule}" for name, rule in self._functions]
        return f'{terminals("{", literal("name"), ": ")} ({" | ".join(each)}) {ending} "}}"'

    def _mark(self, text: str) -> str:
        return f"<[{self._format.marks[text]}]>" if text in self._format.marks else literal(text)
