"""Runs the real GPU bindings, launchers and kernels on CPU tensors, over the emulated device in host/."""

import ctypes
import functools
import hashlib
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch.utils import cpp_extension

from fusedops.native import build, recipe

from . import toolchains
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
        toolchains.run(*toolchains.host_command(vendor, *flags), "-c", "-x", "c++", source, "-o", target)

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
    return controls


def run(op, args, vendor):
    device(vendor)
    overload = getattr(torch.ops.fusedops, op.name).default
    assert overload.has_kernel_for_dispatch_key(torch._C.DispatchKey.CUDA), "the CPU's kernel would serve it"
    return overload.redispatch(_GPU_KEY, *args)
