"""The portable kernels, cross-compiled for aarch64 and run under qemu-user, against this processor's."""

import io
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from inputs import BF16, FP8, FP16, FP32

from fusedops.native import recipe

CROSS_COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
DTYPES = [FP32, BF16, FP16, FP8]  # In the order of Dtype in csrc/params.h.


def start_build(compiler, program):
    """The x86 instruction sets are left out: here they only make the build slower."""
    sources = [Path(__file__).with_name("kernel_sampler.cpp"), recipe.ROOT / "csrc" / "cpu" / "isa_portable.cpp"]
    return subprocess.Popen([compiler, *recipe.FLAGS, "-static", *recipe.include_flags(), *sources, "-o", program])


def samples(*command):
    output = io.BytesIO(subprocess.check_output(command))
    while header := output.readline():
        name, dtype, size = header.split()
        yield name.decode(), torch.frombuffer(bytearray(output.read(int(size))), dtype=DTYPES[int(dtype)])


@pytest.mark.slow
def test_neon_matches_this_processor(tmp_path):
    if missing := [tool for tool in (CROSS_COMPILER, EMULATOR) if not shutil.which(tool)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {' and '.join(missing)}")
    builds = [start_build("c++", tmp_path / "host"), start_build(CROSS_COMPILER, tmp_path / "arm")]
    assert [build.wait() for build in builds] == [0, 0]

    pairs = list(zip(samples(EMULATOR, tmp_path / "arm"), samples(tmp_path / "host"), strict=True))
    assert len({name for (name, _), _ in pairs}) == 15
    for (name, arm), (_, host) in pairs:
        # NEON's FMA rounds once, so a rare value falls on the other side of a tie.
        close = 1e-5 * host.float().abs().mean()
        apart = (arm.float() - host.float()).abs() - close
        assert (apart <= max(torch.finfo(host.dtype).eps, 1e-5) * host.float().abs()).all(), name
        assert host.dtype == FP32 or (apart > 0).float().mean() < 0.002, name
