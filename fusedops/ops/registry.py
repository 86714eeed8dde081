"""Defines an op, and what serves it until, or unless, a native kernel does."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fusedops import native
from fusedops.checker import Checker, is_strict
from fusedops.gpu import kernels
from fusedops.gpu.routes import ROUTES, Route
from fusedops.native import forking

_library = torch.library.Library("fusedops", "DEF")
_announced_reasons: set[str] = set()


class FallbackWarning(UserWarning):
    """An op is running as plain PyTorch, because no native kernel can serve it."""


@dataclass(frozen=True)
class Op:
    """`fake` checks the arguments and returns empty results. `reference` is the op's specification.

    An op that writes also has `check_memory`, which refuses overlaps and so needs real tensors.
    """

    name: str
    argument_names: list[str]
    fake: Callable[..., Any]
    reference: Callable[..., Any]
    check_memory: Callable[..., None]

    def check(self, *args: Any) -> Any:
        tensors = [(name, a) for name, a in zip(self.argument_names, args, strict=True) if isinstance(a, Tensor)]
        first_name, first = tensors[0]
        for name, tensor in tensors:
            if tensor.device != first.device:
                raise ValueError(
                    f"{self.name}: {name} must be on {first.device} like {first_name}, got {tensor.device}"
                )
            if tensor.layout != torch.strided:
                raise ValueError(f"{self.name}: {name} must be a dense tensor, got {tensor.layout}")
        return self.fake(*args)

    def check_storage(self, *args: Any) -> None:
        for name, tensor in zip(self.argument_names, args, strict=True):
            if isinstance(tensor, Tensor):
                Checker(self.name).storage(name, tensor)

    def load_kernel_or_fall_back(self, *args: Any) -> Any:
        """Runs only where no native kernel is registered, since those take precedence."""
        self.check(*args)
        device_type = _device_type(args)
        reason = native.why_no_kernels(device_type)
        if reason is None:
            if device_type == "npu":
                _register_ascend_launchers()
            if device_type == "cuda":
                register_gpu_tables()
            return getattr(torch.ops.fusedops, self.name)(*args)
        announce_fallback(self.name, reason)
        return self.run_reference(*args)

    def run_reference(self, *args: Any) -> Any:
        """For arguments that have passed `check`."""
        self.check_storage(*args)
        self.check_memory(*args)
        with torch.autocast(_device_type(args), enabled=False):
            return self.reference(*args)

    def run_launcher(self, launcher: Callable[..., None], *args: Any) -> Any:
        """For kernels that are launched from Python: `launcher(results, *args)` fills the empty results."""
        results = self.check(*args)
        self.check_storage(*args)
        self.check_memory(*args)
        try:
            launcher(results, *args)
        except NotImplementedError as error:
            announce_fallback(self.name, str(error))
            return self.run_reference(*args)
        return results

    def run_table(self, route: Route, binding: Any, *args: Any) -> Any:
        """The GPU kernel of an op that has a table."""
        if route.is_small(*args):
            return binding(*args)
        results = self.check(*args)
        self.check_storage(*args)
        self.check_memory(*args)
        with torch._C._DisableAutocast():
            return route.launch(results, *args)


def _device_type(args: tuple[Any, ...]) -> str:
    return next(a for a in args if isinstance(a, Tensor)).device.type


OPS: dict[str, Op] = {}  # Every backend serves these.
CPU_OPS: dict[str, Op] = {}  # On other devices, their public functions call the vendor's library instead.


@functools.cache
def _register_ascend_launchers() -> None:
    for name, op in OPS.items():
        _library.impl(name, functools.partial(op.run_launcher, native.ascend.launchers()[name]), "PrivateUse1")


_gpu_bindings: dict[str, Any] = {}  # It is filled once the GPU's library is loaded.
_registering = forking.new_lock()


def register_gpu_tables() -> None:
    with _registering:
        for name in ROUTES.keys() - _gpu_bindings.keys():
            binding = getattr(torch.ops.fusedops_gpu, name).default
            _library.impl(name, functools.partial(OPS[name].run_table, ROUTES[name], binding), "CUDA")
            _gpu_bindings[name] = binding


def with_shortcut(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """For an op that has a table. A small eager call that nothing watches then skips the way back into Python."""
    is_small, x_index = ROUTES[name].is_small, OPS[name].argument_names.index("x")

    def call(*args: Any) -> Any:
        is_direct = (
            not torch.compiler.is_compiling()
            and name in _gpu_bindings
            and not torch.is_grad_enabled()
            and isinstance(args[x_index], Tensor)
            and args[x_index].is_cuda
            and not torch._C._len_torch_dispatch_stack()
            and not torch._C._are_functorch_transforms_active()
            and forward_ad._current_level < 0
            and is_small(*args)
        )
        return _gpu_bindings[name](*args) if is_direct else function(*args)

    return call


def define(
    schema: str,
    fake: Callable[..., Any],
    reference: Callable[..., Any],
    check_memory: Callable[..., None] = lambda *_: None,
    *,
    cpu_only: bool = False,
) -> Any:
    """Returns the overload to call. Schemas have no defaults, so every callback gets every argument."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    overload = getattr(torch.ops.fusedops, name).default
    op = Op(name, [argument.name for argument in overload._schema.arguments], fake, reference, check_memory)
    (CPU_OPS if cpu_only else OPS)[name] = op
    _library.impl(name, op.load_kernel_or_fall_back, "CompositeExplicitAutograd")
    torch.library.register_fake(overload, op.check, lib=_library)
    if name in ROUTES:
        torch.library.register_fake(kernels.define(schema), op.check, lib=kernels.library)
    return overload


def announce_fallback(name: str, reason: str) -> None:
    if is_strict():
        raise RuntimeError(f"{name}: FUSEDOPS_STRICT forbids falling back to plain PyTorch, and {reason}")
    if reason not in _announced_reasons:
        _announced_reasons.add(reason)
        warnings.warn(f"fusedops is falling back to plain PyTorch, which is slow: {reason}", FallbackWarning, 2)
