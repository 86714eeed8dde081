"""Turns what a caller passes into a Request, or into one that has already failed and says why."""

import functools
from array import array
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fusedops.engine import scheduler
from fusedops.engine.chat import Conversation
from fusedops.engine.defaults import Defaults
from fusedops.engine.params import SamplingParams
from fusedops.engine.request import Request
from fusedops.engine.text import TextStream
from fusedops.engine.tokenizer import Tokenizer
from fusedops.models.prompts import refuse_unordered
from fusedops.models.sampling_settings import fresh_seed

Prompt = str | Sequence[int]


def is_conversation(given: Any) -> bool:
    return isinstance(given, Sequence) and len(given) > 0 and isinstance(given[0], Mapping)


@dataclass(frozen=True)
class RequestBuilder:
    tokenizer: Tokenizer | None
    defaults: Defaults
    eos_ids: Collection[int]
    vocab: int
    context: int
    cache_tokens: int

    def prompt(self, prompt: Prompt, params: SamplingParams, *, continues_text: bool = True) -> Request:
        """An answer that continues a text keeps its leading space. One that follows a chat template does not."""
        return self._request(lambda: self._ids_of(prompt), params, continues_text=continues_text)

    def chat(self, conversation: Conversation, params: SamplingParams, template_options: Mapping[str, Any]) -> Request:
        def encode() -> list[int]:
            return self.tokenizer_for("a conversation").encode_chat(conversation, **template_options)

        return self._request(encode, params, continues_text=bool(template_options.get("continue_final_message")))

    def scoring(self, context: Prompt, continuation: Prompt) -> Request:
        """Raises ValueError, since a score has no room for an error."""
        prompt, rest = self._ids_of(context), continuation
        if isinstance(continuation, str):
            tokenizer = self.tokenizer_for("a string")
            # A tokenizer may spell a text otherwise at its start than after other text.
            whole = tokenizer.encode(context + continuation) if isinstance(context, str) else []
            follows = len(whole) > len(prompt) and whole[: len(prompt)] == prompt
            rest = whole[len(prompt) :] if follows else tokenizer.encode(continuation, add_special_tokens=False)
        tokens = self._checked(prompt)
        prompt_length = len(tokens)
        tokens += self._checked(rest, may_be_empty=True)
        if len(tokens) - 1 > min(self.context, self.cache_tokens):
            limit = "the model's context" if self.context <= self.cache_tokens else "the cache"
            raise ValueError(f"it has {len(tokens)} tokens, and {limit} holds {min(self.context, self.cache_tokens)}")
        sequence = scheduler.Sequence(tokens, len(tokens), prompt_length - 1, len(tokens))
        request = Request(sequence, prompt_length, logprob_count=1, scores=True)
        if len(tokens) == prompt_length:
            request.finish("length")
        return request

    def tokenizer_for(self, what: str) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError(f"{what} needs a tokenizer, and the model's folder has none")
        return self.tokenizer

    def _ids_of(self, prompt: Prompt) -> Any:
        return self.tokenizer_for("a string").encode(prompt) if isinstance(prompt, str) else prompt

    def _checked(self, ids: Any, *, may_be_empty: bool = False) -> "array[int]":
        try:
            refuse_unordered("it", ids)
            tokens = array("i", ids.tolist() if hasattr(ids, "tolist") else ids)
        except (TypeError, OverflowError) as error:
            raise ValueError(f"a prompt must be a string or a list of integer token ids: {error}") from error
        if not tokens and not may_be_empty:
            raise ValueError("the prompt is empty")
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.vocab:
                raise ValueError(f"token id {token} is out of range 0 to {self.vocab - 1}")
        return tokens

    def _request(self, encode: Callable[[], Any], params: SamplingParams, *, continues_text: bool) -> Request:
        try:
            tokens = self._checked(encode())
            if len(tokens) >= self.context:
                raise ValueError(f"the prompt has {len(tokens)} tokens; the model takes 1 to {self.context - 1}")
            if len(tokens) > self.cache_tokens:
                raise ValueError(self._too_large_for_cache(f"the prompt has {len(tokens)} tokens"))
            if stops := params.stop or self.defaults.stops:
                self.tokenizer_for("a stop string")
            for token in params.stop_token_ids:
                if not 0 <= token < self.vocab:
                    raise ValueError(f"stop_token_ids has {token}, which is out of range 0 to {self.vocab - 1}")
        except ValueError as error:
            return Request.refused(str(error))

        settings, new_text = params._settings(self.defaults.settings), None
        if self.tokenizer is not None:
            new_text = functools.partial(
                TextStream, self.tokenizer.vocabulary, stops, tokens[:] if continues_text else ()
            )
        wanted_length = min(len(tokens) + params.max_tokens, self.context)
        max_length = min(wanted_length, self.cache_tokens + 1)
        request = Request(
            scheduler.Sequence(tokens, max_length, len(tokens) - 1, len(tokens)),
            len(tokens),
            settings,
            fresh_seed() if params.seed is None and settings.temperature else params.seed or 0,
            stop_ids={*params.stop_token_ids, *(() if params.ignore_eos else self.eos_ids)},
            new_text=new_text,
            has_stop_strings=bool(stops),
            logprob_count=params.logprobs,
        )
        if max_length < wanted_length:  # It may still end in time, so it gets its chance.
            request.error_at_max_length = self._too_large_for_cache(f"the answer had not ended at {max_length} tokens")
        if params.max_tokens == 0:
            request.finish("length")
        return request

    def _too_large_for_cache(self, what: str) -> str:
        return f"{what}, and the cache holds {self.cache_tokens}; raise cache_tokens"
