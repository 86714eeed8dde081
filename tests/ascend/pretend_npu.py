"""Stands in for torch_npu, and for Triton's driver and launcher, so that our own launch code runs as it is."""

import contextlib
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton

from kernels_ascend import device


class Launch(NamedTuple):
    kernel: Any
    programs: int
    args: tuple
    constants: dict


@contextlib.contextmanager
def installed(run, cube_cores, vector_cores):
    """Inside, the NPU has so many cores, and `run(launch)` gets each launch of a kernel."""

    def launch(kernel, *args, grid, warmup, **constants):
        run(Launch(kernel, *grid, args, constants))

    utils = SimpleNamespace(get_device_properties=lambda _: {"num_aicore": cube_cores, "num_vectorcore": vector_cores})
    with (
        mock.patch.object(triton.JITFunction, "run", launch),
        mock.patch.object(triton.runtime, "driver", SimpleNamespace(active=SimpleNamespace(utils=utils))),
        mock.patch.object(torch, "npu", SimpleNamespace(device=contextlib.nullcontext), create=True),
    ):
        try:
            yield
        finally:
            device.core_count.cache_clear()
