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
from pathlib import Path

import torch

from fusedops.native import recipe


class BuildError(RuntimeError):
    """The native library cannot be built here. The message is one line."""


def cache_root() -> Path:
    if chosen := os.environ.get("FUSEDOPS_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fusedops")


def compiler() -> str:
    """The first line of the version of the compiler that torch would use."""
    command = os.environ.get("CXX", "c++")
    try:
        result = subprocess.run([*shlex.split(command), "--version"], capture_output=True, text=True, check=True)
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        raise BuildError(f"the C++ compiler {command!r} does not run (install g++, or set CXX)") from error
    return result.stdout.partition("\n")[0]


def cached_library() -> Path:
    """Where the library for these sources, flags and compiler is, or will be."""
    toolchain = hashlib.sha256(f"{compiler()} {platform.machine()}".encode()).hexdigest()[:8]
    return cache_root() / f"{recipe.library_name()}_{toolchain}.so"


def load_cached() -> Path:
    """Loads the cached library, building it first if there is none."""
    library = cached_library()
    try:
        if not library.exists():
            with _exclusive(library.with_suffix(".lock")):
                if not library.exists():
                    _build_and_load(library)
                    return library
    except OSError as error:
        raise BuildError(f"cannot build in {library.parent} (set FUSEDOPS_CACHE_DIR): {error}") from error
    torch.ops.load_library(str(library))
    return library


@contextlib.contextmanager
def _exclusive(path: Path) -> Iterator[None]:
    """The system frees this lock when its holder dies, unlike the lock file of torch's own builds."""
    import fcntl  # Missing on Windows, where the package must still import.

    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            _say("waiting for another process that is building the kernels")
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _build_and_load(library: Path) -> None:
    """Builds in a folder of its own and publishes by renaming, so no reader sees half a file."""
    from torch.utils.cpp_extension import load_inline  # Slow to import.

    for abandoned in library.parent.glob(f"{library.stem}.build-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    _say(f"building the CPU kernels into {library.parent}; this happens once and takes about a minute")
    start = time.perf_counter()
    with tempfile.TemporaryDirectory(prefix=f"{library.stem}.build-", dir=library.parent) as folder:
        try:
            with _ninja_on_path():
                built = load_inline(
                    library.stem,
                    [f'#include "{source}"' for source in recipe.sources()],
                    extra_cflags=list(recipe.FLAGS),
                    extra_include_paths=[str(recipe.SOURCE_ROOT)],
                    build_directory=folder,
                    is_python_module=False,
                    no_implicit_headers=True,
                )
        except RuntimeError as error:
            log = library.with_suffix(".log")
            log.write_text(str(error))
            raise BuildError(f"the kernels did not compile with {compiler()}; see {log}") from error
        with open(built, "rb") as file:
            os.fsync(file.fileno())
        os.replace(built, library)
    _say(f"built in {time.perf_counter() - start:.0f} s")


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


def _say(message: str) -> None:
    print(f"fusedops: {message}", file=sys.stderr, flush=True)
