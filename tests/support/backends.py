"""What can serve the ops in a test. Tests build CPU tensors, and a dispatch mode takes each call elsewhere."""

import contextlib
import functools
import importlib
import importlib.util
import os
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from fusedops import native
from fusedops.models import devices
from fusedops.ops.registry import CPU_OPS, OPS
from fusedops.weights import layout
from support.oracles import bounds

ISAS = native.cpu_isas()
EMULATED_ISAS = [
    f"emulated {name}"
    for name in ("avx512", "neon", "avx_vnni", "avx512_vnni", "avx512_bf16", "amx", "neon_dot", "neon_i8mm_bf16")
]

# The folder that holds each one's emulator.py and tests.
EMULATORS = {"cpu": "cpu", "cuda": "gpu", "hip": "gpu", "ascend": "ascend"}


def _devices():
    if importlib.util.find_spec("torch_npu"):
        importlib.import_module("torch_npu")
    return [name for name in ("cuda", "npu") if hasattr(torch, name) and getattr(torch, name).is_available()]


DEVICES = _devices()


def is_accelerator(backend):
    return backend not in (*ISAS, *EMULATED_ISAS, "reference")


def flushes_bf16(backend):
    return backend.endswith(("bf16", "amx"))


def use_isa(name):
    """The body of a fixture under which the CPU kernels use one instruction set."""
    with mock.patch.dict(os.environ, FUSEDOPS_CPU_ISA=name), bounds.following(name):
        assert native.select_cpu_isa() == name
        yield name
    native.select_cpu_isa()


class _Serve(TorchDispatchMode):
    def __init__(self, run):
        super().__init__()
        self.run = run

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "fusedops_composed":
            with self:  # The ops within it come here too.
                return function.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **(kwargs or {}))
        if function.namespace != "fusedops":
            return function(*args, **(kwargs or {}))
        return self.run((OPS | CPU_OPS)[function._opname], args)


@contextlib.contextmanager
def served_by(run, device_type="cpu"):
    """Inside, `run(op, args)` serves every op. Weights are packed as on that type of device."""
    targets = {name: target for name, target in layout.TARGETS.items() if name != "cpu"}
    if device_type != "cpu":
        targets["cpu"] = targets[device_type]
    # The CPU's own replay would go round the dispatcher.
    traits = devices.TRAITS["cpu"]._replace(buckets=()) if device_type == "cpu" else devices.Traits()
    with (
        mock.patch.object(layout, "TARGETS", targets),
        mock.patch.dict(devices.TRAITS, cpu=traits),
        _Serve(run),
    ):
        yield


def references():
    def run(op, args):
        op.check(*args)
        return op.run_reference(*args)

    return served_by(run)


@contextlib.contextmanager
def cpu_kernels():
    """Suspends whichever backend is serving."""
    with _disable_current_modes(), served_by(lambda op, args: getattr(torch.ops.fusedops, op.name)(*args)):
        yield


def emulated(name):
    if name in EMULATED_ISAS:
        return served_by(importlib.import_module("cpu.emulator").server(name.split()[1]).run)
    return _as_npu(importlib.import_module("ascend.emulator").run) if name == "ascend" else _as_gpu(name)


@contextlib.contextmanager
def _as_gpu(vendor):
    emulator = importlib.import_module("gpu.emulator")
    with emulator.machine(vendor), served_by(functools.partial(emulator.run, vendor=vendor), "cuda"):
        yield


@contextlib.contextmanager
def _as_npu(run):
    with importlib.import_module("ascend.float8_guard").RefuseFloat8Kernels(), served_by(run, "npu"):
        yield


def on_device(device_type):
    return served_by(functools.partial(_run_on_device, device_type), device_type)


def _run_on_device(device, op, args):
    """Whole storages go there and back, so that strides, alignment, aliasing and stray writes carry over."""
    storages = {}

    def moved(tensor):
        if not isinstance(tensor, torch.Tensor) or not tensor.is_cpu:
            return tensor
        here = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        _, there = storages.setdefault(here.data_ptr(), (here, here.to(device, copy=True)))
        view = torch.empty(0, dtype=tensor.dtype, device=device)
        return view.set_(there.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())

    def fetched(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)

    results = getattr(torch.ops.fusedops, op.name)(*map(moved, args))
    for here, there in storages.values():
        here.copy_(there)
    if isinstance(results, torch.Tensor):
        return fetched(results)
    return results and tuple(map(fetched, results))
