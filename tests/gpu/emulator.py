"""Runs the real GPU bindings, launchers and kernels on CPU tensors, over the emulated device in host/."""

import contextlib
import ctypes
import functools
import hashlib
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils import cpp_extension
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fusedops.native import build, recipe

from . import stand_ins, toolchains
from .toolchains import HOST

_GPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)


def _cached(name, vendor, make):
    """Builds once for all processes, and anew when a source changes."""
    files = [*sorted(HOST.rglob("*.*")), Path(__file__), Path(toolchains.__file__)]
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, files)) + recipe.Recipe(vendor).library_name().encode())
    path = build.cache_root() / "emulated" / f"{digest.hexdigest()[:16]}_{name}"
    with build.exclusive(path.with_suffix(".lock")):
        if not path.exists():
            make(path.with_suffix(".part"))
            path.with_suffix(".part").replace(path)
    return path


def _compile_bindings(vendor, target):
    bindings = recipe.Recipe(vendor)
    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as unit:
        unit.writelines(f'#include "{source}"\n' for source in bindings.host_sources())
        unit.flush()
        includes = [f"-I{path}" for path in cpp_extension.include_paths()]
        toolchains.run(
            "c++",
            *bindings.host_flags(),
            *recipe.include_flags(),
            *includes,
            "-O0",
            "-fPIC",
            "-c",
            unit.name,
            "-o",
            target,
        )


def library(vendor, sanitized=False):
    flags, suffix = (toolchains.SANITIZERS, "_sanitized") if sanitized else ((), "")

    def compile_kernels(target):
        source = recipe.ROOT / recipe.Recipe(vendor).device_source()
        tracing = toolchains.TRACING if vendor == "cuda" and not sanitized else ()
        toolchains.run(*toolchains.host_command(vendor, *flags, *tracing), "-c", "-x", "c++", source, "-o", target)

    def link(target):
        with ThreadPoolExecutor() as pool:
            kernels = pool.submit(_cached, f"kernels{suffix}.o", vendor, compile_kernels)
            bindings = pool.submit(_cached, "bindings.o", vendor, functools.partial(_compile_bindings, vendor))
        inputs = (HOST / "device.cpp", kernels.result(), bindings.result())
        libraries = (f"-L{cpp_extension.library_paths()[0]}", "-ltorch_cpu", "-Wl,-Bsymbolic")
        toolchains.run(*toolchains.host_command(vendor, *flags), "-O2", "-shared", *inputs, *libraries, "-o", target)

    return _cached(f"library{suffix}.so", vendor, link)


@functools.cache
def device(vendor):
    """The emulator's controls. Loading it registers the GPU's kernels, so a process can have only one."""
    controls = ctypes.CDLL(str(library(vendor, sanitized="libasan" in os.environ.get("LD_PRELOAD", ""))))
    controls.take_launch_log.restype = ctypes.c_char_p
    controls.note_outside_write.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
    stand_ins.install()
    return controls


@contextlib.contextmanager
def _setting(swap, value):
    original = swap(value)
    try:
        yield
    finally:
        swap(original)


def chip_of(vendor, multiprocessors):
    return _setting(device(vendor).set_multiprocessors, multiprocessors)


def without_running(vendor):
    """Inside, launches are checked and logged, and that is all."""
    return _setting(device(vendor).set_running, 0)


class Launch(NamedTuple):
    kernel: str
    blocks: int
    overlaps: bool

    @property
    def family(self):
        return self.kernel.partition("<")[0]


def take_launches(vendor):
    """The launches since the last call."""
    lines = device(vendor).take_launch_log().decode().replace("fusedops::gpu::", "").splitlines()
    return [Launch(kernel, int(blocks), flag == "1") for kernel, blocks, flag in (line.split("|") for line in lines)]


def _note_outside_kernel(vendor, written):
    device(vendor).start_outside_kernel()
    for tensor in written:
        if isinstance(tensor, torch.Tensor) and tensor.numel():
            last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            device(vendor).note_outside_write(tensor.data_ptr(), (last + 1) * tensor.element_size())


def _readable_early(op, arguments):
    """The arguments that an op's caller promises to have written well before."""
    if op.name == "qk_norm_rope_attention":
        return {"k_cache", "v_cache", "seq_lens", "block_table"}
    if op.name in ("causal_conv", "delta_net"):
        return {"state", "reads", "writes", "weight", "a_log", "dt_bias", "norm_weight"}
    return {"weight", "weight_scale"} if arguments.get("frozen") else set()


class _NoteTorchKernels(TorchDispatchMode):
    active = False

    def __init__(self, vendor):
        super().__init__()
        self.vendor = vendor

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.namespace == "aten" and not function.is_view and "empty" not in function.name():
            _note_outside_kernel(self.vendor, tree_leaves(result))
        return result


@contextlib.contextmanager
def as_one_stream(vendor):
    """Inside, ops overlap the kernels that really came before them, PyTorch's included."""
    _note_outside_kernel(vendor, [])
    with mock.patch.object(_NoteTorchKernels, "active", True), _NoteTorchKernels(vendor):
        yield


def run(op, args, vendor):
    """Outside `as_one_stream`, an op runs as if the kernel just before it had written all that it may."""
    device(vendor)
    if not _NoteTorchKernels.active:
        arguments = dict(zip(op.argument_names, args, strict=True))
        early = _readable_early(op, arguments)
        _note_outside_kernel(vendor, [value for name, value in arguments.items() if name not in early])
    overload = getattr(torch.ops.fusedops, op.name).default
    assert overload.has_kernel_for_dispatch_key(torch._C.DispatchKey.CUDA), "the CPU's kernel would serve it"
    return overload.redispatch(_GPU_KEY, *args)
