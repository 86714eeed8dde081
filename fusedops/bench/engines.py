"""Runs the same prefill and decode work in fusedops and in transformers."""

import inspect
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from fusedops import models

STEPS = 8
MOST_ROUNDS = 16  # Of decoding, by an engine that does not rewind.

# The relative error of the logits above which a weight format must be broken, and not merely coarse.
TOLERANCES = {None: 0.1, "int8": 0.2, "fp8": 0.4, "int6": 0.4, "int5": 0.6, "int4": 0.8, "uint4": 0.8, "mxfp4": 1.0}


def random_prompts(vocab: int, batch: int, length: int) -> list[list[int]]:
    return torch.randint(vocab, (batch, length), generator=torch.Generator().manual_seed(0)).tolist()


class Engine(Protocol):
    def prefill(self) -> Tensor:
        """Runs the prompts from an empty cache, and returns the logits that follow them."""

    def decode(self) -> None:
        """After a prefill, takes STEPS greedy steps that start by repeating the prompts' last tokens.

        Each call rewinds to the end of the prompts first, except with a recurrent model, for which that is not free.
        """


class Fused:
    def __init__(self, model: models.Model, prompts: list[list[int]], rewinds: bool = True) -> None:
        model.eos_token_ids = frozenset()  # Every round must decode the same number of tokens.
        self._model, self._prompts, self._rewinds = model, prompts, rewinds
        self._cache = model.new_cache(len(prompts), len(prompts[0]) + STEPS * (1 if rewinds else MOST_ROUNDS))

    def prefill(self) -> Tensor:
        self._cache.truncate(0)
        return self._model.extend(self._prompts, self._cache)

    def decode(self) -> None:
        if self._rewinds:
            self._cache.truncate(len(self._prompts[0]) - 1)
        self._model.generate([prompt[-1:] for prompt in self._prompts], STEPS, cache=self._cache)

    def decoded_logits(self) -> Tensor:
        """After a prefill, repeats the prompts' last tokens in a decode step."""
        self._cache.truncate(len(self._prompts[0]) - 1)
        return self._model.decode([prompt[-1] for prompt in self._prompts], self._cache)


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
