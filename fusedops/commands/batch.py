"""`fusedops batch`: one line of JSON out for each line in, in order, written as it goes."""

import argparse
import dataclasses
import itertools
import json
from pathlib import Path
from typing import Any, NamedTuple

from fusedops.commands.digests import digest_of
from fusedops.commands.feed import Feed, answered
from fusedops.commands.lines import Line, read_lines
from fusedops.commands.results import Results, Source
from fusedops.commands.session import Session, nth_params, say
from fusedops.commands.speed import Speedometer
from fusedops.engine.engine import Engine
from fusedops.engine.params import SamplingParams
from fusedops.engine.request import Request

_SAMPLING_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)}


class _Job(NamedTuple):
    index: int  # type: ignore[assignment]  # Among the lines that are not blank.
    source: Source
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
    return _Job(index, Source(fields.pop("id", index + 1), line.number, digest_of(line.text)), fields, error)


def _source_of(index: int, line: Line | None) -> Source | None:
    return line and _parse(index, line).source


def _request(session: Session, engine: Engine, job: _Job) -> Request:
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
        return engine.requests.prompt(prompt, params)  # Token ids.
    return session.request(engine, prompt if messages is None else messages, params)


def _count_lines(name: str) -> int:
    """A file with no readable line, such as one in UTF-16, is refused whole."""
    total, readable, first = 0, 0, None
    for line in read_lines(name):
        total, readable, first = total + 1, readable + (line.error is None), first or line
    if first is not None and not readable:
        raise ValueError(f"{name}, line {first.number}: {first.error}")
    return total


def _refuse_same_file(name: str, output: Path) -> None:
    source = Path("/dev/stdin" if name == "-" else name)
    if output.exists() and source.exists() and output.samefile(source):
        raise ValueError(f"{output} is the input; name another file for the output")


def run(args: argparse.Namespace) -> int:
    _refuse_same_file(args.input, Path(args.output))
    # A pipe can be read only once, so its progress has no total.
    total = _count_lines(args.input) if args.input != "-" and Path(args.input).is_file() else None
    with Results(Path(args.output), resume=args.resume) as results:
        feed = Feed.of_file(args.input)
        if feed.peek() is None:
            raise ValueError(f"{args.input} holds no lines")
        session = Session(args)
        settings = session.digest()
        for _ in results.earlier(lambda: _source_of(results.lines, feed.peek()), settings):
            next(feed)
        if feed.peek() is not None:
            _answer(session, feed, results, settings, total)
    if results.errors:
        say(f"{results.errors} of {results.lines} lines failed; {args.output} gives each one's error")
    return 1 if results.errors else 0


def _answer(session: Session, feed: Feed, results: Results, settings: str, total: int | None) -> None:
    from tqdm import tqdm

    engine = session.load(session.args.batch_size)
    speedometer, indices = Speedometer(engine), itertools.count(results.lines)

    def job_for(line: Line) -> tuple[Source, Request]:
        job = _parse(next(indices), line)
        return job.source, _request(session, engine, job)

    answers = answered(engine, feed, job_for)
    for source, request in tqdm(answers, initial=results.lines, total=total, unit="line"):
        speedometer.note_end(request)
        results.write(source, engine.completion(request), settings)
    speedometer.report()
