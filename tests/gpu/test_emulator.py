"""The emulator is worth only as much as it catches."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from . import emulator, toolchains

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def faults(vendor, tmp_path_factory):
    program = tmp_path_factory.mktemp("faults") / "faults"
    command = toolchains.host_command(vendor, *toolchains.SANITIZERS, f"-DFOR_{vendor.upper()}")
    toolchains.run(*command, HERE / "faults.cpp", toolchains.HOST / "device.cpp", "-o", program)
    return program


@pytest.mark.parametrize(
    ("fault", "symptom"),
    [
        ("none", "right"),
        ("missing barrier", "read poison"),
        ("missing wait", "read poison"),
        ("shared overrun", "AddressSanitizer: use-after-poison"),
        ("global overrun", "AddressSanitizer: heap-buffer-overflow"),
        ("misaligned load", "misaligned"),
        ("divergent shuffle", "error: the lanes of a warp diverged"),
        ("huge grid", "outside the device's limits"),
        ("huge block", "outside the device's limits"),
        ("huge shared memory", "outside the device's limits"),
        ("wrong stream", "not on the current stream"),
    ],
)
def test_a_fault_is_caught(faults, fault, symptom):
    result = subprocess.run(
        [faults, fault], capture_output=True, text=True, env=os.environ | toolchains.SANITIZER_OPTIONS
    )
    assert symptom in result.stdout + result.stderr


@pytest.fixture(scope="module")
def overlap_faults(tmp_path_factory):
    folder, command = tmp_path_factory.mktemp("overlap"), toolchains.host_command("cuda")
    toolchains.run(*command, *toolchains.TRACING, "-c", HERE / "overlap_faults.cpp", "-o", folder / "kernels.o")
    toolchains.run(*command, folder / "kernels.o", toolchains.HOST / "device.cpp", "-o", folder / "faults")
    return folder / "faults"


@pytest.mark.vendor("cuda")
@pytest.mark.parametrize(
    ("fault", "symptom"),
    [
        ("none", "right"),
        ("early write", "before its wait, the kernel wrote"),
        ("one thread writes without waiting", "before its wait, the kernel wrote"),
        ("early read", "before its wait, the kernel read"),
        ("early read from further back", "before its wait, the kernel read"),
        ("early read of one element", "before its wait, the kernel read"),
        ("no wait", "never waited"),
    ],
)
def test_a_fault_in_the_overlap_is_caught(overlap_faults, fault, symptom):
    assert symptom in subprocess.run([overlap_faults, fault], capture_output=True, text=True).stdout


@pytest.mark.vendor("cuda")
def test_the_mma_layout_is_cutes(tmp_path):
    cuda = toolchains.cuda_include()
    includes = (toolchains.WHEELS / "cutlass_library" / "source" / "include", cuda, f"{cuda}/cccl")
    flags = [f"-I{path}" for path in includes]
    toolchains.run(
        "c++", "-std=c++20", *flags, "-iquote", toolchains.HOST, HERE / "cute_layouts.cpp", "-o", tmp_path / "compare"
    )
    assert toolchains.run(tmp_path / "compare") == "18432 of 18432\n"


def test_under_address_and_undefined_behaviour_sanitizers(vendor):
    """Every case with odd sizes, random strides and bad indices; not those that are merely large."""
    if vendor == "hip" and os.environ.get("ALL_TARGETS") != "1":
        pytest.skip("the vendors share their kernels, so AMD's build of them needs ALL_TARGETS=1")
    emulator.library(vendor, sanitized=True)
    preload = [toolchains.run("c++", f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so")]
    environment = os.environ | toolchains.SANITIZER_OPTIONS | {"LD_PRELOAD": " ".join(preload), "EXAMPLES": "12"}
    # The emulator links two libraries into one, and each has its own `zeros`.
    environment["ASAN_OPTIONS"] += ":detect_odr_violation=0"
    files = [HERE.parent / "ops" / f"test_{name}.py" for name in ("cases", "properties", "accelerators")]
    files += [HERE / "test_lean.py", HERE / "test_vendor.py", HERE / "test_hopper.py"]
    chosen = "not 70000 and not 9728 and not 1061 and not 1100 and not qwen3 and not model_size and not wait"
    chosen += " and not planted and not a_models and not eager_call and not scratch"
    command = [sys.executable, "-m", "pytest", f"--emulate={vendor}", "-sx", "-k", chosen, *files]
    assert " passed" in toolchains.run(*command, env=environment)
