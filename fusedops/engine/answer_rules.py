"""What a request's settings come to for one model. All the answers of a call share this, however large it is."""

import dataclasses
import functools
from array import array
from collections.abc import Callable, Collection

from fusedops.engine.constraints.constraint import constraint_of
from fusedops.engine.constraints.masks import GrammarMask, MinTokens
from fusedops.engine.defaults import Defaults
from fusedops.engine.params import SamplingParams
from fusedops.engine.replies.formats import Thinking
from fusedops.engine.replies.reply import Reply, ReplyRules, syntax_after
from fusedops.engine.replies.tools import Tools
from fusedops.engine.stops import StopStrings
from fusedops.engine.text import MOST_UNSETTLED, TextStops, TextStream
from fusedops.engine.tokenizer import Tokenizer
from fusedops.models.runtime.sampling import Sampler
from fusedops.models.runtime.sampling_settings import fresh_seed


class AnswerRules:
    def __init__(
        self, params: SamplingParams, defaults: Defaults, tokenizer: Tokenizer | None, eos_ids: Collection[int],
        vocab: int, is_chat: bool, tools: Tools | None,
    ) -> None:  # fmt: skip
        for name in ("stop_token_ids", "logit_bias"):
            for token in getattr(params, name) or ():
                if not 0 <= token < vocab:
                    raise ValueError(f"{name} has {token}, which is out of range 0 to {vocab - 1}")
        self.params, self._tokenizer, self._is_chat, self._tools = params, tokenizer, is_chat, tools
        self.constraint = constraint_of(params, tools)
        if self.constraint is not None and (params.ignore_eos or params.min_tokens):
            raise ValueError("a constraint decides where the answer ends, so it excludes ignore_eos and min_tokens")
        # The checkpoint's stop strings could cut a constrained answer short.
        self._stops = params.stop or (defaults.stops if self.constraint is None else ())
        if tokenizer is None and (self._stops or self.constraint):
            what = "a stop string" if self._stops else "a constraint"
            raise ValueError(f"{what} needs a tokenizer, and the model's folder has none")
        self.stop_ids = frozenset({*params.stop_token_ids, *(() if params.ignore_eos else eos_ids)})
        self._min_tokens = MinTokens(params.min_tokens, self.stop_ids, vocab) if params.min_tokens else None
        self._settings = params._settings(defaults.settings)

    def sampler(self, tokens: "array[int]", index: int, mask: GrammarMask | None) -> Sampler:
        """Makes the sampler for a prompt's answer number `index`, which is added to the seed."""
        params = self.params
        is_drawn = params.seed is None and self._settings.temperature
        return Sampler(
            self._settings,
            fresh_seed() if is_drawn else ((params.seed or 0) + index) % 2**64,
            len(tokens),
            tokens,
            logprobs=params.logprobs is not None,
            scores=params.prompt_logprobs is not None,
            biases=params.logit_bias,
            mask=self._min_tokens or mask,
        )

    def thinking_after(self, prompt: "array[int]") -> Thinking:
        assert self._tokenizer is not None
        return self._tokenizer.reply_format.thinking_after(prompt, self._tokenizer.vocabulary)

    def reading(self, prompt: "array[int]", *, continues_text: bool) -> tuple[Callable[[], Reply] | None, bool]:
        """What makes a `Reply` for an answer to this prompt, and whether that can end the answer."""
        if self._tokenizer is None:
            return None, False
        vocabulary, reply_format, constraint = self._tokenizer.vocabulary, self._tokenizer.reply_format, self.constraint
        syntax = syntax_after(prompt, reply_format, vocabulary, self._tools, has_grammar=constraint is not None)
        text_stops, content_stops = self._stops_by_place if self._is_chat and syntax else (self._all_stops, None)
        rules = ReplyRules(syntax, content_stops)
        if constraint is not None and constraint.answer is not None:
            rules = dataclasses.replace(rules, keeps_line_breaks=constraint.answer.may_begin_with_a_line_break)
        if syntax is not None and syntax.template is reply_format.own_template:
            rules = dataclasses.replace(rules, eos_text=lambda token: vocabulary.decode([token], False))
        # A grammar counts a leading space, so its answer keeps that too.
        continued = prompt[-MOST_UNSETTLED:] if continues_text or constraint is not None else ()

        def new_reply() -> Reply:
            return Reply(TextStream(vocabulary, text_stops, continued, self.params.min_tokens), rules)

        return new_reply, text_stops is not None or rules.may_end_it

    @functools.cached_property
    def _all_stops(self) -> TextStops | None:
        assert self._tokenizer is not None
        return TextStops(self._tokenizer.vocabulary, self._stops) if self._stops else None

    @functools.cached_property
    def _stops_by_place(self) -> tuple[TextStops | None, StopStrings | None]:
        """Splits the stop strings: one that names a mark applies everywhere, and the others only to the content."""
        assert self._tokenizer is not None
        vocabulary = self._tokenizer.vocabulary
        naming = {stop for stop in self._stops if vocabulary.named_in([stop])}
        plain = set(self._stops) - naming
        return TextStops(vocabulary, list(naming)) if naming else None, StopStrings(plain) if plain else None
