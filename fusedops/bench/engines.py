"""Runs the same prefill and decode work in fusedops and in transformers."""

import inspect
import random
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from fusedops.engine.llm import LLM
from fusedops.engine.params import SamplingParams

STEPS = 8
MOST_ROUNDS = 16  # Of decoding. `LLM` goes on from round to round, so its cache needs room for all of them.

# The relative error of the logits above which a weight format must be broken, and not merely coarse.
TOLERANCES = {None: 0.1, "int8": 0.2, "fp8": 0.4, "int6": 0.4, "int5": 0.6, "int4": 0.8, "uint4": 0.8, "mxfp4": 1.0}


def random_prompts(vocab: int, batch: int, length: int) -> list[list[int]]:
    return torch.randint(vocab, (batch, length), generator=torch.Generator().manual_seed(0)).tolist()


class Engine(Protocol):
    def prefill(self) -> object:
        """Runs the prompts from an empty cache."""

    def decode(self) -> None:
        """Takes STEPS greedy steps after the prompts."""


class Fused:
    """Times `LLM`, as its users run it. A rival goes back to the prompts' ends in each round, and this cannot."""

    def __init__(self, folder: Path, prompts: list[list[int]], **load_options: Any) -> None:
        # The first requests decode while the later prompts are read. The 256 allow for partly filled pages.
        self._prompts, self._new_tokens = prompts, STEPS * MOST_ROUNDS + len(prompts) * (len(prompts[0]) // 64 + 2)
        cache_tokens = len(prompts) * (len(prompts[0]) + self._new_tokens + 256)
        self._llm = LLM(
            folder, max_batch=len(prompts), cache_tokens=cache_tokens, checkpoint_sampling=False, **load_options
        )
        self.model, self._random = self._llm.model, random.Random(0)

    def logits(self) -> tuple[Tensor, Tensor]:
        """Those that follow the prompts: from a prefill, and from a decode step that repeats the last tokens."""
        length = len(self._prompts[0])
        prefilled, cache = self.model.prefill(self._prompts, length)
        cache.truncate(length - 1)
        return prefilled, self.model.decode([prompt[-1] for prompt in self._prompts], cache)

    def prefill(self) -> None:
        """The prompts get new first tokens each time, so that the cache of prefixes cannot help."""
        vocab = range(self.model.vocab_size)
        prompts = [self._random.choices(vocab, k=4) + prompt[4:] for prompt in self._prompts]
        for completion in self._llm.generate(prompts, SamplingParams(max_tokens=1)):
            if completion.error or completion.cached_tokens:
                raise RuntimeError(completion.error or "a timed prompt was found in the cache")

    def start_decoding(self) -> None:
        """Runs the prompts, and leaves them decoding. No prefill can be timed after this."""
        params = SamplingParams(max_tokens=self._new_tokens, ignore_eos=True)
        waiting = {self._llm.add(prompt, params) for prompt in self._prompts}
        while waiting:
            waiting -= self._llm.step().keys()

    def decode(self) -> None:
        for _ in range(STEPS):
            if len(self._llm.step()) != len(self._prompts):
                raise RuntimeError("a timed request has ended; the model's context is too short for this benchmark")


def load_transformers(folder: Path, dtype: torch.dtype = torch.bfloat16) -> Any:
    import transformers

    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def cache_argument(hf_model: Any) -> str:
    """Its name depends on the version of transformers."""
    return "cache" if "cache" in inspect.signature(hf_model.forward).parameters else "past_key_values"


class Transformers:
    """Eager, with SDPA, and without the bookkeeping of its `generate`."""

    def __init__(self, hf_model: Any, prompts: list[list[int]]) -> None:
        self._model, self._prompts, self._cache_argument = (
            hf_model,
            torch.tensor(prompts, device=hf_model.device),
            cache_argument(hf_model),
        )

    @torch.inference_mode()
    def prefill(self) -> Tensor:
        output = self._model(self._prompts, logits_to_keep=1)
        self._cache = getattr(output, self._cache_argument)
        return output.logits[:, -1]

    @torch.inference_mode()
    def decode(self) -> None:
        self._cache.crop(self._prompts.shape[1] - 1 - self._cache.get_seq_length())
        tokens = self._prompts[:, -1:]
        for _ in range(STEPS):
            tokens = self._model(tokens, **{self._cache_argument: self._cache}).logits.argmax(-1)
