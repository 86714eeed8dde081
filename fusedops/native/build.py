"""The first-use build, into a cache that other processes may be filling or reading at the same time."""

import contextlib
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from fusedops.native import gpu, recipe
from fusedops.native.recipe import Recipe


class BuildError(RuntimeError):
    """The native library cannot be built here. The message is one line."""


def cache_root() -> Path:
    if chosen := os.environ.get("FUSEDOPS_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fusedops")


def _version(command: str, advice: str) -> str:
    try:
        return subprocess.run([*shlex.split(command), "--version"], capture_output=True, text=True, check=True).stdout
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        raise BuildError(f"the C++ compiler {command!r} does not run ({advice})") from error


def compiler() -> str:
    """The first line of the version of the compiler that torch would use."""
    return _version(os.environ.get("CXX", "c++"), "install g++, or set CXX").partition("\n")[0]


def _gpu_toolchain() -> str:
    advice = "install ROCm, or set ROCM_HOME" if torch.version.hip else "install the CUDA toolkit, or set CUDA_HOME"
    if (path := gpu.compiler()) is None:
        raise BuildError(f"there is no GPU compiler ({advice})")
    return f"{_version(shlex.quote(str(path)), advice)} {gpu.architectures()} {torch.version.hip or torch.version.cuda}"


def cached_library(source: Recipe) -> Path:
    """Where the library for these sources, flags, compilers and architectures is, or will be."""
    toolchain = f"{compiler()} {platform.machine()}" + ("" if source.backend == "cpu" else _gpu_toolchain())
    return cache_root() / f"{source.library_name()}_{hashlib.sha256(toolchain.encode()).hexdigest()[:8]}.so"


def load_cached(source: Recipe) -> Path:
    """Loads the cached library, building it first if there is none."""
    library = cached_library(source)
    try:
        if not _is_whole(library):
            with exclusive(library.with_suffix(".lock")):
                if not _is_whole(library):
                    _build_and_load(source, library)
                    return library
    except OSError as error:
        raise BuildError(f"cannot build in {library.parent} (set FUSEDOPS_CACHE_DIR): {error}") from error
    torch.ops.load_library(str(library))
    return library


def _is_whole(library: Path) -> bool:
    """Loading a file that was cut short, as by a full disk or a broken copy, would kill the process."""
    try:
        return library.with_suffix(".size").read_bytes() == b"%d" % library.stat().st_size
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def exclusive(path: Path, work: str = "building the kernels") -> Iterator[None]:
    """The system frees this lock when its holder dies, unlike the lock file of torch's own builds."""
    lock = FileLock(path)
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        say(f"waiting for another process that is {work}")
        held = lock.acquire()
    with held:
        yield


def _build_and_load(source: Recipe, library: Path) -> None:
    """Builds in a folder of its own and publishes by renaming, so no reader sees half a file."""
    from torch.utils.cpp_extension import load_inline  # Slow to import.

    for abandoned in library.parent.glob(f"{library.stem}.build-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    name = source.backend.upper()
    say(f"building the {name} kernels into {library.parent}; this happens once and takes about a minute")
    # As flags, since on ROCm torch rewrites the headers that it finds through its own list of include paths.
    includes = [shlex.quote(flag) for flag in recipe.include_flags()]
    start, apart = time.perf_counter(), source.instruction_set_sources()
    with tempfile.TemporaryDirectory(prefix=f"{library.stem}.build-", dir=library.parent) as folder:
        try:
            with _ninja_on_path():
                built = load_inline(
                    library.stem,
                    [f'#include "{path}"' for path in source.host_sources() if path not in apart],
                    [f'#include "{path}"' for path in [source.device_source()] if path],
                    extra_cflags=source.host_flags() + includes,
                    extra_cuda_cflags=source.device_flags() + includes,
                    extra_ldflags=[shlex.quote(path) for path in _compile_side_by_side(source, apart, folder)],
                    build_directory=folder,
                    is_python_module=False,
                    no_implicit_headers=True,
                )
        except (RuntimeError, ValueError) as error:  # The second for an architecture that torch does not know.
            log = library.with_suffix(".log")
            log.write_text(str(error))
            raise BuildError(f"the {name} kernels did not compile with {compiler()}; see {log}") from error
        except OSError as error:
            if not error.__cause__:
                raise
            raise BuildError(f"the {name} kernels were built, but do not load: {error.__cause__}") from error
        with open(built, "rb") as file:
            os.fsync(file.fileno())
        os.replace(built, library)
        library.with_suffix(".size").write_text(str(library.stat().st_size))
    say(f"built in {time.perf_counter() - start:.0f} s")


def _compile_side_by_side(source: Recipe, paths: list[str], folder: str) -> list[str]:
    """Returns the object files. `load_inline` would join the sources into one, and so use a single core."""

    def compile_one(path: str) -> str:
        target, flags = str(Path(folder, f"{Path(path).stem}.o")), [*source.host_flags(), *recipe.include_flags()]
        command = [
            *shlex.split(os.environ.get("CXX", "c++")),
            *flags,
            "-fPIC",
            "-c",
            str(recipe.ROOT / path),
            "-o",
            target,
        ]
        if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise RuntimeError(result.stderr)
        return target

    # With more compilers than cores, the longest source would be slowed down and then finish alone.
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(compile_one, paths))


@contextlib.contextmanager
def _ninja_on_path() -> Iterator[None]:
    """torch looks for ninja on PATH, which lacks it when a virtual environment was not activated."""
    import ninja

    original = os.environ.get("PATH", os.defpath)
    os.environ["PATH"] = os.pathsep.join(filter(None, [original, ninja.BIN_DIR]))
    try:
        yield
    finally:
        os.environ["PATH"] = original


def say(message: str) -> None:
    print(f"fusedops: {message}", file=sys.stderr, flush=True)
