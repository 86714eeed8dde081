"""Reads a text file as a stream of lines, as people really save it: with a BOM, any line ending, or blank lines."""

import contextlib
import io
import sys
from collections.abc import Iterator
from typing import IO, NamedTuple

from fusedops.engine.tokenizer import is_unicode

MAX_LINE_CHARACTERS = 1 << 24


class Line(NamedTuple):
    number: int  # In the file, from 1.
    text: str
    error: str | None = None


def read_lines(name: str) -> Iterator[Line]:
    """The lines that are not blank, stripped. `-` is standard input."""
    with contextlib.nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb") as data:
        # A byte that is not UTF-8 becomes a surrogate, so that it spoils only its own line.
        file = io.TextIOWrapper(data, encoding="utf-8-sig", errors="surrogateescape")
        try:
            yield from _lines_of(file)
        finally:
            file.detach()  # Otherwise it would close standard input.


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
