"""RMSNorm."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fusedops.models.layers.source import Source
from fusedops.ops.norm import rms_norm


@dataclass(frozen=True)
class Norm:
    eps: float
    zero_centred: bool = False  # It multiplies by 1 + weight.
    gain: float = 1.0  # A constant factor on the result.

    def load(self, source: Source, name: str, width: int) -> "NormLayer":
        """The weight is in fp32, which holds 1 + weight without losing its low bits."""
        weight = source.vector(f"{name}.weight", width, typical=0 if self.zero_centred else 1)
        weight = weight + 1 if self.zero_centred else weight
        return NormLayer(weight if self.gain == 1 else weight * self.gain, self.eps, source.dtype)


@dataclass(frozen=True, slots=True)
class NormLayer:
    weight: Tensor
    eps: float
    dtype: torch.dtype

    def __call__(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, eps=self.eps, out_dtype=self.dtype)

    def added_to(self, residual: Tensor, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, residual=residual, eps=self.eps)
