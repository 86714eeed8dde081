"""The line that reports how fast the prompts were answered."""

import sys

from fusedops.engine.engine import Engine
from fusedops.engine.loop import StepReport
from fusedops.engine.request import Request


class Speedometer:
    """Counts from when it is made. A step with any prompt tokens counts as prefill."""

    def __init__(self, engine: Engine) -> None:
        self._model, engine.loop.on_step = engine.model, self._note_step
        self._prompt_tokens = self._cached_tokens = self._decoded_tokens = 0
        self._timed_tokens = self._read_bytes = 0  # Of the decode steps.
        self._prefill_seconds = self._decode_seconds = 0.0
        self._hit_limit = False

    def _note_step(self, step: StepReport) -> None:
        self._decoded_tokens += step.decoded_tokens
        if step.prompt_tokens:
            self._prompt_tokens += step.prompt_tokens
            self._prefill_seconds += step.seconds
        elif step.decoded_tokens:
            self._timed_tokens += step.decoded_tokens
            self._read_bytes += self._model.bytes_per_step(step.lengths)
            self._decode_seconds += step.seconds

    def note_end(self, request: Request) -> None:
        self._cached_tokens += request.sequence.cached_tokens or 0
        self._hit_limit |= request.finish_reason == "length"

    def report(self) -> None:
        if not self._prompt_tokens:
            return
        cached = f" after {self._cached_tokens} cached" if self._cached_tokens else ""
        parts = [
            f"prefill: {self._prompt_tokens} tokens{cached}, {self._prompt_tokens / self._prefill_seconds:.0f} tokens/s"
        ]
        if self._timed_tokens:
            speed, bandwidth = (count / self._decode_seconds for count in (self._timed_tokens, self._read_bytes))
            parts.append(f"decode: {self._decoded_tokens} tokens, {speed:.1f} tokens/s, {bandwidth / 1e9:.1f} GB/s")
        if self._hit_limit:
            parts.append("stopped at the token limit")
        print(f"[{' | '.join(parts)}]", file=sys.stderr)
