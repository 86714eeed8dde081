"""Finds the first stop string in a text that comes in pieces."""

import bisect
from collections.abc import Iterable


class StopStrings:
    """Sorted strings, which the sequences of a call share. A regex of long ones would take seconds to compile."""

    def __init__(self, strings: Iterable[str]) -> None:
        self._sorted: list[str] = []
        for string in sorted(strings):
            # A string that begins with another one can never be the first to appear.
            if not (self._sorted and string.startswith(self._sorted[-1])):
                self._sorted.append(string)
        self._all, self._first_characters = tuple(self._sorted), {string[0] for string in self._sorted}

    def __bool__(self) -> bool:
        return bool(self._sorted)

    def first_in(self, text: str, searched: int) -> int | None:
        """Where the first one begins. None of them ends within the first `searched` characters."""
        if not any(text.endswith(self._all, 0, end) for end in range(searched + 1, len(text) + 1)):
            return None
        return min(start for start in map(text.find, self._all) if start >= 0)

    def unfinished_in(self, text: str) -> int:
        """Where the longest ending of the text begins that may still become one of them."""
        for start, character in enumerate(text):
            if character in self._first_characters:
                index = bisect.bisect_left(self._sorted, ending := text[start:])
                if index < len(self._sorted) and self._sorted[index].startswith(ending):
                    return start
        return len(text)


class StopFilter:
    """Lets text through up to the first stop string, and holds back what may become one."""

    def __init__(self, stops: StopStrings) -> None:
        self._stops, self.held, self.stopped = stops, "", False

    def add(self, new_text: str) -> str:
        text = self.held + new_text
        if (end := self._stops.first_in(text, len(self.held))) is not None:
            self.held, self.stopped = "", True
            return text[:end]
        end = self._stops.unfinished_in(text)
        self.held = text[end:]
        return text[:end]

    def flush(self) -> str:
        held, self.held = self.held, ""
        return held
