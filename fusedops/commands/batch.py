"""`fusedops batch`: one line of JSON out for each line in, in order, written as it goes."""

import argparse
import collections
import dataclasses
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fusedops.commands.lines import Line, read_lines
from fusedops.commands.results import Results
from fusedops.commands.session import Session, nth_params, say
from fusedops.commands.speed import Speedometer
from fusedops.engine.llm import LLM
from fusedops.engine.params import SamplingParams
from fusedops.engine.request import Request

_SAMPLING_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)}


class _Job(NamedTuple):
    index: int  # type: ignore[assignment]  # Among the lines that are not blank.
    line_number: int
    id: Any
    fields: dict[str, Any]
    error: str | None


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON value")


def _parse(index: int, line: Line) -> _Job:
    """A line without an id gets its own number among the lines that are not blank."""
    fields, error = {}, line.error
    try:
        if error is None:
            fields = json.loads(line.text, parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as cause:
        error = f"it is not valid JSON: {cause}"
    if not isinstance(fields, dict):
        fields, error = {}, 'it must be a JSON object, such as {"prompt": "Hello"}'
    return _Job(index, line.number, fields.pop("id", index + 1), fields, error)


def _request(session: Session, llm: LLM, job: _Job) -> Request:
    fields = {name: value for name, value in job.fields.items() if value is not None}
    prompt, messages = fields.pop("prompt", None), fields.pop("messages", None)
    try:
        if job.error is not None:
            raise ValueError(job.error)
        if (prompt is None) == (messages is None):
            raise ValueError("it must have either prompt or messages")
        if unknown := fields.keys() - _SAMPLING_FIELDS:
            raise ValueError(f"unknown field {min(unknown)!r:.80}")
        if not isinstance(messages, list | None):
            raise ValueError(f"messages must be a list, got {messages!r:.80}")
        params = dataclasses.replace(nth_params(session.params, job.index), **fields)
    except ValueError as error:
        return Request.refused(str(error))
    if messages is None and not isinstance(prompt, str):
        return llm._intake.prompt(prompt, params)  # Token ids.
    return session.request(llm, prompt if messages is None else messages, params)


def _count_lines(name: str) -> int:
    """A file with no readable line, such as one in UTF-16, is refused whole."""
    total, readable, first = 0, 0, None
    for line in read_lines(name):
        total, readable, first = total + 1, readable + (line.error is None), first or line
    if first is not None and not readable:
        raise ValueError(f"{name}, line {first.number}: {first.error}")
    return total


def run(args: argparse.Namespace) -> int:
    from tqdm import tqdm

    # A pipe can be read only once, so its progress has no total.
    total = _count_lines(args.input) if args.input != "-" and Path(args.input).is_file() else None
    jobs = (_parse(index, line) for index, line in enumerate(read_lines(args.input)))
    with Results(Path(args.output), resume=args.resume) as results:
        results.skip_finished(job.id for job in jobs)
        if (first := next(jobs, None)) is None:
            if results.lines == 0:
                raise ValueError(f"{args.input} holds no lines")
        else:
            session = Session(args)
            llm = session.load(args.batch_size)
            speedometer, running = Speedometer(llm), collections.deque[tuple[Any, int]]()

            def requests() -> Iterator[Request]:
                for job in itertools.chain([first], jobs):
                    running.append((job.id, job.line_number))
                    yield _request(session, llm, job)

            for request in tqdm(llm._in_order(requests()), initial=results.lines, total=total, unit="line"):
                speedometer.note_end(request)
                (job_id, line_number), completion = running.popleft(), llm._completion(request)
                error = completion.error and f"line {line_number}: {completion.error}"
                results.write({"id": job_id, **vars(completion), "error": error})
            speedometer.report()
    if results.errors:
        say(f"{results.errors} of {results.lines} lines failed; {args.output} gives each one's error")
    return 1 if results.errors else 0
