"""`silu(gate) * up` or `gelu(gate) * up`, and its quantisation to FP8 in groups."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from fusedops.compile import nodes
from fusedops.compile.nodes import argument, example, name, operands
from fusedops.compile.rewrite import Rewrite, require
from fusedops.dtypes import FP8
from fusedops.ops.fp8 import FP8_MAX, SMALLEST_PEAK
from fusedops.ops.swiglu import swiglu, swiglu_fp8_quant


class _Inputs(NamedTuple):
    x: Node  # The gate, or without `up` the tensor that has both halves.
    up: Node | None
    activation: str


def _gate_of(activated: Any) -> tuple[Node | None, str]:
    """Also returns the name of its activation."""
    activated = nodes.before_casts(activated)
    if name(activated) == "silu":
        require(not argument(activated, 1, "inplace", False), "silu overwrites the gate")
        return nodes.source(activated), "silu"
    if name(activated) == "gelu":
        require(argument(activated, 1, "approximate") == "tanh", "GELU is exact, and not the tanh approximation")
        return nodes.source(activated), "gelu_tanh"
    pairs = operands(activated, "mul")
    gates = (gate for gate, other in pairs if name(other) == "sigmoid" and nodes.source(other) is gate)
    return next(gates, None), "silu"


def _inputs(product: Any) -> _Inputs | None:
    for activated, up in operands(product, "mul"):
        gate, activation = _gate_of(activated)
        if gate is None or not (nodes.is_float(gate) and nodes.is_float(up) and example(gate).dim()):
            continue
        require(nodes.same_shape(gate, up), "up is broadcast")
        narrow_gate, narrow_up = nodes.before_widening(gate), nodes.before_widening(up)
        if joined := nodes.halved(narrow_gate, narrow_up):
            return _Inputs(nodes.before_widening(joined), None, activation)
        if example(narrow_gate).dtype == example(narrow_up).dtype:
            return _Inputs(narrow_gate, narrow_up, activation)
        require(example(gate).dtype == example(up).dtype, "gate and up differ in dtype")
        return _Inputs(gate, up, activation)
    return None


def match(node: Node) -> Rewrite | None:
    if (inputs := _inputs(node)) is None:
        return None
    root = nodes.after_casts(node)
    options = {"up": inputs.up, "activation": inputs.activation, "out_dtype": example(root).dtype}
    return Rewrite("swiglu", [root], swiglu, (inputs.x,), options)


def match_quantized(node: Node) -> Rewrite | None:
    """`(groups * (448 / peak)).to(fp8)` or `(groups / (peak / 448)).to(fp8)`, with `peak / 448` as the scales."""
    if name(node) != "to" or not nodes.is_tensor(node) or example(node).dtype != FP8:
        return None
    scaled = nodes.before_reshapes(nodes.source(node))
    if name(scaled) == "clamp" and _bounds(scaled) == (-FP8_MAX, FP8_MAX):
        scaled = nodes.source(scaled)
    factors = [(groups, factor, 1) for groups, factor in operands(scaled, "mul")]
    for groups, factor, peak_side in factors + [(groups, scale, 0) for groups, scale in operands(scaled, "div")]:
        ratio = operands(nodes.before_reshapes(factor), "div")
        if not (ratio and nodes.is_float(groups) and _is_number(ratio[0][1 - peak_side], FP8_MAX)):
            continue
        product = nodes.before_reshapes_and_casts(groups)
        if (inputs := _inputs(product)) is None:
            continue
        peak, size = nodes.before_reshapes(ratio[0][peak_side]), example(groups).shape[-1]
        require(_is_floored_peak(peak, groups), "its scale is not max(max|y|, 1e-4) / 448")
        per_group = nodes.equal(example(factor).shape, (*example(groups).shape[:-1], 1))
        group_size = next((known for known in (32, 128) if nodes.equal(size, known)), None)
        whole = group_size is not None and nodes.equal(example(product).shape[-1] % group_size, 0)
        require(per_group and whole, "its groups are not 32 or 128 outputs of one row")
        roots = [node, *_scales(peak)]
        require(all(example(root).dtype == torch.float32 for root in roots[1:]), "its scales are not fp32")
        shapes = [_shape_in_terms_of(root, product, group_size or 0) for root in roots]
        return Rewrite("swiglu_fp8_quant", roots, quantize, (*inputs, group_size, shapes), differentiable=False)
    return None


def _is_number(value: Any, number: float) -> bool:
    return isinstance(value, (int, float)) and value == number


def _bounds(clamp: Node) -> tuple[Any, Any]:
    return argument(clamp, 1, "min"), argument(clamp, 2, "max")


def _is_floored_peak(node: Any, groups: Node) -> bool:
    if name(node) not in ("clamp", "clamp_min") or _bounds(node) != (SMALLEST_PEAK, None):
        return False
    peak = nodes.before_reshapes(nodes.before_casts(nodes.source(node)))
    if name(peak) != "amax" or not nodes.is_last_dim(argument(peak, 1, "dim"), groups):
        return False
    magnitude = nodes.before_casts(nodes.source(peak))
    return name(magnitude) == "abs" and nodes.before_casts(nodes.source(magnitude)) is nodes.before_casts(groups)


def _scales(peak: Node) -> list[Node]:
    """Every `peak / 448`, in whatever shape."""
    found = []
    for user in nodes.data_users(peak):
        if nodes.keeps_order(user):
            found += _scales(user)
        elif any(own is peak and _is_number(limit, FP8_MAX) for own, limit in operands(user, "div")):
            found.append(user)
    return found


def _shape_in_terms_of(root: Node, y: Node, group_size: int) -> list[int | str]:
    """Sizes may be symbolic, so each that is not a number is named after what it counts."""
    sizes = _named_sizes(example(y).shape, group_size)

    def named(size: Any) -> int | str:
        if isinstance(size, int):
            return size
        label = next((label for label, known in sizes.items() if nodes.equal(size, known)), None)
        require(label, "its results have an unusual shape")
        return label or ""

    return [named(size) for size in example(root).shape]


def _named_sizes(y_shape: Any, group_size: int) -> dict[str, Any]:
    rows, groups = math.prod(y_shape[:-1]), y_shape[-1] // group_size
    sizes = {"rows": rows, "groups": groups, "all groups": rows * groups, "group": group_size}
    return {f"y{dim}": size for dim, size in enumerate(y_shape)} | sizes


def quantize(
    x: Tensor, up: Tensor | None, activation: str, group_size: int, shapes: list[list[int | str]]
) -> list[Tensor]:
    codes, scales = swiglu_fp8_quant(x, group_size, up=up, activation=activation)
    sizes = _named_sizes(codes.shape, group_size)
    results = [codes, *[scales] * (len(shapes) - 1)]
    return [
        result.view([sizes[size] if isinstance(size, str) else size for size in shape])
        for result, shape in zip(results, shapes, strict=True)
    ]
