"""Prefill, decode and generation for a fixed batch: a thin front to the decoder and its runner."""

import operator
import os
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np
import torch
from torch import Tensor

from fusedops.models import sampling, state
from fusedops.models.batch import Span
from fusedops.models.cache import KVCache
from fusedops.models.checkpoints import saving
from fusedops.models.checkpoints.origin import Origin
from fusedops.models.decoder import Decoder
from fusedops.models.runner import Runner
from fusedops.models.sampling import Draw, Settings

Prompts = Sequence[Sequence[int]]


class Model:
    """A causal language model for inference. Make one with `fusedops.models.load`.

    A call that raises leaves its cache as it was.
    """

    def __init__(self, decoder: Decoder, origin: Origin) -> None:
        self._decoder, self._origin = decoder, origin
        self._runners: weakref.WeakKeyDictionary[KVCache, Runner] = weakref.WeakKeyDictionary()
        self.dtype = decoder.dtype
        self.device = decoder.device
        self.vocab_size = decoder.config.vocab
        self.context_length = decoder.config.context
        self.eos_token_ids = decoder.config.eos_ids

    def __getstate__(self) -> dict[str, Any]:
        """A runner's recordings point into this model's memory, so a copy makes its own."""
        return {name: value for name, value in vars(self).items() if name != "_runners"}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes, _runners=weakref.WeakKeyDictionary())

    def bytes_per_step(self, lengths: Sequence[int]) -> int:
        """What a decode step reads when its rows hold `lengths` tokens: the weights once, and each row's cache.

        A recurrent state counts twice, since it is written too.

        Experts count as often as even routing would choose them. Among several ranks, this is one rank's share.
        """
        return self._decoder.bytes_per_step(lengths)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes a checkpoint with its tokenizer into a new or empty folder. Quantised layers go in compressed-tensors.

        Projections keep their exact values. The embedding and the head are written in the model's dtype.
        """
        saving.save(self._decoder, self._origin, Path(folder).expanduser())

    def new_cache(self, batch: int, max_len: int) -> KVCache:
        """An empty cache. `max_len` counts a row's prompt and decoded tokens."""
        return KVCache(self._decoder, batch, max_len)

    def prefill(self, prompts: Prompts, max_len: int) -> tuple[Tensor, KVCache]:
        """Runs lists of token ids, of any lengths, into a new cache. Returns fp32 `[B, vocab]` logits and it."""
        cache = self.new_cache(len(self._checked(prompts)), max_len)
        return self.extend(prompts, cache), cache

    @overload
    def extend(self, prompts: Prompts, cache: KVCache, *, all_logits: Literal[False] = False) -> Tensor: ...
    @overload
    def extend(self, prompts: Prompts, cache: KVCache, *, all_logits: Literal[True]) -> list[Tensor]: ...
    def extend(self, prompts: Prompts, cache: KVCache, *, all_logits: bool = False) -> Tensor | list[Tensor]:
        """Runs one prompt onto the end of each row of the cache.

        Returns the logits after each prompt, or with `all_logits` a `[length, vocab]` tensor for each.
        """
        prompts = self._checked(prompts, cache)
        spans = [self._span(cache, row, prompt, len(prompt) if all_logits else 1) for row, prompt in enumerate(prompts)]
        logits, original_lengths = self._runner(cache).logits(spans), cache._lengths
        self._warn_past_context(max(original_lengths), max(span.end for span in spans))
        cache._lengths = [span.end for span in spans]
        return list(logits.split([len(prompt) for prompt in prompts])) if all_logits else logits

    def decode(self, tokens: Tensor | Sequence[int], cache: KVCache) -> Tensor:
        """Appends one token, of int64 `[B]`, to each row of the cache. Returns fp32 `[B, vocab]` logits."""
        if isinstance(tokens, Tensor):
            if tokens.dim() != 1:
                raise ValueError(f"tokens must have shape [B], got {list(tokens.shape)}")
            tokens = tokens.tolist()
        return self.extend([[token] for token in tokens], cache)

    def generate(
        self,
        prompts: Prompts,
        max_new_tokens: int,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        on_token: Callable[[int, int], object] | None = None,
        cache: KVCache | None = None,
    ) -> list[list[int]]:
        """Returns the new ids of each prompt, up to and with its EOS.

        Args:
            temperature: 0 picks the likeliest token.
            top_k, top_p: sample only from the `top_k` likeliest tokens, and of those the fewest that hold `top_p`.
            seed: makes sampling repeatable. Without it, torch's global generator is used.
            on_token: called with a prompt's index and its new id, as soon as that is chosen.
            cache: one to continue from. It then gains each prompt and all its new ids but the last.
        """
        if not isinstance(max_new_tokens, (int, np.integer)) or max_new_tokens < 0:
            raise ValueError(f"max_new_tokens must be an integer of at least 0, got {max_new_tokens!r}")
        sampling.check_settings(temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
        prompts = self._checked(prompts, cache)
        results: list[list[int]] = [[] for _ in prompts]
        if max_new_tokens == 0:
            return results
        needed = [len(prompt) + max_new_tokens - 1 for prompt in prompts]
        cache = cache or self.new_cache(len(needed), max(needed))
        for row, tokens in enumerate(needed):
            cache._check_room(row, tokens)

        settings = Settings(temperature, top_k or 0, top_p or 1.0)
        generator = None if seed is None else torch.Generator().manual_seed(int(seed))

        def draws(count: int) -> list[Draw]:
            uniforms = sampling.draw_uniforms(count, generator) if temperature else [0.0] * count
            return [Draw(settings, uniform) for uniform in uniforms]

        original_lengths = list(cache._lengths)
        try:
            for row, token in self._generated(prompts, max_new_tokens, cache, draws):
                results[row].append(token)
                if on_token is not None:
                    on_token(row, token)
            self._warn_past_context(max(original_lengths), max(cache._lengths))
        except BaseException:
            cache._lengths = original_lengths
            raise
        return results

    def _generated(
        self, prompts: list[list[int]], max_new_tokens: int, cache: KVCache, draws: Callable[[int], list[Draw]]
    ) -> Iterator[tuple[int, int]]:
        """Yields rows and their new tokens. A GPU starts each step before the host has seen the last one's tokens."""
        runner = self._runner(cache)
        spans = [self._span(cache, row, prompt) for row, prompt in enumerate(prompts)]
        choices = runner.start_in_chunks(spans, draws(len(spans)))
        live = set(range(len(prompts)))
        for steps_left in reversed(range(max_new_tokens)):
            # Only the choices of a step that was not cut into chunks stay on the device.
            ahead = steps_left > 0 and runner.runs_ahead and len(choices) == 1
            if ahead:  # A row that turns out to have ended wastes this token.
                following = [cache._span(s.pages[0], s.end, [~i]) for i, s in enumerate(spans) if s.pages[0] in live]
                upcoming = runner.start_in_chunks(following, draws(len(following)))
            chosen = [choice.token for part in choices for choice in part.wait()]
            kept = [(span, token) for span, token in zip(spans, chosen, strict=True) if span.pages[0] in live]
            if any(token < 0 for _, token in kept):
                raise ValueError(sampling.NOT_FINITE)
            for span, token in kept:
                row = span.pages[0]
                cache._lengths[row] = span.end
                cache._note_choice(row, span.end, token)
                yield row, token
                if token in self.eos_token_ids:
                    live.remove(row)
            if not (live and steps_left):
                return
            if not ahead:
                following = [cache._span(s.pages[0], s.end, [token]) for s, token in kept if s.pages[0] in live]
                upcoming = runner.start_in_chunks(following, draws(len(following)))
            spans, choices = following, upcoming

    def _runner(self, cache: KVCache) -> Runner:
        if cache not in self._runners:
            self._runners[cache] = Runner(self._decoder, cache._layers, cache._room)
        return self._runners[cache]

    def _span(self, cache: KVCache, row: int, tokens: list[int], logits: int = 1) -> Span:
        cache._check_room(row, len(tokens))
        return cache._span(row, cache._lengths[row], tokens, logits)

    def _warn_past_context(self, longest_before: int, longest: int) -> None:
        if longest_before <= self.context_length < longest:
            message = f"a sequence has passed the model's context of {self.context_length} tokens; expect worse text"
            warnings.warn(message, stacklevel=3)

    def _checked(self, prompts: Prompts, cache: KVCache | None = None) -> list[list[int]]:
        try:
            checked = [[operator.index(token) for token in prompt] for prompt in prompts]
        except TypeError as error:
            raise ValueError(f"prompts must be lists of integer token ids, such as [[1, 2, 3]]: {error}") from error
        if not checked:
            raise ValueError("prompts must hold at least one prompt, got none")
        for row, prompt in enumerate(checked):
            if not prompt:
                raise ValueError(f"prompt {row} is empty")
            for token in (min(prompt), max(prompt)):
                if not 0 <= token < self.vocab_size:
                    raise ValueError(f"token id {token} in row {row} is out of range 0 to {self.vocab_size - 1}")
        if (
            cache is not None
            and cache not in self._runners
            and not state.matches(cache._layers, self._decoder.declarations(), cache._room, self.device)
        ):
            raise ValueError("the cache was made by a model of another shape, dtype or device")
        if cache is not None and len(checked) != len(cache._lengths):
            raise ValueError(f"the cache has {len(cache._lengths)} rows, but got input for {len(checked)}")
        return checked
