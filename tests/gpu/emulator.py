"""Runs the real GPU bindings, launchers and kernels on CPU tensors, over the emulated device in host/."""

import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import os
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils import cpp_extension
from torch.utils._pytree import tree_leaves

from fusedops import native
from fusedops.native import build, recipe
from fusedops.ops import registry
from fusedops.weights import layout

from . import pretend, stand_ins, toolchains, training_stand_ins
from .toolchains import HOST

# The emulator has one library, which for NVIDIA also holds the kernels that are really a library of Hopper's own.
_BACKENDS = {"cuda": ("cuda", "sm90"), "hip": ("hip",)}
_GPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
_on_the_host = torch.library.Library("fusedops_gpu", "IMPL")


def _cached(name, inputs, make):
    """Builds once for all processes, and anew when one of the inputs changes. Each is a file or a text."""
    parts = (
        each.read_bytes() if isinstance(each, Path) else each.encode() for each in (*inputs, Path(toolchains.__file__))
    )
    path = build.cache_root() / "emulated" / f"{hashlib.sha256(b''.join(parts)).hexdigest()[:16]}_{name}"
    with build.exclusive(path.with_suffix(".lock")):
        if not path.exists():
            make(path.with_suffix(".part"))
            path.with_suffix(".part").replace(path)
    return path


def _object(command, source):
    """Only the headers that the source includes count as its inputs, so an edit rebuilds no more than it must."""
    command = [*command, "-x", "c++", source]
    headers = [Path(word) for word in toolchains.run(*command, "-MM").split()[1:] if word != "\\"]
    flags = " ".join(flag for flag in map(str, command[:-1]) if not flag.startswith("-I"))
    return _cached("object.o", [flags, *headers], lambda target: toolchains.run(*command, "-c", "-o", target))


def _bindings():
    """They are the same for both vendors."""
    bindings = recipe.Recipe("cuda")
    text = "".join(f'#include "{source}"\n' for source in bindings.host_sources())
    includes = [*recipe.include_flags(), *(f"-isystem{path}" for path in cpp_extension.include_paths())]
    unit = _cached("bindings.cpp", [text], lambda target: target.write_text(text))
    return _object(["c++", *bindings.host_flags(), *includes, "-O0", "-fPIC"], unit)


@functools.cache
def library(vendor, sanitized=False):
    backends = _BACKENDS[vendor]
    flags = toolchains.SANITIZERS if sanitized else ()
    command = toolchains.host_command(vendor, *flags)
    tracing = toolchains.TRACING if vendor == "cuda" and not sanitized else ()

    def link(target):
        with ThreadPoolExecutor(2) as pool:
            sources = [recipe.ROOT / recipe.Recipe(backend).device_source() for backend in backends]
            objects = [pool.submit(_object, [*command, *tracing], source) for source in sources]
            objects += [pool.submit(_bindings), pool.submit(_object, [*command, "-O2"], HOST / "device.cpp")]
        # Each set of kernels has its own `zeros`.
        options = (f"-L{cpp_extension.library_paths()[0]}", "-ltorch_cpu", "-Wl,-Bsymbolic,-z,muldefs")
        toolchains.run(*command, "-shared", *(each.result() for each in objects), *options, "-o", target)

    inputs = [*(recipe.Recipe(backend).library_name() for backend in backends), *flags, *sorted(HOST.rglob("*.*"))]
    return _cached("library.so", inputs, link)


@functools.cache
def device(vendor):
    """The emulator's controls. Loading it registers the GPU's kernels, so a process can have only one."""
    controls = ctypes.CDLL(str(library(vendor, sanitized="libasan" in os.environ.get("LD_PRELOAD", ""))))
    controls.take_launch_log.restype = ctypes.c_char_p
    controls.note_outside_write.argtypes = controls.watch.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
    controls.take_watched_bytes.restype = ctypes.c_int64
    torch.ops.fusedops_gpu_runtime.register_kernels()
    registry.register_gpu_tables()
    # A table hands its tensors on to these ops, and here they are CPU tensors.
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("fusedops_gpu::"):
            overload = getattr(torch.ops.fusedops_gpu, name.partition("::")[2]).default
            _on_the_host.impl(overload, functools.partial(overload.redispatch, _GPU_KEY), "CPU")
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


@contextlib.contextmanager
def without_running(vendor):
    """Inside, launches and the vendor's calls are checked and logged, and that is all."""
    with _setting(device(vendor).set_running, 0), mock.patch.object(stand_ins, "computes", False):
        yield


def bytes_read(vendor, tensor, call):
    """How many bytes of the tensor, or with None of any memory, the kernels of `call()` load. Repeats count."""
    device(vendor).watch(*((0, 2**63) if tensor is None else (tensor.data_ptr(), tensor.nbytes)))
    call()
    return device(vendor).take_watched_bytes()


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


def _launch(overload, args):
    assert overload.has_kernel_for_dispatch_key(torch._C.DispatchKey.CUDA), "the CPU's kernel would serve it"
    with mock.patch.dict(layout.TARGETS, cpu=layout.Target.GPU):  # A table checks the weight, and sees a CPU tensor.
        return overload.redispatch(_GPU_KEY, *args)


def run(op, args, vendor):
    """Runs one op on CPU tensors, as if the kernel just before it had written all that it may."""
    arguments = dict(zip(op.argument_names, args, strict=True))
    early = _readable_early(op, arguments)
    _note_outside_kernel(vendor, [value for name, value in arguments.items() if name not in early])
    return _launch(getattr(torch.ops.fusedops, op.name).default, args)


@functools.cache
def _toolkit(vendor):
    """The home of a pretend compiler, which can only give its version. That is the path of the emulator's library."""
    version = f"#!/bin/sh\necho {shlex.quote(device(vendor)._name)}\n"

    def make(home):
        (home / "bin").mkdir(parents=True, exist_ok=True)
        for name in ("nvcc", "hipcc"):
            (home / "bin" / name).write_text(version)
            (home / "bin" / name).chmod(0o755)

    return str(_cached("toolkit", [version], make))


@functools.cache
def _fill_build_cache(vendor):
    """Links the emulator's library into the cache, as if the pretend compiler had built it there."""
    for backend in _BACKENDS[vendor]:
        target = build.cached_library(recipe.Recipe(backend))
        with build.exclusive(target.with_suffix(".lock")):
            if not target.with_suffix(".size").exists():
                target.symlink_to(device(vendor)._name)
                target.with_suffix(".size").write_text(str(target.stat().st_size))


@contextlib.contextmanager
def machine(vendor):
    """Inside, PyTorch reports that vendor's GPU, and has its libraries and its compiler."""
    native.load("cpu")
    with (
        mock.patch.multiple(cpp_extension, CUDA_HOME=_toolkit(vendor), ROCM_HOME=_toolkit(vendor)),
        pretend.machine({"cuda": "H100", "hip": "MI355X"}[vendor]),
        stand_ins.installed(),
    ):
        _fill_build_cache(vendor)
        yield


@functools.cache
def _load_device_guard():
    source = Path(pretend.__file__).with_name("guard.cpp")

    def build_guard(target):
        flags = [f"-I{path}" for path in cpp_extension.include_paths()] + [f"-L{cpp_extension.library_paths()[0]}"]
        toolchains.run("c++", "-std=c++20", "-fPIC", "-shared", source, *flags, "-lc10", "-ltorch_cpu", "-o", target)

    return ctypes.CDLL(str(_cached("guard.so", [torch.__version__, source], build_guard)))


@contextlib.contextmanager
def training(vendor):
    """Inside, the pretend device also runs backward passes, and the vendor's kernels that training calls."""
    guard = _load_device_guard()
    guard.swap_hooks()
    try:
        with (
            torch.autograd.set_multithreading_enabled(False),
            training_stand_ins.installed(),
        ):
            yield
    finally:
        guard.swap_hooks()


def _triton():
    """Only a GPU's build of torch comes with it."""
    if importlib.util.find_spec("triton") is None:
        return contextlib.nullcontext()
    return importlib.import_module(".triton_interpreter", __package__).installed()


@contextlib.contextmanager
def pretend_device(vendor):
    """Inside, "cuda" is the pretend device. Its ops overlap the kernels that really came before, PyTorch's included."""

    def run_kernel(overload, args, kwargs):
        if overload.namespace.startswith("fusedops"):
            results = _launch(overload, args)
            return results if stand_ins.computes or overload._opname != "sample_tokens" else results.zero_()
        results = training_stand_ins.KERNELS.get(overload, overload)(*args, **kwargs)
        _note_outside_kernel(vendor, tree_leaves(results))
        return results

    _load_device_guard()
    _note_outside_kernel(vendor, [])
    with machine(vendor), pretend.device_kernels(run_kernel), _triton():
        yield
