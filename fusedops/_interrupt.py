"""Ctrl-C while the `fusedops` command is still importing torch, which takes a second or two.

That is before any of the command's own code runs, so the package imports this first.
In any other program it does nothing.
"""

import os
import signal
import sys
import threading
from pathlib import Path


def _is_the_command() -> bool:
    program = sys.argv[0] if sys.argv else ""
    # While `python -m NAME` imports its package, sys.argv lacks the name, which comes just before the other arguments.
    name = sys.orig_argv[-len(sys.argv)].removeprefix("-m") if program == "-m" else Path(program).name
    return name == "fusedops" and threading.current_thread() is threading.main_thread()


def _exit_quietly(*_: object) -> None:
    os._exit(130)


def raise_from_now_on() -> None:
    """For `main`, which can catch KeyboardInterrupt."""
    if signal.getsignal(signal.SIGINT) is _exit_quietly:
        signal.signal(signal.SIGINT, signal.default_int_handler)


if _is_the_command() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, _exit_quietly)
