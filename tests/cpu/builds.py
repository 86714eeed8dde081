"""Builds the CPU kernels for other processors, and the bindings that call them. A missing compiler is an error."""

import hashlib
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpu.toolchains import find, run
from torch.utils import cpp_extension

from fusedops.native import build, recipe

HOST, KERNELS = Path(__file__).with_name("host"), recipe.ROOT / "csrc" / "cpu"
CPU = recipe.Recipe("cpu")
# GCC takes the vectors of AVX-512 apart lane by lane on AVX2, and needs minutes for it.
COMPILERS = {"x86": ("clang++-22", "-O1", "-mavx2", "-mfma", "-mf16c", "-Wno-psabi"), "arm": ("aarch64-linux-gnu-g++",)}


def _cached(name, make):
    """Builds once for all processes, and anew when a source changes."""
    files = [*sorted(HOST.rglob("*.*")), Path(__file__)]
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, files)) + CPU.library_name().encode())
    path = build.cache_root() / "emulated" / f"{digest.hexdigest()[:16]}_{name}"
    with build.exclusive(path.with_suffix(".lock")):
        if not path.exists():
            make(path.with_suffix(".part"))
            path.with_suffix(".part").replace(path)
    return path


def _command(family):
    compiler, *flags = COMPILERS[family]
    return find(compiler), *recipe.FLAGS, *flags, f"-I{HOST}", *recipe.include_flags()


def compiled(family, source):
    forced = ("-include", HOST / "emulated.h")
    return _cached(f"{family}_{source.stem}.o", lambda out: run(*_command(family), *forced, "-c", source, "-o", out))


def server(family, detects=False):
    """Unless it `detects` the processor's features, it assumes them all."""
    sources = [KERNELS / "isa/portable.cpp", KERNELS / "dispatch.cpp", HOST / "server.cpp"]
    sources += [KERNELS / "processor.cpp" if detects else HOST / "any_processor.cpp"]
    sources += [HOST / "isa_avx512.cpp", KERNELS / "isa/avx2.cpp"] if family == "x86" else []

    def link(target):
        with ThreadPoolExecutor() as pool:
            objects = list(pool.map(lambda source: compiled(family, source), sources))
        run(*_command(family), "-static", *objects, "-o", target)

    return _cached(f"{family}_server_{detects}", link)


def bindings():
    def make(target):
        with tempfile.NamedTemporaryFile("w", suffix=".cpp") as unit:
            paths = [path for path in CPU.host_sources() if "/cpu/" not in path or "flash_attention" in path]
            unit.writelines(f'#include "{path}"\n' for path in paths)
            unit.flush()
            includes = [f"-I{HOST}", *recipe.include_flags(), *(f"-I{path}" for path in cpp_extension.include_paths())]
            libraries = (f"-L{cpp_extension.library_paths()[0]}", "-ltorch_cpu", "-Wl,-Bsymbolic")
            run("c++", *CPU.host_flags(), *includes, "-O0", "-fPIC", "-shared", unit.name, *libraries, "-o", target)

    return _cached("bindings.so", make)
