"""From token ids to text, a token at a time, up to the first stop string."""

import functools
import os
import re
from collections.abc import Sequence
from typing import Any

THINKING_MARKS, TOOL_CALL_MARKS = ("<think>", "</think>"), ("<tool_call>", "</tool_call>")

_INCOMPLETE = "\ufffd"  # What the bytes of an unfinished character decode to.
_CHARACTER_TOKENS = 4  # A character has up to four bytes, and so spans up to four tokens.
MOST_UNSETTLED = 32  # After so many tokens that end inside a character, the text up to that one is given anyway.
_SURROGATE = re.compile("[\ud800-\udfff]")  # What Python makes of bytes that are not UTF-8.


def is_unicode(text: str) -> bool:
    return text.isascii() or not _SURROGATE.search(text)


class Vocabulary:
    """The text of ids, by a tokenizer of the tokenizers library."""

    def __init__(self, backend: Any) -> None:
        self.decode, self._token_of = backend.decode, backend.id_to_token
        added = backend.get_added_tokens_decoder().items()
        self.special = {i: token.content for i, token in added if token.special}
        # The tokens that divide a reply into its parts, by their text.
        self.marks = {token.content: i for i, token in added if token.content in THINKING_MARKS + TOOL_CALL_MARKS}
        # Other decoders join words in ways that depend on both neighbours.
        is_simple = type(backend.decoder).__name__ in ("ByteLevel", "Metaspace", "Fuse", "Sequence")
        self.whole_token = functools.cache(self._whole_token if is_simple else lambda _: None)

    def _whole_token(self, token: int) -> tuple[str, str] | None:
        """For a token of whole characters, its text at the start of a text and its text after another such token."""
        first = self.decode([token])
        is_whole = self.has_text(token) and _INCOMPLETE not in first
        return (first, self.decode([token, token])[len(first) :]) if is_whole else None

    def has_text(self, token: int) -> bool:
        """Answers leave special tokens out, and a model may have more ids than its tokenizer."""
        return token not in self.special and self._token_of(token) is not None


class _Detokenizer:
    """A token's text depends on the one before it, so each is decoded after a few others, whose text is then cut off.

    The library's own DecodeStream raises at bytes that are not UTF-8, and takes quadratic time over a run of them.
    """

    def __init__(self, vocabulary: Vocabulary, continued: Sequence[int]) -> None:
        self._vocabulary, self._decode, self._window, self._given = vocabulary, vocabulary.decode, list[int](), ""
        self._is_settled = False  # The window ends with a whole character, and all of its text has been given.
        self._start_after([token for token in continued[-MOST_UNSETTLED:] if vocabulary.has_text(token)])

    def add(self, token: int) -> str:
        """Returns the text that is now settled."""
        if self._is_settled and (known := self._vocabulary.whole_token(token)):
            self._window, (self._given, new) = [token], known
            return new
        if not self._vocabulary.has_text(token):
            return ""
        self._is_settled = False
        self._window.append(token)
        text = self._decode(self._window)
        is_whole = not text.endswith(_INCOMPLETE)
        if not is_whole and len(self._window) < MOST_UNSETTLED:
            return ""
        new = self._new_part(text if is_whole else text[:-1])
        self._start_after(self._window)
        self._given = self._given if is_whole else self._given[:-1]
        return new

    def rest(self) -> str:
        """What comes before a character that will never be finished."""
        return self._new_part(self._decode(self._window)).rstrip(_INCOMPLETE)

    def _new_part(self, text: str) -> str:
        """Bytes that are not UTF-8 can change the text before them, which has been given and cannot be taken back."""
        if text.startswith(self._given):
            return text[len(self._given) :]
        return text[len(os.path.commonprefix([self._given, text])) :]  # noqa: RUF071 (these are not paths)

    def _start_after(self, tokens: list[int]) -> None:
        """Keeps the fewest last tokens that begin with a whole character."""
        for count in range(1, _CHARACTER_TOKENS + 1):
            self._window = tokens[-count:]
            self._given = self._decode(self._window)
            self._is_settled = bool(self._window) and _INCOMPLETE not in self._given
            if not self._given.startswith(_INCOMPLETE):
                return


class TextStream:
    """`pieces` only grows, and never holds part of a character or of a stop string."""

    def __init__(
        self, vocabulary: Vocabulary, stops: Sequence[str], continued: Sequence[int] = (), min_tokens: int = 0
    ) -> None:
        """With the prompt as `continued`, the answer keeps its leading space. No stop string begins in the first
        `min_tokens` tokens."""
        self._min_tokens = min_tokens
        self._vocabulary, self._detokenizer = vocabulary, _Detokenizer(vocabulary, continued)
        # A special token has no text, but a stop string may name it. There it stands as a mark that no text can hold.
        joined = "\0".join(stops)
        special = vocabulary.special.items() if stops else ()
        named = [token for token, text in special if text in joined and text not in vocabulary.marks]
        # A reply is taken apart at its marks, so they have text even in a tokenizer that calls them special.
        self._shown = {token: text for text, token in vocabulary.marks.items() if token in vocabulary.special}
        self._marks = {token: chr(0xD800 + i // 1024) + chr(0xDC00 + i % 1024) for i, token in enumerate(named)}
        self._stops = {*stops, *map(self._with_marks, stops)}
        self._any_stop = re.compile("|".join(map(re.escape, sorted(self._stops)))) if stops else None
        self._held = ""  # This may yet become a stop string.
        self.pieces: list[str] = []
        self.token_count = 0
        self.stopped = self._is_finished = False

    def add(self, token: int) -> bool:
        """Returns whether the text has reached a stop string."""
        self.token_count += 1
        text = self._detokenizer.add(token) or self._shown.get(token)
        if self._stops and self.token_count > self._min_tokens:
            self._release(text or self._marks.get(token, ""))
        elif text:
            self.pieces.append(text)
        return self.stopped

    def finish(self) -> None:
        """Gives up waiting for the rest of a character or of a stop string."""
        if not (self.stopped or self._is_finished):
            self._release(self._detokenizer.rest(), is_last=True)
        self._is_finished = True

    def _with_marks(self, stop: str) -> str:
        for token in sorted(self._marks, key=lambda token: -len(self._vocabulary.special[token])):
            stop = stop.replace(self._vocabulary.special[token], self._marks[token])
        return stop

    def _release(self, new_text: str, *, is_last: bool = False) -> None:
        text = self._held + new_text
        end = len(text)
        if self._any_stop is not None and (stop := self._any_stop.search(text)):
            end, self.stopped = stop.start(), True
        elif self._stops and not is_last:
            end = next((i for i in range(end) if any(stop.startswith(text[i:]) for stop in self._stops)), end)
        self._held = text[end:]
        if piece := _SURROGATE.sub("", text[:end]) if self._marks else text[:end]:
            self.pieces.append(piece)
