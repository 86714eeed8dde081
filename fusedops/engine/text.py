"""From token ids to text, a token at a time, up to the first stop string."""

import re
from collections.abc import Sequence
from typing import Any

_INCOMPLETE = "\ufffd"  # What the bytes of an unfinished character decode to.
_CONTEXT_TOKENS = 8  # Enough of the prompt for the decoder to know that the answer does not begin the text.


class TextStream:
    """`pieces` only grows, and never holds part of a character or of a stop string."""

    def __init__(self, tokenizer: Any, stops: Sequence[str], continued: Sequence[int] = ()) -> None:
        """`tokenizer` is one of the tokenizers library. With the prompt as `continued`, a leading space is kept."""
        self._tokenizer, self._stops = tokenizer, stops
        self._any_stop = re.compile("|".join(map(re.escape, stops))) if stops else None
        self._decoder = self._decoder_after(list(continued[-_CONTEXT_TOKENS:]))
        self._undecoded: list[int] = []  # The decoder waits for more after these.
        self._held = ""  # This may yet become a stop string.
        self.pieces: list[str] = []
        self.stopped = False

    def add(self, token: int) -> None:
        self._undecoded.append(token)
        try:
            text = self._decoder.step(self._tokenizer, token)
        except (
            Exception
        ):  # The library raises plain Exception if bytes that are not UTF-8 alter text that it has given.
            text, self._decoder = self._tokenizer.decode(self._undecoded), self._decoder_after(self._undecoded)
        if text is not None:
            self._undecoded.clear()
            self._release(text)

    def finish(self) -> None:
        """Gives up waiting for the rest of a character or of a stop string."""
        if not self.stopped:
            self._release(self._tokenizer.decode(self._undecoded).rstrip(_INCOMPLETE), is_last=True)

    def _decoder_after(self, context: list[int]) -> Any:
        """Given a context that ends inside a character, the decoder would repeat that context."""
        from tokenizers.decoders import DecodeStream

        is_whole = not self._tokenizer.decode(context).endswith(_INCOMPLETE)
        return DecodeStream(context if is_whole else [], skip_special_tokens=True)

    def _release(self, new_text: str, *, is_last: bool = False) -> None:
        text = self._held + new_text
        end = len(text)
        if self._any_stop is not None and (stop := self._any_stop.search(text)):
            end, self.stopped = stop.start(), True
        elif self._stops and not is_last:
            end = next((i for i in range(end) if any(stop.startswith(text[i:]) for stop in self._stops)), end)
        self._held = text[end:]
        if end:
            self.pieces.append(text[:end])
