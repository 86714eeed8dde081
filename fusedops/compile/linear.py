"""A linear layer, with or without a residual add after it."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import optimization_hint

from fusedops.compile import nodes
from fusedops.compile.nodes import argument, example, name
from fusedops.compile.rewrite import Rewrite, require
from fusedops.ops.gemm import down_proj_writeback, out_proj_residual, preshuffle_gemm

# Up to here a GEMM is bound by memory, which our kernel reads faster than a BLAS does.
_FEW_ROWS = 8
# On an accelerator that lasts longer, and beyond it the vendor's library gains more than a fused add saves.
_FEW_ACCELERATOR_ROWS = 16
_NATIVE_ARITHMETIC = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
}


class _Linear(NamedTuple):
    x: Node
    weight: Node
    bias: Node | None
    transposed: bool  # The weight is [K, N].


def _rows(linear: _Linear) -> int:
    return optimization_hint(math.prod(example(linear.x).shape[:-1]))


def _as_linear(node: Any) -> _Linear | None:
    if name(node) == "linear":
        linear = _Linear(nodes.source(node), argument(node, 1, "weight"), argument(node, 2, "bias"), False)
    elif pair := nodes.operands(node, "matmul"):
        linear = _Linear(*pair[0], None, True)
    else:
        return None
    if not (nodes.is_float(linear.x) and nodes.is_float(linear.weight) and example(linear.weight).dim() == 2):
        return None
    along_k = nodes.equal(example(linear.weight).stride(0 if linear.transposed else 1), 1)
    if linear.transposed and not along_k:
        return None  # An ordinary matrix product.
    require(along_k, "the weight is not contiguous along K")
    same_dtype = example(linear.x).dtype == example(linear.weight).dtype == example(node).dtype
    require(same_dtype, "autocast changes its dtype")
    few = example(node).is_cpu or _rows(linear) <= _FEW_ACCELERATOR_ROWS
    require(few, "the vendor's GEMM is expected to be faster for this many rows")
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
    slow_gemm = example(node).is_cpu and _torch_lacks_a_fast_gemm(example(node).dtype)
    require(_rows(linear) <= _FEW_ROWS or slow_gemm, "PyTorch's GEMM is as fast here")
    root = nodes.after_casts(node)
    if example(root).dtype != torch.float32:
        root = node
    return Rewrite("preshuffle_gemm", [root], multiply, (*linear, example(root).dtype))


@functools.cache
def _torch_lacks_a_fast_gemm(dtype: torch.dtype) -> bool:
    capabilities = torch.cpu.get_capabilities()
    return dtype != torch.float32 and not any(capabilities.get(feature) for feature in _NATIVE_ARITHMETIC[dtype])


def multiply(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, dtype: torch.dtype) -> Tensor:
    return preshuffle_gemm(x, weight.T if transposed else weight, bias=bias, out_dtype=dtype)


def add_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, residual: Tensor, dtype: torch.dtype
) -> Tensor:
    weight = weight.T if transposed else weight
    rows = residual.reshape(*x.shape[:-1], weight.shape[0])
    return out_proj_residual(x, weight, rows, bias=bias, out_dtype=dtype).view(residual.shape)


def add_and_copy_back(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, residual: Tensor) -> Tensor:
    return residual.copy_(add_linear(x, weight, bias, transposed, residual, residual.dtype))


def write_back(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, residual: Tensor) -> Tensor:
    weight = weight.T if transposed else weight
    if residual.shape[-1:] != weight.shape[:1]:
        return add_and_copy_back(x, weight, bias, False, residual)
    return down_proj_writeback(x.reshape(*residual.shape[:-1], x.shape[-1]), weight, residual, bias=bias)
