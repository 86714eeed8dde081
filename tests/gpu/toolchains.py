"""The compilers that check the GPU kernels on a machine without a GPU. One that is missing is an error."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from fusedops.native import recipe

HOST = Path(__file__).with_name("host")
WHEELS = Path(sys.prefix, "cuda-tools")  # Where `make check-cuda` puts NVIDIA's.
SANITIZER_OPTIONS = {"ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"}
SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g1", "-Og")
# Reports every access to host/overlap.h. It cannot be combined with the sanitizers above.
TRACING = ("-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0")


def run(*command, env=None):
    """Returns all that it printed."""
    result = subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=env
    )
    assert result.returncode == 0, result.stdout[-6000:]
    return result.stdout


def find(tool):
    path = shutil.which(tool) or shutil.which(tool, path=WHEELS / "nvidia" / "cu13" / "bin")
    assert path, f"{tool} is missing; docs/developing.md says how to install it"
    return path


def cuda_include():
    plan = run(find("nvcc"), "--dryrun", "-E", "-x", "cu", os.devnull)
    return next(line for line in plan.splitlines() if line.startswith("#$ INCLUDES=")).split('"')[1].removeprefix("-I")


def cuda_home(scratch):
    """A toolkit's layout, as torch expects it. NVIDIA's wheels lack the name by which the linker finds the runtime."""
    home, include = scratch / "cuda", Path(cuda_include()).resolve()
    (home / "lib64").mkdir(parents=True)
    (home / "include").symlink_to(include)
    (home / "bin").symlink_to(Path(find("nvcc")).resolve().parent)
    (home / "lib64" / "libcudart.so").symlink_to(next(include.parent.glob("lib*/libcudart.so.*")))
    return home


def host_command(vendor, *flags):
    """Compiles kernel sources against the emulator's headers, which come first."""
    vendor_headers = ("-isystem", cuda_include()) if vendor == "cuda" else ()
    conversions = ("-mf16c",) if "f16c" in Path("/proc/cpuinfo").read_text() else ()
    options = (
        "-std=c++20",
        "-O1",
        "-fPIC",
        "-fvisibility=hidden",
        "-fno-strict-aliasing",
        "-Wno-attributes",
        "-Wno-psabi",
    )
    return ["c++", *options, *conversions, f"-I{HOST}", *recipe.include_flags(), *vendor_headers, *flags]
