"""The decoder: prefill, decode and generation over a KV cache."""

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Literal, overload

import numpy as np
import torch
from torch import Tensor

from fusedops import native
from fusedops.models.cache import KVCache
from fusedops.models.config import Config
from fusedops.models.layer import Layer
from fusedops.models.parallel import Ranks
from fusedops.models.sampling import Sampler
from fusedops.models.step import Run, Step, in_chunks
from fusedops.native.recording import GraphRecording, Recording
from fusedops.ops.gemm import preshuffle_gemm
from fusedops.ops.norm import rms_norm
from fusedops.weights.packed_weight import PackedWeight

Prompts = Sequence[Sequence[int]]

# Enough rows for the GEMMs to run at full speed. More would only take more memory.
_CPU_CHUNK_TOKENS, _ACCELERATOR_CHUNK_TOKENS = 192, 2048

# By type of device. A recording keeps its activations, and with more rows than this it saves little.
_RECORDED_ROWS = {"cpu": 16, "cuda": 256}


class Model:
    """A causal language model for inference. Make one with `fusedops.models.load`.

    A call that raises leaves its cache as it was.
    """

    def __init__(
        self,
        config: Config,
        ranks: Ranks,
        dtype: torch.dtype,
        cache_dtype: torch.dtype,
        embedding: PackedWeight,
        layers: list[Layer],
        final_norm: Tensor,
        head: PackedWeight,
    ) -> None:
        self._config, self._ranks, self._cache_dtype = config, ranks, cache_dtype
        self._embedding, self._layers, self._final_norm, self._head = embedding, layers, final_norm, head
        self._recordings: weakref.WeakKeyDictionary[KVCache, tuple[Step, Recording | GraphRecording]] = (
            weakref.WeakKeyDictionary()
        )
        self.dtype = dtype
        self.device = head.device
        self.vocab_size = config.vocab
        self.context_length = config.context
        self.eos_token_ids = config.eos_ids

    def bytes_per_step(self, lengths: Sequence[int]) -> int:
        """What a decode step reads when its rows hold `lengths` tokens: the weights once, and each row's cache.

        Experts count as often as even routing would choose them. Among several ranks, this is one rank's share.
        """
        config = self._config
        slots = sum(min(length, window or length) for window in config.windows for length in lengths)
        cached = slots * 2 * config.kv_heads * config.head_dim * self._cache_dtype.itemsize
        return cached + self._head.nbytes + sum(layer.weight_bytes(len(lengths)) for layer in self._layers)

    def new_cache(self, batch: int, max_len: int) -> KVCache:
        """An empty cache. `max_len` counts a row's prompt and decoded tokens."""
        return KVCache(self._config, batch, max_len, self._cache_dtype, self.device)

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
        logits = self._run(dict(enumerate(prompts)), cache, all_logits)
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
        sample = Sampler(temperature, top_k, top_p, seed)
        pending = dict(enumerate(self._checked(prompts, cache)))
        results: list[list[int]] = [[] for _ in pending]
        if max_new_tokens == 0:
            return results
        needed = [len(prompt) + max_new_tokens - 1 for prompt in pending.values()]
        cache = cache or self.new_cache(len(needed), max(needed))
        for row, tokens in enumerate(needed):
            cache._check_room(row, tokens)

        original_lengths = cache.lengths
        try:
            for _ in range(max_new_tokens):
                sampled = self._ranks.agree_on(sample(self._run(pending, cache)), self.device)
                chosen = dict(zip(pending, sampled, strict=True))
                for row, token in chosen.items():
                    results[row].append(token)
                    if on_token is not None:
                        on_token(row, token)
                pending = {row: [token] for row, token in chosen.items() if token not in self.eos_token_ids}
                if not pending:
                    break
        except BaseException:
            cache.truncate(original_lengths)
            raise
        return results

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
        if cache is not None and not cache._fits(self._config, self._cache_dtype, self.device):
            raise ValueError("the cache was made by a model of another shape, dtype or device")
        if cache is not None and len(checked) != len(cache._lengths):
            raise ValueError(f"the cache has {len(cache._lengths)} rows, but got input for {len(checked)}")
        return checked

    def _run(self, tokens_by_row: dict[int, list[int]], cache: KVCache, all_logits: bool = False) -> Tensor:
        for row, tokens in tokens_by_row.items():
            cache._check_room(row, len(tokens))
        runs = [Run(row, cache._lengths[row], tokens) for row, tokens in tokens_by_row.items()]
        with torch.inference_mode():
            if self._replays(runs):
                hidden = self._decode_by_replay(runs, cache)
            else:
                hidden = self._run_in_chunks(runs, cache, all_logits)
        # Outside inference mode, so that callers may edit the logits in place.
        logits = preshuffle_gemm(hidden, self._head, out_dtype=torch.float32)
        for run in runs:
            cache._lengths[run.row] = run.end
        return logits

    def _replays(self, runs: list[Run]) -> bool:
        decodes = len(runs) <= _RECORDED_ROWS.get(self.device.type, 0) and all(len(run.tokens) == 1 for run in runs)
        return decodes and self._ranks.can_be_recorded(self.device) and native.why_no_kernels(self.device.type) is None

    def _run_in_chunks(self, runs: list[Run], cache: KVCache, all_tokens: bool) -> Tensor:
        """The final state of each run's last token, or of all its tokens."""
        ends, pieces = {run.row: run.end for run in runs}, []
        for chunk in in_chunks(runs, _CPU_CHUNK_TOKENS if self.device.type == "cpu" else _ACCELERATOR_CHUNK_TOKENS):
            last = [position + 1 == ends[run.row] for run in chunk for position in range(run.start, run.end)]
            step = Step(self._config, chunk, cache.max_len, self._embedding)
            pieces.append(self._forward(step.embed(), cache, None if all_tokens else last))
        return torch.cat(pieces)

    def _decode_by_replay(self, runs: list[Run], cache: KVCache) -> Tensor:
        """The first step on a cache is recorded, and so is any that has a new number of rows."""
        step, recording = self._recordings.get(cache, (None, None))
        on_cpu = self.device.type == "cpu"  # There a recording cannot hold the embedding, which is PyTorch's work.
        if step is not None and recording is not None and len(recording.result) == len(runs):
            step.advance(runs)
            if on_cpu:
                step.embed()
            recording.replay()
            return recording.result
        first = Step(self._config, runs, cache.max_len, self._embedding)
        if on_cpu:
            recording = Recording(functools.partial(self._forward, first.embed(), cache))
        else:
            recording = GraphRecording(lambda: self._forward(first.embed(), cache), self.device)
        self._recordings[cache] = first, recording
        return recording.result

    def _forward(self, step: Step, cache: KVCache, wanted: list[bool] | None = None) -> Tensor:
        """The normalised final state of the `wanted` tokens, by default of all."""
        config, residual = self._config, step.embedded
        for layer, layer_cache in zip(self._layers, cache._layers, strict=True):
            residual = layer.attention(residual, step, layer_cache, config, self.dtype)
            if wanted is not None and layer is self._layers[-1]:
                residual = residual[torch.tensor(wanted, device=self.device)]  # The others feed nothing more.
            residual = layer.feed_forward(residual, config, self.dtype)
        return rms_norm(residual, self._final_norm, eps=config.eps, out_dtype=self.dtype)
