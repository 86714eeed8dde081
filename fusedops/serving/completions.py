"""`/v1/completions`, which continues a text without the chat template."""

from typing import Any

from fusedops.engine.params import SamplingParams
from fusedops.engine.request import Request
from fusedops.engine.request_builder import RequestBuilder
from fusedops.serving import logprobs
from fusedops.serving.bodies import CompletionBody
from fusedops.serving.calls import Call, Choice, GeneratingCall, Json, params_of_each_answer

_DEFAULT_MAX_TOKENS = 16  # OpenAI's.


def start(body: CompletionBody, builder: RequestBuilder, model: str) -> Call:
    params = SamplingParams(
        **body.sampling(),
        max_tokens=_DEFAULT_MAX_TOKENS if body.max_tokens is None else body.max_tokens,
        logprobs=body.logprobs,
        prompt_logprobs=body.logprobs if body.echo else None,
    )
    decode, choices = builder.tokenizer_for("a completion").vocabulary.decode, list[Choice]()
    for prompt in body.prompts:
        ids = builder.ids_of(prompt)
        requests = [
            builder.answering(ids, own, continues_text=True) for own in params_of_each_answer(params, body.n, builder)
        ]
        text = prompt if isinstance(prompt, str) else decode(ids)
        for request in requests:
            choices.append(_TextChoice(len(choices), request, builder, text, echoes=body.echo))
    return GeneratingCall(body, choices, model, "cmpl", "text_completion")


class _TextChoice(Choice):
    def __init__(self, index: int, request: Request, builder: RequestBuilder, prompt: str, *, echoes: bool) -> None:
        super().__init__(index, request, builder)
        self._echo = prompt if echoes else None  # Until it has been given.
        self._offset = 0 if echoes else len(prompt)

    def whole(self) -> Json:
        text, new_scores = self._take()
        scores: list[Any] = new_scores
        if self._echo is not None:
            text, self._echo = self._echo + text, None
            scores = [self.request.sequence.tokens[0], *self.request.prompt_logprobs, *scores]
        form = None
        if self.request.logprob_count is not None:
            form, self._offset = logprobs.of_completion(scores, self._offset, self._builder)
        return {"index": self.index, "text": text, "logprobs": form, "finish_reason": self.request.finish_reason}

    def delta(self) -> Json | None:
        if not self.request.answered and self.request.finish_reason is None:  # The prompt is still being read.
            return None
        choice = self.whole()
        return choice if choice["text"] or self.has_ended or (choice["logprobs"] or {}).get("tokens") else None
