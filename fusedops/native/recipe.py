"""The sources and flags of the native library. setup.py runs this file, so it must not import torch."""

import hashlib
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]

# Inside the package once installed, and beside it in a checkout.
SOURCE_ROOT = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"

FLAGS = (
    "-std=c++20",
    "-O2",
    "-g0",
    "-fvisibility=hidden",
    "-fno-math-errno",
    "-ffp-contract=off",  # Only the FMAs that the source asks for, so that every tile rounds alike.
    "-fno-strict-aliasing",  # Scratch memory is reused as several types.
    "-DTORCH_TARGET_VERSION=0x020a000000000000",  # libtorch's stable ABI as of 2.10
)


def sources() -> list[str]:
    """The files to compile, relative to SOURCE_ROOT."""
    return sorted(path.relative_to(SOURCE_ROOT).as_posix() for path in SOURCE_ROOT.rglob("*.cpp"))


def library_name() -> str:
    """A name that changes with any source or flag, so that a stale library is never loaded."""
    digest = hashlib.sha256(" ".join(FLAGS).encode())
    for path in sorted(SOURCE_ROOT.rglob("*")):
        if path.suffix in (".cpp", ".h"):
            digest.update(path.relative_to(SOURCE_ROOT).as_posix().encode() + b"\0" + path.read_bytes())
    return f"kernels_{digest.hexdigest()[:16]}"
