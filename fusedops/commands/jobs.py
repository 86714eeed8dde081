"""A line of `fusedops batch`, and what a form of such lines has to say about it and its result."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from fusedops.commands.digests import digest_of
from fusedops.commands.lines import Line
from fusedops.engine.engine import Engine
from fusedops.engine.request import Request

Result = dict[str, Any]


class Job(NamedTuple):
    index: int  # type: ignore[assignment]  # Among the lines that are not blank.
    line_number: int
    line_digest: str
    fields: dict[str, Any]
    error: str | None


class Started(NamedTuple):
    requests: list[Request]  # At least one.
    result: Callable[[], Result]  # For when those have ended.


class Form(Protocol):
    """The form of a file's lines, which its results keep."""

    digest: str  # Of the model and the flags.

    def load(self) -> Engine: ...

    def start(self, engine: Engine, job: Job) -> Started: ...

    def first_fields(self, job: Job) -> tuple[Result, str]:
        """The fields that the job's result begins with, and the name of the one after them."""

    def check_earlier(self, result: Result, job: Job) -> None:
        """Raises ValueError if the result is not this job's. The message goes on from "its result"."""

    def has_failed(self, result: Result) -> bool: ...


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON value")


def parse_job(index: int, line: Line) -> Job:
    fields, error = {}, line.error
    try:
        if error is None:
            fields = json.loads(line.text, parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as cause:
        error = f"it is not valid JSON: {cause}"
    if not isinstance(fields, dict):
        fields, error = {}, "it must be a JSON object"
    return Job(index, line.number, digest_of(line.text), fields, error)


NOT_A_RESULT = "is not a line that `fusedops batch` wrote"


def check_id(theirs: Any, own: Any) -> None:
    if theirs != own:
        raise ValueError(f"has the id {theirs!r:.80}, and the input has {own!r:.80}")


def check_digests(theirs: str, job: Job, settings_digest: str) -> None:
    line_digest, _, their_settings = theirs.partition("-")
    if line_digest != job.line_digest:
        raise ValueError(f"answers another line than line {job.line_number} of the input")
    if their_settings != settings_digest:
        raise ValueError("came from another model or other flags")
