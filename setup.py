"""Puts the kernel sources inside the package, and compiles them too if torch is importable.

It is under `pip install --no-build-isolation .`. Otherwise the first use compiles them.
"""

import importlib.util
import os
import runpy
import shutil
from pathlib import Path
from typing import Any

from setuptools import setup
from setuptools.command.build_py import build_py

# Run by path, since importing the package needs torch.
recipe = runpy.run_path("fusedops/native/recipe.py")


class BuildPyWithSources(build_py):
    def run(self) -> None:
        shutil.rmtree(Path(self.build_lib, "fusedops"), ignore_errors=True)  # Leftovers would be shipped.
        super().run()
        for folder in () if self.editable_mode else recipe["SOURCE_FOLDERS"]:
            shutil.copytree(
                folder, Path(self.build_lib, "fusedops", folder), ignore=shutil.ignore_patterns("__pycache__")
            )


def gpu_backend() -> str | None:
    """The GPU kernels are built now only with a toolkit, and with a GPU or a list of architectures."""
    import torch
    from torch.utils.cpp_extension import CUDA_HOME, ROCM_HOME

    backend, home, compiler = ("hip", ROCM_HOME, "hipcc") if torch.version.hip else ("cuda", CUDA_HOME, "nvcc")
    has_target = os.environ.get(recipe["ARCHITECTURE_VARIABLES"][backend]) or torch.cuda.is_available()
    return backend if has_target and home and Path(home, "bin", compiler).exists() else None


def extension_options() -> dict[str, Any]:
    if importlib.util.find_spec("torch") is None:
        return {"cmdclass": {"build_py": BuildPyWithSources}}

    from torch.utils.cpp_extension import BuildExtension, CppExtension, CUDAExtension

    def extension(backend: str) -> Any:
        library, includes = recipe["Recipe"](backend), recipe["include_flags"]()
        return (CppExtension if backend == "cpu" else CUDAExtension)(
            f"fusedops.native.{library.library_name()}",
            sources=[*library.host_sources(), *filter(None, [library.device_source()])],
            extra_compile_args={"cxx": library.host_flags() + includes, "nvcc": library.device_flags() + includes},
            py_limited_api=True,  # The library uses no Python API at all.
        )

    class BuildApart(BuildExtension):
        def build_extension(self, library: Any) -> None:
            # Both libraries compile the bindings, with different flags.
            shared, self.build_temp = self.build_temp, os.path.join(self.build_temp, library.name)
            super().build_extension(library)
            self.build_temp = shared

    return {
        "ext_modules": [extension(backend) for backend in ("cpu", gpu_backend()) if backend],
        "cmdclass": {"build_py": BuildPyWithSources, "build_ext": BuildApart.with_options(no_python_abi_suffix=True)},
        "options": {"bdist_wheel": {"py_limited_api": "cp310"}},
    }


setup(**extension_options())
