"""Puts the kernel sources inside the package, and compiles them too if torch is importable.

It is under `pip install --no-build-isolation .`. Otherwise the first use compiles them.
"""

import importlib.util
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
        if not self.editable_mode:
            shutil.copytree("csrc", Path(self.build_lib, "fusedops", "csrc"))


def extension_options() -> dict[str, Any]:
    if importlib.util.find_spec("torch") is None:
        return {"cmdclass": {"build_py": BuildPyWithSources}}

    from torch.utils.cpp_extension import BuildExtension, CppExtension

    root = recipe["SOURCE_ROOT"]
    kernels = CppExtension(
        f"fusedops.native.{recipe['library_name']()}",
        sources=[f"csrc/{source}" for source in recipe["sources"]()],
        include_dirs=[str(root)],
        extra_compile_args=list(recipe["FLAGS"]),
        py_limited_api=True,  # The library uses no Python API at all.
    )
    return {
        "ext_modules": [kernels],
        "cmdclass": {
            "build_py": BuildPyWithSources,
            "build_ext": BuildExtension.with_options(no_python_abi_suffix=True),
        },
        "options": {"bdist_wheel": {"py_limited_api": "cp310"}},
    }


setup(**extension_options())
