"""What the wrappers of ops that write in place must do around the call."""

import torch
from torch import Tensor


def mark_written(*tensors: Tensor) -> None:
    """Lets autograd notice the write; a backward pass that saved the old values would be silently wrong."""
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(tensors)


def is_view_under_compile(tensor: Tensor) -> bool:
    """With dynamic shapes, Inductor drops the offset of a view that a custom op writes: `buf[1]` lands in `buf[0]`."""
    return torch.compiler.is_compiling() and tensor._base is not None
