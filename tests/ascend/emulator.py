"""Serves an op on CPU tensors with its Ascend launcher, running each kernel's IR on this processor."""

import ctypes
import struct

import torch

import kernels_ascend

from . import host, pretend_npu
from .guard_bands import GuardedBuffers, OverrunError
from .toolchain import specialise

# Few, so that small inputs give each program several tasks. Odd, so that they share them unevenly.
CORES = 3

_entry_points = {}


def _memref(address):
    return [address, address, 0, 0, 1]  # Allocation, data, offset, size and stride.


def _slots(argument, buffers):
    if isinstance(argument, torch.Tensor):
        return _memref(buffers.address(argument))
    return struct.unpack("i", struct.pack("f", argument)) if isinstance(argument, float) else [argument]


def execute(launch):
    kernel, programs, args, constants = launch
    source, arguments = specialise(kernel, args, constants)
    if source.hash() not in _entry_points:
        _entry_points[source.hash()] = host.load_kernel(source)
    buffers = GuardedBuffers([argument for argument in arguments if isinstance(argument, torch.Tensor)])
    # A lock and a workspace, which only the NPU's compiler uses, come first. The grid and the program ids come last.
    values = [*_memref(0) * 2, *(slot for a in arguments for slot in _slots(a, buffers)), programs, 1, 1, 0, 0, 0]
    slots = (ctypes.c_int64 * len(values))(*values)
    program_id = ctypes.byref(slots, 8 * (len(values) - 3))
    if host.runtime().run_programs(_entry_points[source.hash()], slots, program_id, programs):
        raise OverrunError(f"{source.name} reached outside a buffer")
    buffers.write_back()


def npu():
    """Inside, a kernel that is launched runs here."""
    return pretend_npu.installed(execute, CORES, CORES)


def _poison(results):
    for result in results if isinstance(results, tuple) else [results]:
        if result is not None:
            result.untyped_storage().fill_(255)


def run(op, args):
    """Results start as NaN, so an element that no kernel writes cannot pass for right."""

    def launcher(results, *args):
        _poison(results)
        kernels_ascend.LAUNCHERS[op.name](results, *args)

    with npu():
        return op.run_launcher(launcher, *args)
