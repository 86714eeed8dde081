"""Times a whole model's decode and prefill, in each weight format and in transformers."""

import inspect
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fusedops import models
from fusedops.bench.ops import check_agreement
from fusedops.bench.timing import Machine, median_seconds
from fusedops.ops.weight_quant import QUANT_FORMATS

CONTEXT = 128
_STEPS = 8
_BASELINE = "transformers"

# The relative error of the logits above which a format must be broken, and not merely coarse.
_TOLERANCES = {None: 0.1, "int8": 0.2, "fp8": 0.4, "int4": 0.8}


class _Fused:
    def __init__(self, model: models.Model, prompt: list[int]) -> None:
        self.model, self._prompt = model, prompt
        self._cache = model.new_cache(1, CONTEXT + _STEPS)

    def prefill(self) -> Tensor:
        self._cache.truncate(0)
        return self.model.extend([self._prompt], self._cache)

    def decode(self) -> None:
        self._cache.truncate(CONTEXT - 1)
        self.model.generate([self._prompt[-1:]], _STEPS, cache=self._cache)


class _Transformers:
    """Eager, with SDPA, and without the bookkeeping of its `generate`."""

    def __init__(self, folder: Path, dtype: torch.dtype, prompt: list[int]) -> None:
        import transformers

        transformers.logging.disable_progress_bar()
        self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        self._prompt = torch.tensor([prompt])
        # Its name depends on the version of transformers.
        parameters = inspect.signature(self._model.forward).parameters
        self._cache_argument = "cache" if "cache" in parameters else "past_key_values"

    @torch.inference_mode()
    def prefill(self) -> Tensor:
        output = self._model(self._prompt, logits_to_keep=1)
        self._cache = getattr(output, self._cache_argument)
        return output.logits[:, -1]

    @torch.inference_mode()
    def decode(self) -> None:
        self._cache.crop(CONTEXT - 1 - self._cache.get_seq_length())
        token = self._prompt[:, -1:]
        for _ in range(_STEPS):
            token = self._model(token, **{self._cache_argument: self._cache}).logits.argmax(-1)


def print_table(title: str, folder: Path, machine: Machine) -> None:
    ours = {quant: models.load(folder, quant=quant) for quant in (None, *QUANT_FORMATS)}
    plain = ours[None]
    prompt = torch.randint(plain.vocab_size, (CONTEXT,), generator=torch.Generator().manual_seed(0)).tolist()
    dtype_name = str(plain.dtype).removeprefix("torch.")
    rivals: dict[str, _Fused | _Transformers] = {_BASELINE: _Transformers(folder, plain.dtype, prompt)}
    expected = rivals[_BASELINE].prefill()
    for quant, model in ours.items():
        model.eos_token_ids = frozenset()  # Every round must decode the same number of tokens.
        rival = rivals[quant or dtype_name] = _Fused(model, prompt)
        check_agreement(f"{quant or dtype_name} and transformers", rival.prefill(), expected, _TOLERANCES[quant])

    prefill = median_seconds({name: rival.prefill for name, rival in rivals.items()})
    timings = machine.time({name: rival.decode for name, rival in rivals.items()}, rounds=15)
    decode = timings.seconds
    print(f"\n{title}: batch 1, {CONTEXT} tokens of context, {timings.bytes_per_second / 1e9:.1f} GB/s")
    row = "{:14}{:>10}{:>7}{:>14}{:>17}{:>13}{:>11}".format
    print(row("", "decode/s", "GB/s", "limit", "vs transformers", f"vs {dtype_name}", "prefill/s"))
    for name, seconds in decode.items():
        timed = rivals[name]
        read = (timed.model if isinstance(timed, _Fused) else plain).bytes_per_step([CONTEXT]) * _STEPS
        speeds = f"{_STEPS / seconds:.1f}", f"{read / seconds / 1e9:.1f}", timings.share(name, read)
        ratios = (f"{decode[other] / seconds:.2f}x" for other in (_BASELINE, dtype_name))
        print(row(name, *speeds, *ratios, f"{CONTEXT / prefill[name]:.0f}"))
