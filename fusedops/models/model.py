"""Prefill, decode and generation for a fixed batch: a thin front to the decoder and its runner."""

import os
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, overload

from torch import Tensor

from fusedops.models.cache import KVCache
from fusedops.models.decoder import Decoder
from fusedops.models.layers import state
from fusedops.models.layers.span import Span
from fusedops.models.loader import saving
from fusedops.models.prompts import Prompts, checked_prompts, refuse_unordered
from fusedops.models.runtime import sampling
from fusedops.models.runtime.runner import Runner
from fusedops.models.runtime.sampling import Sampler
from fusedops.models.runtime.sampling_settings import Settings, checked_setting, fresh_seed, settled

_ROW_SEED_STEP = 0xD1B54A32D192ED03  # Odd and large, so that the rows of nearby seeds do not share their samples.


class Model:
    """A causal language model for inference. Make one with `fusedops.models.load`.

    A call that raises leaves its cache as it was.
    """

    def __init__(self, decoder: Decoder, origin: saving.Origin) -> None:
        self._decoder, self._origin = decoder, origin
        self._runners: weakref.WeakKeyDictionary[KVCache, Runner] = weakref.WeakKeyDictionary()
        self.dtype = decoder.dtype
        self.device = decoder.device
        self.vocab_size = decoder.vocab
        self.context_length = decoder.context
        self.eos_token_ids = origin.config.eos_ids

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

    def save(self, folder: str | os.PathLike[str], *, tokenizer: bool = True) -> None:
        """Writes a checkpoint with its tokenizer into a new or empty folder. Quantised layers go in compressed-tensors.

        Projections keep their exact values. The embedding and the head are written in the model's dtype.
        """
        saving.save(self._decoder, self._origin, Path(folder).expanduser(), with_tokenizer=tokenizer)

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
        logits = self._runner(cache).logits(spans)
        cache._lengths = [span.end for span in spans]
        return list(logits.split([len(prompt) for prompt in prompts])) if all_logits else logits

    def decode(self, tokens: Tensor | Sequence[int], cache: KVCache) -> Tensor:
        """Appends one token, of int64 `[B]`, to each row of the cache. Returns fp32 `[B, vocab]` logits."""
        refuse_unordered("tokens", tokens)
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
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        on_token: Callable[[int, int], object] | None = None,
        cache: KVCache | None = None,
    ) -> list[list[int]]:
        """Returns the new ids of each prompt, up to and with its EOS. An answer also ends at the model's context.

        This waits for each token before it starts the next step. `fusedops.LLM` is the fast way to generate.

        Args:
            temperature: 0 picks the likeliest token. The default is 0, or 1 if `top_k` or `top_p` is given.
            top_k, top_p: sample only from the `top_k` likeliest tokens, and of those the fewest that hold `top_p`.
            seed: makes sampling repeatable. Without it, torch's global generator is used.
            on_token: called with a prompt's index and its new id, as soon as that is chosen.
            cache: one to continue from. It then gains each prompt and all its new ids but the last.
        """
        count = checked_setting("max_new_tokens", -1 if max_new_tokens is None else max_new_tokens)
        given = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        settings = settled(Settings(), **{n: checked_setting(n, x) for n, x in given.items()})
        seed = checked_setting("seed", seed)
        prompts = self._checked(prompts, cache)
        results: list[list[int]] = [[] for _ in prompts]
        if count == 0:
            return results
        original_lengths = [0] * len(prompts) if cache is None else list(cache._lengths)
        firsts = [held + len(prompt) for held, prompt in zip(original_lengths, prompts, strict=True)]
        if max(firsts) >= self.context_length:
            row, most = firsts.index(max(firsts)), self.context_length - 1
            raise ValueError(f"row {row} has {max(firsts)} tokens with its prompt; the model takes 1 to {most}")
        ends = [min(first + count, self.context_length) - 1 for first in firsts]  # The last token is never computed.
        own_cache = cache or self.new_cache(len(ends), max(ends))
        for row, end in enumerate(ends):
            own_cache._check_room(row, end - original_lengths[row])
        first_seed = fresh_seed() if seed is None and settings.temperature else seed or 0
        samplers = [Sampler(settings, (first_seed + row * _ROW_SEED_STEP) % 2**64, n) for row, n in enumerate(firsts)]
        runner = self._runner(own_cache)
        spans = [self._span(own_cache, row, prompt) for row, prompt in enumerate(prompts)]
        try:
            while spans:
                tokens = runner.tokens(spans, lambda span: samplers[span.owner])
                if min(tokens) < 0:
                    raise ValueError(sampling.NOT_FINITE)
                following = []
                for span, token in zip(spans, tokens, strict=True):
                    row = span.owner
                    own_cache._lengths[row] = span.end
                    results[row].append(token)
                    if on_token is not None:
                        on_token(row, token)
                    if token not in self.eos_token_ids and span.end < ends[row]:
                        following.append(self._span(own_cache, row, [token]))
                spans = following
        except BaseException:
            own_cache._lengths = original_lengths
            raise
        return results

    def _runner(self, cache: KVCache) -> Runner:
        if cache not in self._runners:
            self._origin.require_head()
            self._runners[cache] = Runner(
                self._decoder, cache._layers, cache._capacity, max_rows=len(cache._lengths), max_keys=cache.max_len
            )
        return self._runners[cache]

    def _span(self, cache: KVCache, row: int, tokens: list[int], logits: int = 1) -> Span:
        if (end := cache._lengths[row] + len(tokens)) > self.context_length:
            raise ValueError(f"row {row} would hold {end} tokens, and the model's context is {self.context_length}")
        cache._check_room(row, len(tokens))
        return cache._span(row, tokens, logits)

    def _checked(self, prompts: Prompts, cache: KVCache | None = None) -> list[list[int]]:
        checked = checked_prompts(prompts, self.vocab_size)
        if (
            cache is not None
            and cache not in self._runners
            and not state.matches(cache._layers, self._decoder.declarations(), cache._capacity, self.device)
        ):
            raise ValueError("the cache was made by a model of another shape, dtype or device")
        if cache is not None and len(checked) != len(cache._lengths):
            raise ValueError(f"the cache has {len(cache._lengths)} rows, but got input for {len(checked)}")
        return checked
