"""`fusedops batch`: one line of JSON out for each line in, in order, written as it goes."""

import argparse
import itertools
from collections.abc import Callable
from pathlib import Path

from fusedops.checkpoints.hub import require_models_extra
from fusedops.commands.feed import Feed, answered
from fusedops.commands.jobs import Form, Result, parse_job
from fusedops.commands.lines import Line, read_lines
from fusedops.commands.plain_form import PlainForm
from fusedops.commands.results import Results
from fusedops.commands.session import say
from fusedops.commands.speed import Speedometer
from fusedops.engine.request import Request

_MOST_UNCLEAR_LINES, _MOST_UNCLEAR_CHARACTERS = 1000, 1 << 24


def _is_openais(feed: Feed) -> bool:
    """The first line that has the fields of either form decides. If none is near, one that is not valid JSON may."""
    characters, is_hinted = 0, False
    for index in range(_MOST_UNCLEAR_LINES):
        if characters > _MOST_UNCLEAR_CHARACTERS or (line := feed.peek(index)) is None:
            break
        names = parse_job(index, line).fields.keys()
        if "body" in names or "prompt" in names or "messages" in names:
            return "body" in names
        characters, is_hinted = characters + len(line.text), is_hinted or '"custom_id"' in line.text
    return is_hinted


def _form_of(feed: Feed, args: argparse.Namespace) -> Form:
    if not _is_openais(feed):
        return PlainForm(args)
    require_models_extra()
    from fusedops.commands.openai_form import OpenAiForm  # It imports pydantic, which is in that extra.

    return OpenAiForm(args)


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
        form = _form_of(feed, args)
        for _ in results.earlier(form, lambda: (line := feed.peek()) and parse_job(results.lines, line)):
            next(feed)
        if feed.peek() is not None:
            _answer(form, feed, results, total)
    if results.errors:
        say(f"{results.errors} of {results.lines} lines failed; {args.output} gives each one's error")
    return 1 if results.errors else 0


def _answer(form: Form, feed: Feed, results: Results, total: int | None) -> None:
    from tqdm import tqdm

    engine = form.load()
    speedometer, indices = Speedometer(engine), itertools.count(results.lines)

    def job_for(line: Line) -> tuple[Callable[[], Result], list[Request]]:
        requests, result = form.start(engine, parse_job(next(indices), line))
        return result, requests

    for result, requests in tqdm(answered(engine, feed, job_for), initial=results.lines, total=total, unit="line"):
        for request in requests:
            speedometer.note_end(request)
        results.write(form, result())
    speedometer.report()
