"""Compiles a grammar first in a child process, which can be stopped.

A few kilobytes of patterns can take llguidance minutes and gigabytes to compile, and nothing interrupts it within a
process. The child runs this file as a script, so it imports neither fusedops nor torch, and starts in milliseconds.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import weakref

MAX_SECONDS, MAX_BYTES = 1.0, 256 << 20  # Of the processor's time, so a busy machine refuses no more than an idle one.


class _Child:
    def __init__(self) -> None:
        pipe, command = subprocess.PIPE, [sys.executable, "-I", "-S", __file__, *sys.path]
        self.parent = os.getpid()
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)
        weakref.finalize(self, _end, self._process, self.parent)
        if not self.compiles('start: "a"'):
            raise RuntimeError(f"the process that tries out grammars does not start: {' '.join(command[:4])}")

    @property
    def is_usable(self) -> bool:
        """A process that has forked leaves its children to the original."""
        return self.parent == os.getpid() and self._process.poll() is None

    def compiles(self, grammar: str) -> bool:
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(grammar), file=self._process.stdin, flush=True)
        return bool(self._process.stdout.readline())


def _end(process: "subprocess.Popen[str]", parent: int) -> None:
    if parent == os.getpid():
        with contextlib.suppress(BrokenPipeError), process:
            process.kill()


_idle: list[_Child] = []


def check_cost(grammar: str) -> None:
    """Raises ValueError if the grammar is too costly to compile. Its other faults show when it is compiled for real."""
    child = None
    with contextlib.suppress(IndexError):
        child = _idle.pop()
    if child is None or not child.is_usable:
        child = _Child()
    if not child.compiles(grammar):
        limits = f"{MAX_SECONDS:g} second or {MAX_BYTES >> 20} MiB"
        raise ValueError(f"the constraint cannot be compiled within {limits}; simplify its patterns")
    _idle.append(child)


def _compile_each_line() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole process group, and is for the parent.
    os.nice(5)  # Otherwise a costly grammar would take a core from the model, whose threads wait for each other.
    import resource

    from llguidance import LLMatcher, LLTokenizer

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":  # macOS does not enforce this limit.
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    tokens = LLTokenizer("byte")
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)  # Its signal ends the process.
        LLMatcher(tokens, json.loads(line), log_level=0).compute_bitmask()
        print(flush=True)


if __name__ == "__main__":
    sys.path[:] = sys.argv[1:]
    _compile_each_line()
