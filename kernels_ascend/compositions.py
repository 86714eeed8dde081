"""The ops that have no kernel of their own on Ascend. Each is a composition of other ops, ours or the vendor's."""

from typing import Any

import torch
from torch import Tensor

from fusedops.ops.norm import backward_with_torch
from fusedops.ops.sampling import sample_with_torch

from .norm import rms_norm


def sample_tokens(tokens: Tensor, *args: Any) -> None:
    tokens.copy_(sample_with_torch(*args))


def add_rms_norm(
    results: tuple[Tensor, Tensor], x: Tensor, weight: Tensor | None, residual: Tensor, eps: float, out_dtype: Any
) -> None:
    out, total = results
    rms_norm(out, torch.add(x, residual, out=total), weight, None, eps, out_dtype)


def rms_norm_backward(results: tuple[Tensor, Tensor], *args: Any) -> None:
    for result, values in zip(results, backward_with_torch(*args), strict=True):
        result.copy_(values)
