"""Turns what a caller passes into a Request, or into one that has already failed and says why."""

import functools
from array import array
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fusedops.engine import sequence as scheduled
from fusedops.engine.chat import Conversation, refuse_options
from fusedops.engine.constraints import Constraint, GrammarCompiler, MinTokens
from fusedops.engine.defaults import Defaults
from fusedops.engine.grammars import grammar_of
from fusedops.engine.params import SamplingParams
from fusedops.engine.request import Request
from fusedops.engine.text import MOST_UNSETTLED, TextStream
from fusedops.engine.thinking import Thinking, thinking_after
from fusedops.engine.tokenizer import Tokenizer
from fusedops.models.loader.saving import Origin
from fusedops.models.prompts import refuse_unordered
from fusedops.models.runtime.sampling import Sampler
from fusedops.models.runtime.sampling_settings import Settings, fresh_seed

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
    origin: Origin

    @functools.cached_property
    def compiler(self) -> GrammarCompiler:
        return GrammarCompiler(self.tokenizer_for("a constraint"), self.eos_ids, self.vocab)

    def prompt(self, prompt: Prompt, params: SamplingParams, *, continues_text: bool = True) -> Request:
        """An answer that continues a text keeps its leading space. One that follows a chat template does not."""
        try:
            return self.answering(self.ids_of(prompt), params, continues_text=continues_text)
        except ValueError as error:
            return Request.refused(str(error))

    def chat(self, conversation: Conversation, params: SamplingParams, template_options: Mapping[str, Any]) -> Request:
        try:
            ids = self.tokenizer_for("a conversation").encode_chat(conversation, **template_options)
        except ValueError as error:
            return Request.refused(str(error))
        return self.prompt(ids, params, continues_text=bool(template_options.get("continue_final_message")))

    def answering(
        self, ids: Sequence[int], params: SamplingParams, *, continues_text: bool, grammar: str | None = None
    ) -> Request:
        """Raises ValueError, as do `scoring` and `embedding`. A `grammar` takes the place of the one in `params`."""
        self.origin.require_head()
        tokens, grammar = self._checked(ids), grammar or grammar_of(params)
        if len(tokens) >= self.context:
            raise ValueError(f"the prompt has {len(tokens)} tokens; the model takes 1 to {self.context - 1}")
        if len(tokens) > self.cache_tokens:
            raise ValueError(self._too_large_for_cache(f"the prompt has {len(tokens)} tokens"))
        # The checkpoint's stop strings could cut a constrained answer short.
        if stops := params.stop or (self.defaults.stops if grammar is None else ()):
            self.tokenizer_for("a stop string")
        for name in ("stop_token_ids", "logit_bias"):
            for token in getattr(params, name) or ():
                if not 0 <= token < self.vocab:
                    raise ValueError(f"{name} has {token}, which is out of range 0 to {self.vocab - 1}")

        thinking, new_text, constraint = Thinking.OVER, None, None
        if self.tokenizer is not None:
            # A grammar counts a leading space, so its answer keeps that too.
            continued = tokens[-MOST_UNSETTLED:] if continues_text or grammar is not None else ()
            new_text = functools.partial(TextStream, self.tokenizer.vocabulary, stops, continued, params.min_tokens)
            thinking = thinking_after(tokens, self.tokenizer.vocabulary)
        if grammar is not None:
            if params.ignore_eos or params.min_tokens:
                raise ValueError("a constraint decides where the answer ends, so it excludes ignore_eos and min_tokens")
            constraint = Constraint(self.compiler, grammar, thinking, tokens, len(tokens))
        stop_ids = {*params.stop_token_ids, *(() if params.ignore_eos else self.eos_ids)}
        settings = params._settings(self.defaults.settings)
        sampler = Sampler(
            settings,
            fresh_seed() if params.seed is None and settings.temperature else params.seed or 0,
            len(tokens),
            tokens,
            logprobs=params.logprobs is not None,
            scores=params.prompt_logprobs is not None,
            biases=params.logit_bias,
            mask=MinTokens(params.min_tokens, [t for t in stop_ids if t < self.vocab])
            if params.min_tokens
            else constraint,
        )
        wanted_length = min(len(tokens) + params.max_tokens, self.context)
        max_length = min(wanted_length, self.cache_tokens + 1)
        request = Request(
            scheduled.Sequence(tokens, max_length, prompt_length=len(tokens)),
            len(tokens),
            sampler,
            stop_ids=stop_ids,
            new_text=new_text,
            has_stop_strings=bool(stops),
            thinking=thinking,
            constraint=constraint,
            logprob_count=params.logprobs,
            prompt_logprob_count=params.prompt_logprobs,
        )
        if max_length < wanted_length:  # It may still end in time, so it gets its chance.
            request.error_at_max_length = self._too_large_for_cache(f"the answer had not ended at {max_length} tokens")
        return request

    def scoring(
        self, context: Prompt | Conversation, continuation: Prompt, template_options: Mapping[str, Any]
    ) -> Request:
        self.origin.require_head()
        prompt, rest = self._context_ids(context, template_options), continuation
        if isinstance(continuation, str):
            tokenizer = self.tokenizer_for("a string")
            # A tokenizer may spell a text otherwise at its start than after other text.
            whole = tokenizer.encode(context + continuation) if isinstance(context, str) else []
            follows = len(whole) > len(prompt) and whole[: len(prompt)] == prompt
            rest = whole[len(prompt) :] if follows else tokenizer.encode(continuation, add_special_tokens=False)
        tokens = self._checked(prompt, may_be_empty=True) or array("i", [self._start_of_text()])
        first_scored = len(tokens)
        tokens += self._checked(rest, may_be_empty=True)
        self._check_fits(tokens, len(tokens) - 1)
        sequence = scheduled.Sequence(tokens, len(tokens), prompt_length=len(tokens))
        sampler = Sampler(Settings(), 0, len(tokens), tokens, scores=True)
        return Request(sequence, len(tokens), sampler, prompt_logprob_count=1, first_scored=first_scored)

    def embedding(self, text: Prompt) -> Request:
        tokens = self._checked(self.ids_of(text))
        self._check_fits(tokens, len(tokens))
        sequence = scheduled.Sequence(tokens, len(tokens) + 1, prompt_length=len(tokens))
        return Request(sequence, len(tokens), Sampler(Settings(), embeds=True))

    def tokenizer_for(self, what: str) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError(f"{what} needs a tokenizer, and the model's folder has none")
        return self.tokenizer

    def ids_of(self, prompt: Prompt) -> Any:
        return self.tokenizer_for("a string").encode(prompt) if isinstance(prompt, str) else prompt

    def _context_ids(self, context: Any, template_options: Mapping[str, Any]) -> Any:
        if is_conversation(context):
            return self.tokenizer_for("a conversation").encode_chat(context, **template_options)
        refuse_options(template_options, "only a conversation goes through the chat template")
        return self.ids_of(context)

    def _start_of_text(self) -> int:
        """A model without a BOS was trained on documents that follow an EOS."""
        hf = self.tokenizer_for("an empty context").hf
        if (token := hf.eos_token_id if hf.bos_token_id is None else hf.bos_token_id) is None:
            raise ValueError("an empty context needs a BOS or an EOS token, and the tokenizer has neither")
        return token

    def _check_fits(self, tokens: Sequence[int], computed: int) -> None:
        if computed > (room := min(self.context, self.cache_tokens)):
            limit = "the model's context" if self.context <= self.cache_tokens else "the cache"
            raise ValueError(f"it has {len(tokens)} tokens, and {limit} holds {room}")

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

    def _too_large_for_cache(self, what: str) -> str:
        return f"{what}, and the cache holds {self.cache_tokens}; raise cache_tokens"
