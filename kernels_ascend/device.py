"""How a kernel is declared, given its tensors and launched."""

import functools
import inspect
import math
from collections.abc import Callable
from enum import Enum
from typing import Any

import torch
import triton
from torch import Tensor

from fusedops.dtypes import FP8


class Unit(Enum):
    """The cores that a kernel's programs run on. A cube core comes with two vector cores."""

    CUBE = "num_aicore"
    VECTOR = "num_vectorcore"


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit` without variants for sizes and addresses that happen to be 1 or multiples of 16."""
    return triton.jit(function, do_not_specialize=list(inspect.signature(function).parameters))


def launch(kernel: Any, unit: Unit, tasks: int, *args: Any, **constants: Any) -> None:
    """Runs `kernel(tasks, *args, **constants)`, whose programs take the tasks in turn."""
    if not tasks:
        return
    index = next(argument for argument in args if isinstance(argument, Tensor)).device.index
    with torch.npu.device(index):  # type: ignore[attr-defined]
        # There is one program for each core. More would only queue, and a grid is limited to 65,535.
        kernel[(min(tasks, core_count(index, unit)),)](tasks, *map(as_bytes, args), **constants)


@functools.cache
def core_count(index: int, unit: Unit) -> int:
    return triton.runtime.driver.active.utils.get_device_properties(index)[unit.value]


def as_bytes(argument: Any) -> Any:
    """The 910B has no FP8 type, so kernels take e4m3 codes as int8. Bools go the same way."""
    is_coded = isinstance(argument, Tensor) and argument.dtype in (FP8, torch.bool)
    return argument.view(torch.int8) if is_coded else argument


def dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else as_bytes(tensor).contiguous()


def has_whole_rows(tensor: Tensor) -> bool:
    """Whether the DMA engine can move its tiles: it copies runs of adjacent elements, with gaps between them."""
    *outer, (width, step) = zip(tensor.shape, tensor.stride(), strict=True)
    return (step == 1 or width <= 1) and all(size <= 1 or stride >= width for size, stride in outer)


def strided(tensor: Tensor) -> tuple[Any, ...]:
    """An input and all its strides but the last. If that one is not 1, the input is copied first."""
    if not has_whole_rows(tensor):
        tensor = as_bytes(tensor).contiguous()
    return tensor, *tensor.stride()[:-1]


def matrix(tensor: Tensor | None) -> tuple[Tensor | None, int]:
    """An input `[..., width]` as rows, and their stride."""
    if tensor is None:
        return None, 0
    return strided(as_bytes(tensor).reshape(row_count(tensor), tensor.shape[-1]))


def row_count(tensor: Tensor) -> int:
    return math.prod(tensor.shape[:-1])
