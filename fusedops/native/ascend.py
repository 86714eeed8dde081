"""Finds the Ascend launchers, which are Python. Triton is imported only when an NPU asks for them."""

import functools
import importlib.util
import sys
from collections.abc import Callable, Mapping

from fusedops.native import recipe
from fusedops.native.build import BuildError

_MODULE = "fusedops.kernels_ascend"


@functools.cache
def launchers() -> Mapping[str, Callable[..., None]]:
    """By op name. Raises BuildError if they cannot run here."""
    try:
        importlib.import_module("torch_npu")
        # By path, since in a checkout the folder lies beside the package.
        spec = importlib.util.spec_from_file_location(_MODULE, recipe.ROOT / "kernels_ascend" / "__init__.py")
        assert spec is not None
        assert spec.loader is not None
        module = sys.modules[_MODULE] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise BuildError(f"the Ascend kernels need torch_npu and triton-ascend: {error}") from error
    return module.LAUNCHERS


def is_composition(op: str) -> bool:
    return launchers()[op].__module__.endswith(".compositions")
