"""The reasoning that models such as Qwen3 write between two marks, before their answer."""

import enum
from collections.abc import Sequence

from fusedops.engine.text import THINKING_MARKS, Vocabulary

OPENING, CLOSING = THINKING_MARKS


class Thinking(enum.Enum):
    """Where an answer stands. A prompt leaves it in any of the three."""

    POSSIBLE = enum.auto()  # The model's first token may open it.
    OPEN = enum.auto()
    OVER = enum.auto()


def thinking_after(prompt: Sequence[int], vocabulary: Vocabulary) -> Thinking:
    """A chat template may open the thinking, or close it to switch it off. A special token starts the last turn."""
    if OPENING not in vocabulary.marks or CLOSING not in vocabulary.marks:
        return Thinking.OVER
    after_mark = {vocabulary.marks[OPENING]: Thinking.OPEN, vocabulary.marks[CLOSING]: Thinking.OVER}
    for token in reversed(prompt):
        if token in after_mark or token in vocabulary.special:
            return after_mark.get(token, Thinking.POSSIBLE)
    return Thinking.POSSIBLE


def answer_in(text: str, start: Thinking) -> str:
    """The text after the thinking, which is empty while that goes on."""
    if start is Thinking.OPEN or (start is Thinking.POSSIBLE and text.startswith(OPENING)):
        return text.partition(CLOSING)[2].lstrip("\n")
    return text
