"""Feeds the lines of a file or a pipe to the engine, and pairs each with its answer."""

import collections
import contextlib
import itertools
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from fusedops.commands.lines import Line, read_lines
from fusedops.engine.engine import Engine
from fusedops.engine.request import Request

Job = TypeVar("Job")

_MOST_HELD_CHARACTERS = 1 << 24  # Of the lines that wait for an earlier one's answer.
_PAUSE_SECONDS = 0.02  # A pipe that gives no line for this long has paused, and is not waited for until it gives one.


class Feed(Iterator[Line]):
    """The lines of an input. A pipe is read by a thread, so that answers need not wait for its next line."""

    def __init__(self, lines: Iterator[Line], *, may_pause: bool = False) -> None:
        self._lines, self._may_pause, self._has_paused = lines, may_pause, False
        self._arriving: queue.Queue[Line | BaseException | None] = queue.Queue(2)
        self._ahead: list[Line | BaseException | None] = []  # The next lines, once they are here. None is the end.
        if may_pause:
            threading.Thread(target=self._read, daemon=True).start()

    @classmethod
    def of_file(cls, name: str) -> "Feed":
        return cls(read_lines(name), may_pause=name == "-" or not Path(name).is_file())

    def is_ready(self) -> bool:
        """Whether the next line, or the end, can be had without waiting."""
        if self._may_pause and not self._ahead:
            with contextlib.suppress(queue.Empty):
                self._ahead.append(self._arriving.get(not self._has_paused, _PAUSE_SECONDS))
            self._has_paused = not self._ahead
        return bool(self._ahead) or not self._may_pause

    def peek(self, index: int = 0) -> Line | None:
        """Waits for the next line, or for the one after the last that was peeked at, and leaves it to be taken."""
        if len(self._ahead) == index:
            self._ahead.append(self._arriving.get() if self._may_pause else next(self._lines, None))
        if isinstance(line := self._ahead[index], BaseException):
            raise line
        return line

    def __next__(self) -> Line:
        if (line := self.peek()) is None:
            raise StopIteration
        self._ahead, self._has_paused = self._ahead[1:], False
        return line

    def _read(self) -> None:
        try:
            for line in itertools.chain(self._lines, [None]):
                self._arriving.put(line)
        except BaseException as error:
            self._arriving.put(error)


def answered(
    engine: Engine, feed: Feed, job_for: Callable[[Line], tuple[Job, list[Request]]], taken: Iterable[Line] = ()
) -> Iterator[tuple[Job, list[Request]]]:
    """Yields each line's job and its ended requests, in order. Each has at least one.

    Lines that were already `taken` come first.
    """
    waiting, held = collections.deque[tuple[Job, list[Request], int]](), 0
    unstarted = collections.deque[Request]()

    def requests() -> Iterator[Request]:
        nonlocal held
        for line in itertools.chain(taken, feed):
            job, own = job_for(line)
            waiting.append((job, own, len(line.text)))
            held += len(line.text)
            unstarted.extend(own)
            while unstarted:
                yield unstarted.popleft()

    def may_read_ahead() -> bool:
        return bool(unstarted) or (held < _MOST_HELD_CHARACTERS and feed.is_ready())

    for request in engine.in_order(requests(), may_read_ahead):
        job, own, size = waiting[0]
        if request is own[-1]:
            waiting.popleft()
            held -= size
            yield job, own
