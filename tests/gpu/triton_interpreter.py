"""Runs Triton's launches on the pretend device in Triton's own interpreter.

As it comes, the interpreter multiplies bf16 as integers, truncates where a GPU rounds, and ignores TF32. Here it
follows NVIDIA's arithmetic. It also refuses any access outside a launch's tensors, and counts the bytes that move.
"""

import collections
import contextlib
import functools
import types
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle
from triton.runtime.jit import JITFunction

from . import pretend, stand_ins


class Launch(NamedTuple):
    kernel: JITFunction
    arguments: dict  # By name, with the options. Tensors are on the meta device.
    moved: collections.Counter  # The bytes that were loaded and stored, by the argument's name.

    @property
    def name(self):
        return self.kernel.__name__


launches: list[Launch] = []
settings = types.SimpleNamespace(has_tf32=True)
_spans = {}  # The addresses of the running launch's tensors.


def _as_fp32(handle):
    if handle.dtype == tl.bfloat16:
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return handle.data.astype(np.float32)


def _cast(builder, source, target, original=InterpreterBuilder.cast_impl):
    if target.scalar == tl.bfloat16:
        rounded = torch.from_numpy(_as_fp32(source)).bfloat16().view(torch.uint16)
        return TensorHandle(rounded.numpy(), tl.bfloat16)
    if source.dtype == tl.bfloat16:
        source = TensorHandle(_as_fp32(source), tl.float32)
    return original(builder, source, target)


def _binary_op(builder, left, right, op, original=InterpreterBuilder.binary_op):
    assert tl.bfloat16 not in (left.dtype, right.dtype), "the interpreter would compute on the bits"
    return original(builder, left, right, op)


def _dot(builder, left, right, total, *_):
    """A TF32 tensor core ignores the last 13 bits of each fp32 operand."""
    operands = [_as_fp32(left), _as_fp32(right)]
    if left.dtype == tl.float32 and settings.has_tf32:
        operands = [(x.view(np.uint32) & 0xFFFFE000).view(np.float32) for x in operands]
    return TensorHandle(operands[0] @ operands[1] + total.data, tl.float32)


def _counted(access, mask_position):
    def counted(builder, pointers, *args):
        addresses = pointers.data[np.broadcast_to(args[mask_position].data.astype(bool), pointers.data.shape)]
        if addresses.size:
            low, high = int(addresses.min()), int(addresses.max())
            owners = [name for name, span in _spans.items() if low in span and high in span]
            assert owners, "an access lies outside the launch's tensors"
            launches[-1].moved[owners[0]] += addresses.size * max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        return access(builder, pointers, *args)

    return counted


def _span(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size() * bool(tensor.numel()))


@functools.cache
def _interpreted(function):
    return InterpretedFunction(function)


def _interpret(kernel, grid, arguments):
    tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    with _disable_current_modes(), np.errstate(all="ignore"):
        shapes = {name: torch.empty_like(tensor, device="meta") for name, tensor in tensors.items()}
        launches.append(Launch(kernel, arguments | shapes, collections.Counter()))
        if not stand_ins.computes:
            return
        _spans.clear()
        _spans.update({name: _span(tensor) for name, tensor in tensors.items()})
        # Triton's own library functions, such as `tl.sum`, reach its builtins through another module.
        library = interpreter._patch_lang(tl.sum.fn)
        try:
            _interpreted(kernel.fn).run(grid=grid, warmup=False, **arguments)
        finally:
            library.restore()


def _launch(kernel, *args, grid, warmup, **options):
    assert all(size <= 65535 for size in grid[1:])
    arguments = dict(zip(kernel.arg_names, args, strict=False)) | options
    pretend.launch(kernel.__name__, functools.partial(_interpret, kernel, grid), arguments)


@contextlib.contextmanager
def installed():
    launches.clear()
    with (
        mock.patch.multiple(
            JITFunction,
            run=_launch,
            __call__=lambda self, *args, **more: _interpreted(self.fn).rewrite()(*args, **more),
        ),
        mock.patch.multiple(
            InterpreterBuilder,
            cast_impl=_cast,
            binary_op=_binary_op,
            create_dot=_dot,
            create_masked_load=_counted(InterpreterBuilder.create_masked_load, 0),
            create_masked_store=_counted(InterpreterBuilder.create_masked_store, 1),
        ),
    ):
        yield
