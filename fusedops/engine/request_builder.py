"""Turns what a caller passes into a Request, or into one that has already failed and says why."""

import functools
from array import array
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fusedops.engine import sequence as scheduled
from fusedops.engine.answer_rules import AnswerRules
from fusedops.engine.chat import Conversation, refuse_options
from fusedops.engine.constraints.masks import GrammarCompiler, GrammarMask
from fusedops.engine.defaults import Defaults
from fusedops.engine.params import SamplingParams
from fusedops.engine.replies.tools import Tools
from fusedops.engine.request import Request
from fusedops.engine.tokenizer import Tokenizer, TooLongError
from fusedops.models.loader.saving import Origin
from fusedops.models.prompts import refuse_unordered
from fusedops.models.runtime.sampling import Sampler
from fusedops.models.runtime.sampling_settings import Settings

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

    def prompt(
        self, prompt: Prompt, params: SamplingParams, *, is_chat: bool = False, continues_text: bool = True
    ) -> Request:
        """With `is_chat`, stop strings apply only to the answer's content."""
        try:
            ids = self.ids_of(prompt)
            return self.answers(ids, self.rules(params, is_chat=is_chat), continues_text=continues_text)[0]
        except ValueError as error:
            return Request.refused(str(error))

    def chat(self, conversation: Conversation, params: SamplingParams, template_options: Mapping[str, Any]) -> Request:
        try:
            tokenizer = self.tokenizer_for("a conversation")
            chat = tokenizer.template.checked(conversation, template_options)
            tools = Tools.described_by(chat.options.get("tools")) if tokenizer.reply_format.reads_calls else None
            continues_text = bool(template_options.get("continue_final_message"))
            ids, rules = tokenizer.encode_checked(chat), self.rules(params, is_chat=True, tools=tools)
            return self.answers(ids, rules, continues_text=continues_text)[0]
        except ValueError as error:
            return Request.refused(str(error))

    def rules(self, params: SamplingParams, *, is_chat: bool, tools: Tools | None = None) -> AnswerRules:
        """Raises ValueError, as do `answers`, `scoring` and `embedding`."""
        self.origin.require_head()
        return AnswerRules(params, self.defaults, self.tokenizer, self.eos_ids, self.vocab, is_chat, tools)

    def answers(self, ids: Sequence[int], rules: AnswerRules, *, continues_text: bool, count: int = 1) -> list[Request]:
        """Makes `count` requests with successive seeds. An answer that continues a text keeps its leading space."""
        prompt, params = self.checked(ids), rules.params
        if len(prompt) >= self.context:
            raise TooLongError(f"the prompt has {len(prompt)} tokens; the model takes 1 to {self.context - 1}")
        if len(prompt) > self.cache_tokens:
            raise TooLongError(self._too_large_for_cache(f"the prompt has {len(prompt)} tokens"))
        new_reply, is_read_each_step = rules.reading(prompt, continues_text=continues_text)
        grammar = rules.constraint and self.compiler.compiled(rules.constraint, rules.thinking_after(prompt))
        wanted_length = min(len(prompt) + params.max_tokens, self.context)
        max_length = min(wanted_length, self.cache_tokens + 1)
        # It may still end in time, so it gets its chance.
        too_large = self._too_large_for_cache(f"the answer had not ended at {max_length} tokens")

        def request(index: int) -> Request:
            tokens = prompt[:]
            mask = None if grammar is None else GrammarMask(grammar, self.compiler.eos_ids, tokens)
            return Request(
                scheduled.Sequence(tokens, max_length, prompt_length=len(tokens)),
                len(tokens),
                rules.sampler(tokens, index, mask),
                stop_ids=rules.stop_ids,
                new_reply=new_reply,
                is_read_each_step=is_read_each_step,
                constraint=mask,
                fault_in=None if rules.constraint is None else rules.constraint.fault_in,
                logprob_count=params.logprobs,
                prompt_logprob_count=params.prompt_logprobs,
                error_at_max_length=too_large if max_length < wanted_length else None,
            )

        return [request(index) for index in range(count)]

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
        tokens = self.checked(prompt, may_be_empty=True) or array("i", [self._start_of_text()])
        first_scored = len(tokens)
        tokens += self.checked(rest, may_be_empty=True)
        self._check_fits(tokens, len(tokens) - 1)
        sequence = scheduled.Sequence(tokens, len(tokens), prompt_length=len(tokens))
        sampler = Sampler(Settings(), 0, len(tokens), tokens, scores=True)
        return Request(sequence, len(tokens), sampler, prompt_logprob_count=1, first_scored=first_scored)

    def embedding(self, text: Prompt) -> Request:
        tokens = self.checked(self.ids_of(text))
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
            raise TooLongError(f"it has {len(tokens)} tokens, and {limit} holds {room}")

    def checked(self, ids: Any, *, may_be_empty: bool = False) -> "array[int]":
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
