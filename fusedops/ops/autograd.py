"""Fits an op into autograd and `torch.func`. Where there is no derivative, asking for one raises."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fusedops.ops.autocast import without_autocast

is_under_torch_func = torch._C._are_functorch_transforms_active


def with_gradient(
    overload: Any, backward: Callable[..., Any], save: Callable[..., None], *, by_rows: Collection[str] = ()
) -> Callable[..., Any]:
    """Registers an op's gradient and its rule for `vmap`, and returns the function to call it by.

    Args:
        by_rows: for an op with one result, the arguments whose leading dimensions are merely more rows.
    """
    name = overload._opname
    backward = without_autocast(backward)
    torch.library.register_autograd(overload, backward, setup_context=save)
    rows = [argument.name in by_rows for argument in overload._schema.arguments]
    torch.library.register_vmap(overload, functools.partial(_vmap, overload, rows))
    # `torch.func` refuses the function that `register_autograd` makes, which has no separate `setup_context`.
    members = {
        "forward": lambda *args: overload(*args),
        "setup_context": save,
        "backward": backward,
        "jvp": lambda *_: _refuse_forward_mode(name),
    }
    function: Any = type(
        name,
        (torch.autograd.Function,),
        {"generate_vmap_rule": True} | {key: staticmethod(member) for key, member in members.items()},
    )

    def call(*args: Any) -> Any:
        if forward_ad._current_level >= 0:
            _refuse_tangents(name, args)
        if torch.compiler.is_compiling() or torch.is_inference_mode_enabled():
            return overload(*args)
        if is_under_torch_func():
            return function.apply(*args)
        if torch.is_grad_enabled():
            return overload(*args)
        # The registered gradient runs in Python even under `no_grad`, where it costs more than a small kernel.
        with torch._C._AutoDispatchBelowAutograd():
            return overload(*args)

    return call


def without_second_derivative(overload: Any, of: str) -> Callable[..., Any]:
    """For the op that computes the gradient of the op named `of`."""

    def refuse(*_: Any) -> NoReturn:
        raise RuntimeError(f"{of}: gives no gradient for its gradients")

    return with_gradient(overload, refuse, lambda ctx, inputs, output: None)


def refuse_gradients(op: str, *tensors: Tensor | None, of: str = "its inputs") -> None:
    """For inputs whose gradient an op does not compute."""
    if forward_ad._current_level >= 0:
        _refuse_tangents(op, tensors)
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
        raise RuntimeError(f"{op}: gives no gradient for {of}, but one requires grad; detach it or use torch.no_grad()")


def _refuse_tangents(op: str, args: Sequence[Any]) -> None:
    """PyTorch would take the op's derivative to be zero."""
    if any(isinstance(arg, Tensor) and forward_ad.unpack_dual(arg).tangent is not None for arg in args):
        _refuse_forward_mode(op)


def _refuse_forward_mode(op: str) -> NoReturn:
    raise NotImplementedError(
        f"{op}: has no forward-mode derivative; use reverse mode, such as torch.func.vjp or jacrev"
    )


def _vmap(overload: Any, rows: list[bool], info: Any, dims: Sequence[int | None], *args: Any) -> tuple[Any, int]:
    """One call if only the rows are batched, and otherwise a call for each sample."""
    if all(dim is None or is_row for dim, is_row in zip(dims, rows, strict=True)):

        def batch_first(arg: Tensor, dim: int | None) -> Tensor:
            return arg.expand(info.batch_size, *arg.shape) if dim is None else arg.movedim(dim, 0)

        triples = zip(args, dims, rows, strict=True)
        return overload(*(batch_first(a, dim) if is_row and a is not None else a for a, dim, is_row in triples)), 0

    results = [
        overload(*(arg if dim is None else arg.select(dim, sample) for arg, dim in zip(args, dims, strict=True)))
        for sample in range(info.batch_size)
    ]
    if isinstance(results[0], Tensor):
        return torch.stack(results), 0
    return tuple(map(torch.stack, zip(*results, strict=True))), 0
