"""`/v1/completions`, which continues a text without the chat template."""

from typing import Any

from fusedops.engine.request import Request
from fusedops.engine.request_builder import RequestBuilder
from fusedops.serving import limits, logprobs
from fusedops.serving.bodies import CompletionBody
from fusedops.serving.calls import Call, Choice, GeneratingCall, Json, moved_out, sampling_params

_DEFAULT_MAX_TOKENS = 16  # OpenAI's.


def start(body: CompletionBody, builder: RequestBuilder, model: str) -> Call:
    max_tokens = _DEFAULT_MAX_TOKENS if body.max_tokens is None else body.max_tokens
    scored = body.logprobs if body.echo else None
    params = sampling_params(body, builder, max_tokens=max_tokens, logprobs=body.logprobs, prompt_logprobs=scored)
    decode, rules = builder.tokenizer_for("a completion").vocabulary.decode, builder.rules(params, is_chat=False)
    choices, tokens = list[Choice](), 0
    for prompt in body.prompts:
        ids = builder.checked(builder.ids_of(prompt))
        tokens += len(ids) * body.n
        limits.check_body_limit(tokens, limits.MAX_PROMPT_TOKENS, "tokens of prompts, or more")
        if scored is not None:
            limits.check_body_limit(tokens * (1 + scored), limits.MAX_LOGPROBS_HELD, "log-probabilities, or more")
        requests = builder.answers(ids, rules, continues_text=True, count=body.n)
        text = prompt if isinstance(prompt, str) else decode(ids.tolist())
        for request in requests:
            choices.append(_TextChoice(len(choices), request, builder, text, echoes=body.echo))
    return GeneratingCall(body, choices, model, "cmpl", "text_completion")


class _TextChoice(Choice):
    def __init__(self, index: int, request: Request, builder: RequestBuilder, prompt: str, *, echoes: bool) -> None:
        super().__init__(index, request, builder)
        self._echo = prompt if echoes else None  # Until it has been given.
        self._offset, self._pieces = 0 if echoes else len(prompt), 0

    def held_positions(self) -> int:
        return super().held_positions() + (0 if self._echo is None else len(self.request.prompt_logprobs))

    def whole(self) -> Json:
        scores: list[Any] = self._take()
        pieces = self.request.pieces()[self._pieces :]
        text, self._pieces = "".join(pieces), self._pieces + len(pieces)
        if self._echo is not None:
            text, self._echo = self._echo + text, None
            scores = [self.request.sequence.tokens[0], *moved_out(self.request.prompt_logprobs, 0), *scores]
        form = None
        if self.request.logprob_count is not None:
            form, self._offset = logprobs.of_completion(scores, self._offset, self._builder)
        return {"index": self.index, "text": text, "logprobs": form, "finish_reason": self._finish_reason}

    def delta(self) -> Json | None:
        choice = self.whole()
        return choice if choice["text"] or self.has_ended or (choice["logprobs"] or {}).get("tokens") else None
