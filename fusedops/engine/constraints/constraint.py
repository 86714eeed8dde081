"""What a reply must satisfy: the grammar's rules for its answer and its calls, and the check that it did."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from fusedops.engine.constraints import checks, schemas
from fusedops.engine.params import SamplingParams
from fusedops.engine.replies.reply import Reply
from fusedops.engine.replies.tools import Tools

MAX_TOOL_CHARACTERS = 4 * schemas.MAX_CHARACTERS  # Of all the schemas that calls are held to.


class Form(NamedTuple):
    """The form of one text, which is the answer or the arguments of a call."""

    rule: str  # The right side of a rule, in llguidance's dialect of Lark.
    fault_in: Callable[[str], str | None]
    may_begin_with_a_line_break: bool = False
    terminals: str = ""  # The definitions of those that the rule names.


@dataclass(frozen=True)
class Constraint:
    answer: Form | None  # None if the words are free.
    arguments: dict[str, Form]  # By the name of the function.
    tools: Tools | None

    def rules(self) -> list[str]:
        """They define `answer`, and `arguments0` and so on, around which a grammar puts the model's own marks."""
        own = [] if self.answer is None else [f"answer: {self.answer.rule}", self.answer.terminals]
        return own + [f"arguments{index}: {form.rule}" for index, form in enumerate(self.arguments.values())]

    def fault_in(self, reply: Reply) -> str | None:
        for call in reply.calls:
            if fault := self.arguments[call.name].fault_in(json.dumps(call.arguments)):
                return f"the call to {call.name} breaks its schema: {fault}"
        if reply.calls:
            return None
        if self.tools is not None and self.tools.is_required:
            return "the answer ended without the call that tool_choice requires"
        fault = self.answer and self.answer.fault_in(reply.content)
        return f"the answer breaks its constraint: {fault}" if fault else None


def constraint_of(params: SamplingParams, tools: Tools | None) -> Constraint | None:
    """None if the model is free. If anything is constrained, so are its calls."""
    answer = _answer_form(params)
    if answer is None and not (tools and (tools.is_required or tools.is_strict)):
        return None
    arguments, characters = {}, 0
    for name, schema in tools.schemas.items() if tools else ():
        arguments[name] = _json_form({"type": "object", **(schema or {"additionalProperties": False})})
        if (characters := characters + len(arguments[name].rule)) > MAX_TOOL_CHARACTERS:
            raise ValueError(f"tools: their schemas have more than {MAX_TOOL_CHARACTERS} characters")
    return Constraint(answer, arguments, tools)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _answer_form(params: SamplingParams) -> Form | None:
    if params.json_schema is not None:
        return _json_form(params.json_schema)
    if params.regex is not None:
        return _regex_form(params.regex)
    if (choices := params.choices) is None:
        return None
    schemas.check_length("choices", "|".join(choices), schemas.MAX_CHARACTERS)
    return Form(
        "CHOICE",
        lambda text: None if text in choices else "it is none of the choices",
        any(choice.startswith("\n") for choice in choices),
        f"CHOICE: {' | '.join(map(literal, choices))}",
    )


def _json_form(given: Any) -> Form:
    schema = schemas.read_schema(given)
    return Form(f"%json {schemas.for_llguidance(schema)}", functools.partial(checks.fault_in_json, schema=schema))


def _regex_form(pattern: str) -> Form:
    """`\\d` stands for the ASCII digits alone, as a program that reads the answer expects."""
    from llguidance import regex_to_lark

    schemas.check_length("regex", pattern, schemas.MAX_PATTERN_CHARACTERS)
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise ValueError("regex ends with a lone backslash")
    rule = f"/{regex_to_lark(pattern, 'd')}/" if pattern else '""'
    fault_in = functools.partial(checks.fault_in_match, pattern=pattern)
    return Form(rule, fault_in, checks.may_begin_with_a_line_break(pattern))
