"""`fusedops generate`. Answers go to standard output, and everything else to standard error."""

import argparse
import collections
import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Iterator

from fusedops.commands.lines import read_lines
from fusedops.commands.session import Session, nth_params, say
from fusedops.commands.speed import Speedometer
from fusedops.engine.assembly import MAX_BATCH
from fusedops.engine.llm import LLM
from fusedops.engine.request import Request

_DEFAULT_PROMPT = "In two sentences, why is the sky blue?"
_CHAT_CONTEXT = 32768  # At most, since an accelerator commits a cache's memory up front.


def run(args: argparse.Namespace) -> int:
    texts = iter(args.prompt or [_DEFAULT_PROMPT]) if args.prompts_file is None else _read_prompts(args.prompts_file)
    first_two = list(itertools.islice(texts, 2))
    if not first_two:
        raise ValueError(f"{args.prompts_file} holds no prompts")
    session = Session(args)
    if args.chat:
        return _chat(session)
    if len(first_two) == 1:
        llm = session.load(1, _tokens_needed(session, first_two))
        _stream(llm, session.request(llm, first_two[0], session.params))
        return 0
    # A file may be of any length, so its prompts are checked as they come.
    needed = (
        None if args.prompt is None else _tokens_needed(session, args.prompt) * min(len(args.prompt), args.batch_size)
    )
    return _answer_all(
        session, session.load(min(args.batch_size, MAX_BATCH), needed), itertools.chain(first_two, texts)
    )


def _read_prompts(name: str) -> Iterator[str]:
    for line in read_lines(name):
        if line.error is not None:
            raise ValueError(f"{name}, line {line.number}: {line.error}")
        yield line.text


def _tokens_needed(session: Session, texts: list[str]) -> int:
    """For the longest of the prompts and its answer. Refuses a prompt that does not fit the model."""
    lengths = [len(session.encode(text)) for text in texts]
    for number, length in enumerate(lengths, 1):
        if not 0 < length < session.context:
            raise ValueError(f"prompt {number} has {length} tokens; the model takes 1 to {session.context - 1}")
    return min(max(lengths) + session.params.max_tokens, session.context)


def _stream(llm: LLM, request: Request) -> str:
    """Prints the answer as it comes, and then the speed."""
    speedometer, pieces = Speedometer(llm), []
    with contextlib.closing(llm._pieces(request)) as stream:
        for piece in stream:
            print(piece, end="", flush=True)
            pieces.append(piece)
    print(flush=True)
    speedometer.note_end(request)
    speedometer.report()
    return "".join(pieces)


def _answer_all(session: Session, llm: LLM, texts: Iterator[str]) -> int:
    """A prompt that fails gets a line on standard error, and the others are still answered."""
    speedometer, asked, status = Speedometer(llm), collections.deque[str](), 0

    def requests() -> Iterator[Request]:
        for index, text in enumerate(texts):
            asked.append(text)
            yield session.request(llm, text, nth_params(session.params, index))

    for number, request in enumerate(llm._in_order(requests()), 1):
        speedometer.note_end(request)
        text = asked.popleft()
        if request.error is None:
            print(f"> {text}\n{llm._completion(request).text}\n", flush=True)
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
    llm = session.load(1, context)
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
            request = llm._intake.prompt(prompt, params, continues_text=False)
            try:
                messages = [*asked, {"role": "assistant", "content": _stream(llm, request)}]
            except KeyboardInterrupt:
                print("\n[interrupted; this turn is forgotten]", file=sys.stderr)
