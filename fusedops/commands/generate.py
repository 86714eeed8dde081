"""`fusedops generate`. Answers go to standard output, and everything else to standard error."""

import argparse
import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Sequence

from fusedops.commands.feed import Feed, answered
from fusedops.commands.lines import Line
from fusedops.commands.session import Session, nth_params, say
from fusedops.commands.speed import Speedometer
from fusedops.engine.assembly import MAX_BATCH
from fusedops.engine.engine import Engine
from fusedops.engine.request import Request

_DEFAULT_PROMPT = "In two sentences, why is the sky blue?"
_CHAT_CONTEXT = 32768  # At most, since an accelerator commits a cache's memory up front.


def run(args: argparse.Namespace) -> int:
    if args.think and args.raw:
        raise ValueError("--think needs the chat template, which --raw leaves out")
    if args.prompts_file is not None:
        return _answer_file(args)
    session, texts = Session(args, may_substitute=True), args.prompt or [_DEFAULT_PROMPT]
    if args.chat:
        return _chat(session)
    if len(texts) == 1:
        return _answer_one(session, texts[0])
    batch = min(len(texts), args.batch_size, MAX_BATCH)
    engine = session.load(batch, _tokens_needed(session, texts) * batch)
    return _answer_all(session, engine, Feed(Line(number, text) for number, text in enumerate(texts, 1)))


def _answer_file(args: argparse.Namespace) -> int:
    """A file may be of any length, so its prompts are checked as they come."""
    feed = Feed.of_file(args.prompts_file)
    if (first := next(feed, None)) is None:
        raise ValueError(f"{args.prompts_file} holds no prompts")
    if first.error is not None:
        raise ValueError(f"{args.prompts_file}, line {first.number}: {first.error}")
    session = Session(args, may_substitute=True)
    if feed.is_ready() and feed.peek() is None:
        return _answer_one(session, first.text)
    return _answer_all(session, session.load(min(args.batch_size, MAX_BATCH)), feed, [first])


def _answer_one(session: Session, text: str) -> int:
    engine = session.load(1, _tokens_needed(session, [text]))
    _stream(engine, session.request(engine, text, session.params))
    return 0


def _tokens_needed(session: Session, texts: list[str]) -> int:
    """For the longest of the prompts and its answer. Refuses a prompt that does not fit the model."""
    lengths = [len(session.encode(text)) for text in texts]
    for number, length in enumerate(lengths, 1):
        if not 0 < length < session.context:
            raise ValueError(f"prompt {number} has {length} tokens; the model takes 1 to {session.context - 1}")
    return min(max(lengths) + session.params.max_tokens, session.context)


def _stream(engine: Engine, request: Request) -> None:
    """Prints the answer as it comes, and then the speed."""
    speedometer = Speedometer(engine)
    with contextlib.closing(engine.pieces(request)) as stream:
        for piece in stream:
            print(piece, end="", flush=True)
    print(flush=True)
    speedometer.note_end(request)
    speedometer.report()


def _answer_all(session: Session, engine: Engine, feed: Feed, taken: Sequence[Line] = ()) -> int:
    """A prompt that fails gets a line on standard error, and the others are still answered."""
    speedometer, indices, status = Speedometer(engine), itertools.count(), 0

    def job_for(line: Line) -> tuple[str, list[Request]]:
        params = nth_params(session.params, next(indices))
        if line.error is not None:
            return line.text, [Request.refused(f"line {line.number}: {line.error}")]
        return line.text, [session.request(engine, line.text, params)]

    for number, (text, (request,)) in enumerate(answered(engine, feed, job_for, taken), 1):
        speedometer.note_end(request)
        if request.error is None:
            print(f"> {text}\n{engine.completion(request).text}\n", flush=True)
        else:
            say(f"error: prompt {number}: {request.error}")
            status = 1
    speedometer.report()
    return status


def _chat(session: Session) -> int:
    if not session.is_templated:
        raise ValueError("--chat needs a chat template, but the model has none or --raw was given")
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives input() line editing and history)

    context = min(session.context, _CHAT_CONTEXT)
    engine = session.load(1, context)
    messages: list[dict[str, str]] = []
    while True:
        try:
            line = input(">>> " if sys.stdin.isatty() else "").lstrip("\ufeff").strip()
        except EOFError:
            return 0
        if line == "/exit":
            return 0
        if line == "/reset":
            messages = []
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                prompt = session.encode_chat(asked)
            except ValueError as error:
                print(f"[{error}; /reset starts over]", file=sys.stderr)
                continue
            if (room := context - len(prompt)) < 1:
                print(f"[that would pass the {context}-token context; /reset starts over]", file=sys.stderr)
                continue
            params = dataclasses.replace(session.params, max_tokens=min(session.params.max_tokens, room))
            request = engine.requests.prompt(prompt, params, is_chat=True, continues_text=False)
            try:
                _stream(engine, request)
                messages = [*asked, {"role": "assistant", "content": request.reply().answer}]
            except KeyboardInterrupt:
                print("\n[interrupted; this turn is forgotten]", file=sys.stderr)
