"""A linear layer, alone or with a residual add or SwiGLU after it."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from fusedops.compile import nodes, swiglu
from fusedops.compile.nodes import argument, example, name
from fusedops.compile.rewrite import NearMiss, Rewrite, require
from fusedops.ops.composition import torch_lacks_a_fast_gemm
from fusedops.ops.gemm import down_proj_writeback, out_proj_residual, preshuffle_gemm, swiglu_gemm

# Up to here a GEMM is bound by memory, which our kernel reads faster than a BLAS does.
_FEW_ROWS = 8
# Beyond this, a vendor's library that has instructions for 16-bit products gains more than a fused add saves.
_FEW_ROWS_FOR_A_VENDOR = 16
# Beyond this, a BLAS gains more in fp32 by packing the weight for each call.
_FEW_ROWS_FOR_A_BLAS = 256


class _Linear(NamedTuple):
    x: Node
    weight: Node
    bias: Node | None
    transposed: bool  # The weight is [K, N].
    dtype: torch.dtype  # Of the product. Under autocast, x and the weight are cast to it.


def _rows(linear: _Linear) -> float:
    """For symbolic sizes, as many as were traced, without a guard. Those that depend on data count as many."""
    rows = math.prod(example(linear.x).shape[:-1])
    hint = rows.node.hint if isinstance(rows, torch.SymInt) else rows
    return math.inf if hint is None else int(hint)


def _as_linear(node: Any) -> _Linear | None:
    if not nodes.is_float(node):
        return None
    if name(node) == "linear":
        linear = _Linear(
            nodes.source(node), argument(node, 1, "weight"), argument(node, 2, "bias"), False, example(node).dtype
        )
    elif name(node) == "addmm" and len(node.args) == 3 and not node.kwargs:
        x, weight, bias = (argument(node, position, "") for position in (1, 2, 0))
        linear = _Linear(x, weight, bias, True, example(node).dtype)
    elif pair := nodes.operands(node, "matmul"):
        linear = _Linear(*pair[0], None, True, example(node).dtype)
    else:
        return None
    if not (nodes.is_float(linear.x) and nodes.is_float(linear.weight) and example(linear.weight).dim() == 2):
        return None
    along_k = nodes.equal(example(linear.weight).stride(0 if linear.transposed else 1), 1)
    if name(node) == "matmul" and not along_k:
        return None  # An ordinary matrix product.
    require(along_k, "the weight is not contiguous along K")
    matches_a_blas = linear.dtype == torch.float32 and _rows(linear) <= _FEW_ROWS_FOR_A_BLAS
    keeps_up = example(node).is_cpu and (matches_a_blas or torch_lacks_a_fast_gemm(linear.dtype))
    is_few = _rows(linear) <= _FEW_ROWS_FOR_A_VENDOR
    require(keeps_up or is_few, "the vendor's GEMM is expected to be faster for this many rows")
    if linear.bias is not None:
        per_output = nodes.is_float(linear.bias) and nodes.equal(example(linear.bias).shape, example(node).shape[-1:])
        require(per_output, "the bias is not one value per output")
    return linear


def match_residual(node: Node) -> Rewrite | None:
    if name(node) not in ("add", "add_"):
        return None
    first, second = nodes.source(node), argument(node, 1, "other")
    # The later operand first: in x + f(x), x may come from a linear too.
    candidates = sorted((operand for operand in (first, second) if nodes.is_float(operand)), reverse=True)
    for product in candidates:
        residual = first if product is second else second
        linear = _as_linear(nodes.before_reshapes_and_casts(product))
        if linear is None or not nodes.is_float(residual) or residual is product:
            continue
        require(len(node.args) < 3 and node.kwargs.get("alpha", 1) == 1, "the add has an alpha")
        require("out" not in node.kwargs, "the add has an out argument")
        require(nodes.same_shape(residual, product), "the residual is broadcast")
        if name(node) == "add" or product is first:
            root = nodes.after_casts(node)
            return Rewrite("out_proj_residual", [root], add_linear, (*linear, residual, example(root).dtype))
        direct = (
            not example(node).requires_grad
            and example(residual)._base is None  # Inductor can lose the offset of a view that a custom op writes.
            and example(residual).is_contiguous()
            and not any(nodes.shares_storage(residual, operand) for operand in linear[:3])
        )
        op, function = ("down_proj_writeback", write_back) if direct else ("out_proj_residual", add_and_copy_back)
        return Rewrite(op, [node], function, (*linear, residual), writes=True)
    return None


def match_alone(node: Node) -> Rewrite | None:
    if (linear := _as_linear(node)) is None:
        return None
    require(_is_faster_alone(linear), "PyTorch's GEMM is as fast here")
    root = nodes.after_casts(node)
    if example(root).dtype != torch.float32:
        root = node
    return Rewrite("preshuffle_gemm", [root], multiply, (*linear, example(root).dtype))


def match_swiglu(node: Node) -> Iterator[Rewrite]:
    """SwiGLU together with the linear that gives both its halves, or else alone."""
    if (alone := swiglu.match(node)) is None:
        return
    with contextlib.suppress(NearMiss):  # The linear's own pattern reports it.
        linear = _as_linear(alone.args[0]) if alone.kwargs["up"] is None else None
        # The fused op's backward pass would compute the product again.
        if linear is not None and _is_faster_alone(linear) and not example(node).requires_grad:
            options = alone.kwargs["activation"], alone.kwargs["out_dtype"]
            yield Rewrite("swiglu_gemm", alone.roots, multiply_with_swiglu, (*linear, *options))
    yield alone


def _is_faster_alone(linear: _Linear) -> bool:
    return _rows(linear) <= _FEW_ROWS or (example(linear.x).is_cpu and torch_lacks_a_fast_gemm(linear.dtype))


# The rest go into the graph. Each takes the fields of a _Linear first.


def _operands(x: Tensor, weight: Tensor, bias: Any, transposed: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor, Any]:
    return x.to(dtype), (weight.T if transposed else weight).to(dtype), bias


def multiply(*args: Any) -> Tensor:
    x, weight, bias = _operands(*args[:-1])
    return preshuffle_gemm(x, weight, bias=bias, out_dtype=args[-1])


def multiply_with_swiglu(*args: Any) -> Tensor:
    (x, weight, bias), (activation, out_dtype) = _operands(*args[:-2]), args[-2:]
    return swiglu_gemm(x, weight, bias=bias, activation=activation, out_dtype=out_dtype)


def add_linear(*args: Any) -> Tensor:
    (x, weight, bias), (residual, out_dtype) = _operands(*args[:-2]), args[-2:]
    rows = residual.reshape(*x.shape[:-1], weight.shape[0])
    return out_proj_residual(x, weight, rows, bias=bias, out_dtype=out_dtype).view(residual.shape)


def add_and_copy_back(*args: Any) -> Tensor:
    residual = args[-1]
    return residual.copy_(add_linear(*args, residual.dtype))


def write_back(*args: Any) -> Tensor:
    (x, weight, bias), residual = _operands(*args[:-1]), args[-1]
    if residual.shape[-1:] != weight.shape[:1]:
        return add_and_copy_back(*args)
    return down_proj_writeback(x.reshape(*residual.shape[:-1], x.shape[-1]), weight, residual, bias=bias)
