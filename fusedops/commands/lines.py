"""Reads a text file as a stream of lines, as people really save it: with a BOM, any line ending, or blank lines."""

import contextlib
import io
import sys
from collections.abc import Iterator
from typing import IO, Any, NamedTuple, cast

from fusedops.engine.text import is_unicode

MAX_LINE_CHARACTERS = 1 << 24


class Line(NamedTuple):
    number: int  # In the file, from 1.
    text: str
    error: str | None = None


def read_lines(name: str) -> Iterator[Line]:
    """The lines that are not blank, stripped. `-` is standard input."""
    # A byte that is not UTF-8 becomes a surrogate, so that it spoils only its own line.
    decoding: dict[str, Any] = {"encoding": "utf-8-sig", "errors": "surrogateescape", "newline": None}
    if name == "-":
        cast(io.TextIOWrapper, sys.stdin).reconfigure(**decoding)
    with contextlib.nullcontext(sys.stdin) if name == "-" else open(name, **decoding) as file:
        yield from _lines_of(file)


def _lines_of(file: IO[str]) -> Iterator[Line]:
    for number, text in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
        if len(text) > MAX_LINE_CHARACTERS and not text.endswith("\n"):
            yield Line(number, "", f"it has more than {MAX_LINE_CHARACTERS} characters")
            while text and not text.endswith("\n"):
                text = file.readline(MAX_LINE_CHARACTERS)
        elif "\0" in text or not is_unicode(text):
            yield Line(number, "", "it is not UTF-8 text; save it as UTF-8")
        elif stripped := text.lstrip("\ufeff").strip():  # Files that were joined keep their BOMs.
            yield Line(number, stripped)
