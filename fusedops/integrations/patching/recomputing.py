"""Spares autograd from keeping a tensor that one cheap op can make again."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedops.ops.autograd import is_under_torch_func


def call_without_keeping_input(layer: Callable[[Tensor], Tensor], op: Callable[..., Tensor], *inputs: Any) -> Tensor:
    """`layer(op(*inputs))`, where the backward pass runs `op` again. Its own gradient keeps its inputs anyway.

    Under gradient checkpointing or offloading, the hooks of those decide what is kept.
    """
    x = op(*inputs)
    if not x.requires_grad or is_under_torch_func() or torch._C._autograd._top_saved_tensors_default_hooks(False):
        return layer(x)
    # Autograd keeps the hooks, so they must not refer to x itself.
    address, dtype = x.untyped_storage().data_ptr(), x.dtype
    detached = [each if each is None else each.detach() for each in inputs]

    def pack(saved: Tensor) -> Callable[[], Tensor]:
        is_x = type(saved) is Tensor and saved.layout == torch.strided and saved.untyped_storage().data_ptr() == address
        if is_x and saved.dtype == dtype and saved._version == 0:
            view = saved.shape, saved.stride(), saved.storage_offset()
            return lambda: op(*detached).as_strided(*view)
        return _checked(saved.detach())

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack()):
        return layer(x)


def _checked(saved: Tensor) -> Callable[[], Tensor]:
    """Under hooks, autograd leaves out its own check."""
    version = saved._version

    def unpack() -> Tensor:
        if saved._version != version:
            raise RuntimeError("a tensor that a gradient needs has been modified by an inplace operation")
        return saved

    return unpack
