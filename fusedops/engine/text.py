"""From token ids to text, a token at a time, up to the first stop string."""

import functools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fusedops.engine.stops import StopFilter, StopStrings

_INCOMPLETE = "\ufffd"  # What the bytes of an unfinished character decode to.
_CHARACTER_TOKENS = 4  # A character has up to four bytes, and so spans up to four tokens.
MOST_UNSETTLED = 32  # After so many tokens that end inside a character, the text up to that one is given anyway.
_SURROGATE = re.compile("[\ud800-\udfff]")  # What Python makes of bytes that are not UTF-8.


def is_unicode(text: str) -> bool:
    return text.isascii() or not _SURROGATE.search(text)


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """It finds the longest of the texts, and has it as its one group."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(texts, key=len, reverse=True))) or '(?!)'})")


class Vocabulary:
    """The text of ids, by a tokenizer of the tokenizers library."""

    def __init__(self, backend: Any, marks: Mapping[str, int] | None = None) -> None:
        """`marks` are the tokens that divide a reply into its parts, by their text."""
        self.decode, self._token_of = backend.decode, backend.id_to_token
        added = backend.get_added_tokens_decoder().items()
        self.special = {i: token.content for i, token in added if token.special}
        self.marks = {token: text for text, token in (marks or {}).items()}
        # Other decoders join words in ways that depend on both neighbours.
        is_simple = type(backend.decoder).__name__ in ("ByteLevel", "Metaspace", "Fuse", "Sequence")
        self.whole_token = functools.cache(self._whole_token if is_simple else lambda _: None)

    @functools.cached_property
    def _ids_by_name(self) -> dict[str, int]:
        return {text: token for token, text in (self.special | self.marks).items()}

    @functools.cached_property
    def any_name(self) -> re.Pattern[str]:
        return any_of(self._ids_by_name)

    def named_in(self, texts: Sequence[str]) -> set[int]:
        """The special tokens and marks that the texts spell."""
        return {self._ids_by_name[name] for text in texts for name in self.any_name.findall(text)}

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


class TextStops:
    """Stop strings for the whole of a text. The sequences of a call share this."""

    def __init__(self, vocabulary: Vocabulary, stops: Sequence[str]) -> None:
        # A special token has no text, but a stop string may name it. There it stands as a pair of surrogates.
        named = [token for token in vocabulary.named_in(stops) if token not in vocabulary.marks]
        self.stand_ins = {token: chr(0xD800 + i // 1024) + chr(0xDC00 + i % 1024) for i, token in enumerate(named)}
        by_name = {vocabulary.special[token]: stand_in for token, stand_in in self.stand_ins.items()}
        spelled = stops if not named else [vocabulary.any_name.sub(lambda m: by_name.get(m[0], m[0]), s) for s in stops]
        self.strings = StopStrings({*stops, *spelled})


class TextStream:
    """`pieces` only grows, and never holds part of a character or of a stop string."""

    def __init__(
        self, vocabulary: Vocabulary, stops: TextStops | None = None, continued: Sequence[int] = (), min_tokens: int = 0
    ) -> None:
        """With the prompt as `continued`, the answer keeps its leading space. No stop string begins in the first
        `min_tokens` tokens."""
        self._vocabulary, self._detokenizer = vocabulary, _Detokenizer(vocabulary, continued)
        self._min_tokens, self._stand_ins = min_tokens, stops.stand_ins if stops else {}
        self._filter = StopFilter(stops.strings) if stops else None
        self._length, self._is_finished = 0, False  # The length counts the text that is held back too.
        self.pieces: list[str] = []
        self.marks: list[tuple[int, str]] = []  # Where in the text each mark that came as a token begins.
        self.unstoppable = 0  # The characters of the first `min_tokens` tokens.
        self.token_count, self.stopped = 0, False

    def add(self, token: int) -> bool:
        """Returns whether the text has reached a stop string."""
        self.token_count += 1
        text = self._detokenizer.add(token)
        if (mark := self._vocabulary.marks.get(token)) is not None:
            text = text or mark  # A mark has text even in a tokenizer that calls it special.
            self.marks.append((self._length + len(text) - len(mark), mark))
        self._length += len(text)
        if self.token_count <= self._min_tokens:
            self.unstoppable = self._length
        elif self._filter is not None:
            text, self.stopped = self._filter.add(text or self._stand_ins.get(token, "")), self._filter.stopped
        self._append(text)
        return self.stopped

    def finish(self) -> None:
        """Gives up waiting for the rest of a character or of a stop string."""
        if not (self.stopped or self._is_finished):
            rest = self._detokenizer.rest()
            self._append(rest if self._filter is None else self._filter.add(rest) + self._filter.flush())
        self._is_finished = True

    def _append(self, text: str) -> None:
        if piece := _SURROGATE.sub("", text) if self._stand_ins else text:
            self.pieces.append(piece)
