"""Runs the real bindings here, and their kernels in a process for another processor.

That process runs under qemu-user for Arm, and with its newer instructions emulated for x86. A launch copies its
tensors into shared memory, and points its params at the copies.
"""

import ctypes
import functools
import mmap
import os
import subprocess

import numpy as np
import torch
from gpu.toolchains import find

from . import builds

_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.XPU)
_MEMORY_BYTES, _PARAMS_BYTES = 1 << 30, 4096  # Only the pages that are touched take memory.
# Our name for each instruction set, and the processor that qemu runs it on.
_ARM = {
    "neon": ("portable", "cortex-a53"),
    "neon_dot": ("neon_dot", "neoverse-n1"),
    "neon_i8mm_bf16": ("neon_i8mm_bf16", "max"),
}


class Server:
    def __init__(self, *command, **environment):
        file = os.memfd_create("kernels")
        os.ftruncate(file, _MEMORY_BYTES)
        self._memory = np.frombuffer(mmap.mmap(file, _MEMORY_BYTES), np.uint8)
        self.process = subprocess.Popen(
            [*command, str(file)], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment,
            pass_fds=[file], cwd="/",
        )  # fmt: skip
        os.close(file)
        self.isa, base = self.process.stdout.readline().split()
        self._base, self.instructions = int(base), set()

    def run(self, op, args):
        overload = getattr(torch.ops.fusedops, op.name).default
        library, spans, errors = _library(), [], []
        if not overload.has_kernel_for_dispatch_key(torch._C.DispatchKey.XPU):
            return overload(*args)  # It has no kernel for each instruction set.

        def launch(*arguments):
            try:
                self._launch(_merged(spans), *arguments)
            except Exception as error:  # ctypes would drop it.
                errors.append(error)

        callbacks = {
            "note_memory": ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(lambda *span: spans.append(span)),
            "run_kernel": ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(launch),
        }
        for name, callback in callbacks.items():
            ctypes.c_void_p.in_dll(library, name).value = ctypes.cast(callback, ctypes.c_void_p).value
        result = overload.redispatch(_KEY, *args)
        if errors:
            raise errors[0]
        return result

    def _launch(self, spans, number, params, size):
        words, free, copies = _bytes_at(params, size).view(np.int64), _PARAMS_BYTES, []
        moved = self._memory[:size].view(np.int64)
        moved[:] = words
        for start, end in spans:
            offset = free + (start - free) % 64  # The copy is aligned as the original is.
            copies.append((_bytes_at(start, end - start), self._memory[offset : offset + end - start]))
            moved[(start <= words) & (words < end)] += self._base + offset - start
            free = offset + end - start + 256
            self._memory[free - 256 : free + 64] = 255  # NaN, for a kernel that reads too far.
        for original, copy in copies:
            copy[:] = original
        print(number, file=self.process.stdin, flush=True)
        if not (answer := self.process.stdout.readline()):
            raise ChildProcessError(f"the kernel's process ended with status {self.process.wait()}")
        self.instructions.update(answer.split())
        for original, copy in copies:
            original[:] = copy


def _bytes_at(address, size):
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)


def _merged(spans):
    """Tensors that share memory must share their copy."""
    merged = []
    for start, size in sorted(span for span in spans if span[1]):
        joins = merged and start < merged[-1][1]
        first, end = merged.pop() if joins else (start, start)
        merged.append((first, max(end, start + size)))
    return merged


@functools.cache
def _library():
    return ctypes.CDLL(str(builds.bindings()))


def on_arm(processor, detects=True, **environment):
    return Server(find("qemu-aarch64"), "-cpu", processor, builds.server("arm", detects), **environment)


_servers = {}


def server(name):
    if name not in _servers or _servers[name].process.poll() is not None:
        _servers[name] = on_arm(_ARM[name][1]) if name in _ARM else Server(builds.server("x86"), FUSEDOPS_CPU_ISA=name)
    assert _servers[name].isa == _ARM.get(name, [name])[0]
    return _servers[name]
