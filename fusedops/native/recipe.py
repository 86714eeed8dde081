"""The sources and flags of the native libraries. setup.py runs this file, so it must not import torch."""

import hashlib
from pathlib import Path
from typing import NamedTuple

_PACKAGE = Path(__file__).resolve().parents[1]

# The source folders are inside the package once it is installed, and beside it in a checkout.
SOURCE_FOLDERS = ("csrc", "kernels_cuda", "kernels_hip", "kernels_ascend")
ROOT = _PACKAGE if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent

FLAGS = (
    "-std=c++20",
    "-O2",
    "-g0",
    "-fvisibility=hidden",
    "-fno-math-errno",
    "-ffp-contract=off",  # Only the FMAs that the source asks for, so that every tile rounds alike.
    "-fno-strict-aliasing",  # Scratch memory is reused as several types.
    "-Werror=switch",  # A new weight format must be handled everywhere.
    "-DTORCH_TARGET_VERSION=0x020a000000000000",  # libtorch's stable ABI as of 2.10
)

_DEVICE_SOURCES = {
    "cuda": "kernels_cuda/kernels.cu",
    "hip": "kernels_hip/kernels.hip",
    "sm90": "kernels_cuda/sm90/kernels.cu",
}
_NVCC_FLAGS = ("--expt-relaxed-constexpr", "-Xcompiler=-fvisibility=hidden")
_DEVICE_FLAGS = {
    "cuda": _NVCC_FLAGS,
    "sm90": (*_NVCC_FLAGS, "-gencode=arch=compute_90a,code=sm_90a"),  # Given a target, torch adds none of its own.
    # `load_inline` also gives hipcc the host's flags, and `setup.py` does not. These come later, and settle them all.
    "hip": ("-fvisibility=hidden", "-fno-strict-aliasing", "-fno-math-errno", "-ffp-contract=fast-honor-pragmas"),
}

# torch reads these itself, and without them builds for the GPUs that it sees.
ARCHITECTURE_VARIABLES = {"cuda": "TORCH_CUDA_ARCH_LIST", "hip": "PYTORCH_ROCM_ARCH"}


def include_flags() -> list[str]:
    return [f"-I{ROOT / 'csrc'}", f"-I{ROOT}"]


class Recipe(NamedTuple):
    """One library: the bindings and the kernels of `"cpu"`, `"cuda"` or `"hip"`, or only the kernels of `"sm90"`.

    Paths are relative to ROOT.
    """

    backend: str

    def host_sources(self) -> list[str]:
        return [path for path in self._files() if path.endswith(".cpp")]

    def instruction_set_sources(self) -> list[str]:
        """The host sources that hold the CPU's kernels. They need no torch, and take most of the build's time."""
        return [path for path in self.host_sources() if Path(path).parent.name == "isa"]

    def host_flags(self) -> list[str]:
        return [*FLAGS] if self.backend == "cpu" else [*FLAGS, "-DFUSEDOPS_GPU", "-DUSE_CUDA"]

    def device_source(self) -> str | None:
        return _DEVICE_SOURCES.get(self.backend)

    def device_flags(self) -> list[str]:
        return [] if self.backend == "cpu" else ["-std=c++20", "-O3", *_DEVICE_FLAGS[self.backend]]

    def library_name(self) -> str:
        """A name that changes with any source or flag, so that a stale library is never loaded."""
        digest = hashlib.sha256(" ".join([*self.host_flags(), *self.device_flags()]).encode())
        for path in self._files():
            digest.update(path.encode() + b"\0" + (ROOT / path).read_bytes())
        return f"{self.backend}_kernels_{digest.hexdigest()[:16]}"

    def _files(self) -> list[str]:
        vendor = "cuda" if self.backend == "sm90" else self.backend
        foreign = {"cpu": {"gpu"}, "sm90": {"cpu", "bindings"}}.get(self.backend, {"cpu", "sm90"})
        found = (path.relative_to(ROOT) for top in ("csrc", f"kernels_{vendor}") for path in (ROOT / top).rglob("*"))
        return sorted(
            p.as_posix() for p in found if p.suffix in (".cpp", ".h", ".cu", ".hip") and foreign.isdisjoint(p.parts)
        )
