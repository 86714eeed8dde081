"""Triton-Ascend kernels for Huawei's 910B.

An op's launcher is the function of its name in one of these modules. It takes the results that the op's fake allocated,
then the op's arguments, and fills the results.
"""

import importlib
import inspect
import pkgutil
from collections.abc import Callable

from fusedops.ops.registry import OPS

_MODULES = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]

LAUNCHERS: dict[str, Callable[..., None]] = {
    name: function
    for module in _MODULES
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if name in OPS and function.__module__ == module.__name__
}
