"""What became of each part of a model, as `fusedops.explain` prints it."""

from collections import Counter
from typing import NamedTuple


class Outcome(NamedTuple):
    """A place that resembles a pattern, with the op that now serves it, or else why none does."""

    pattern: str
    fused: bool
    detail: str
    place: str


def format_outcomes(outcomes: list[Outcome], headings: tuple[str, str] = ("Fused", "Left")) -> str:
    lines = []
    for fused, heading, link in zip((True, False), headings, (" -> ", ", because "), strict=True):
        counts = Counter((o.pattern + link + o.detail, o.place) for o in outcomes if o.fused == fused)
        lines.append(f"{heading}:" if counts else f"{heading}: nothing")
        lines += [f"{count:5} x {what}" + (f" ({place})" if place else "") for (what, place), count in counts.items()]
    return "\n".join(lines)
