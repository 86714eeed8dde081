"""Moves and converts e4m3fn tensors without PyTorch's FP8 kernels, which Ascend's 910B lacks."""

import torch
from torch import Tensor

from fusedops.dtypes import FP8


def as_bytes(tensor: Tensor) -> Tensor:
    """A view in which it can be copied, joined and moved. Other dtypes stay as they are."""
    return tensor.view(torch.int8) if tensor.dtype == FP8 else tensor


def from_bytes(tensor: Tensor) -> Tensor:
    """Undoes `as_bytes`, for a tensor that is known not to hold integers."""
    return tensor.view(FP8) if tensor.dtype == torch.int8 else tensor


def moved(tensor: Tensor, device: torch.device | str) -> Tensor:
    return as_bytes(tensor).to(device).view(tensor.dtype) if tensor.dtype == FP8 else tensor.to(device)


def cloned(tensor: Tensor) -> Tensor:
    """Contiguous."""
    return as_bytes(tensor).clone(memory_format=torch.contiguous_format).view(tensor.dtype)


def converted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """To or from FP8. An NPU leaves that to the CPU."""
    return moved(moved(tensor, "cpu").to(dtype), tensor.device) if tensor.device.type == "npu" else tensor.to(dtype)
