"""RMSNorm, as `rms_norm` or spelled out, with the add that gives its input."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from fusedops.compile import nodes
from fusedops.compile.nodes import argument, example, name, operands
from fusedops.compile.rewrite import Rewrite, require
from fusedops.ops.norm import add_rms_norm, rms_norm


def match(node: Node) -> Iterator[Rewrite]:
    if (alone := _match_alone(node)) is None:
        return
    total, weight = alone.args
    for x, residual in operands(total, "add"):
        is_plain = all(nodes.is_float(each) and nodes.same_shape(each, total) for each in (x, residual))
        if is_plain and example(residual).dtype == example(total).dtype:
            yield Rewrite("add_rms_norm", [*alone.roots, total], add_rms_norm, (x, residual, weight), alone.kwargs)
            break
    yield alone


def _match_alone(node: Node) -> Rewrite | None:
    if name(node) == "rms_norm":
        return _match_call(node)
    divisions = [(x, root, "sqrt") for x, root in operands(node, "div")]
    for x, root, root_name in [(x, root, "rsqrt") for x, root in operands(node, "mul")] + divisions:
        root = nodes.before_casts(root)
        if name(root) != root_name or not nodes.is_float(x):
            continue
        for mean, eps in operands(nodes.source(root), "add"):
            if (
                _is_mean_square(mean, x)
                and isinstance(example(eps), (int, float, torch.SymFloat))
                and example(eps) >= 0
            ):
                return _with_weight(node, nodes.before_widening(x), eps)
    return None


def _match_call(node: Node) -> Rewrite | None:
    x, weight, eps = nodes.source(node), argument(node, 2, "weight"), argument(node, 3, "eps")
    if not nodes.is_float(x) or not (weight is None or nodes.is_float(weight)):
        return None
    shape = example(argument(node, 1, "normalized_shape"))
    require(not isinstance(shape, (tuple, list)) or len(shape) == 1, "it normalises several dimensions")
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    if weight is None:
        return _with_weight(node, nodes.before_widening(x), eps)
    return _rewrite(nodes.after_casts(node), nodes.before_widening(x), weight, eps)


def _is_mean_square(mean: Any, x: Node) -> bool:
    if name(mean) != "mean" or not nodes.is_last_dim(argument(mean, 1, "dim"), x) or not argument(mean, 2, "keepdim"):
        return False
    square = nodes.source(mean)
    if name(square) == "square":
        factors = [nodes.source(square)]
    elif name(square) == "pow":
        factors = [base for base, power in operands(square, "pow") if isinstance(power, (int, float)) and power == 2]
    else:
        factors = [first for first, _ in operands(square, "mul")]
    return bool(factors) and all(nodes.before_widening(factor) is nodes.before_widening(x) for factor in factors)


def _with_weight(normalized: Node, x: Node, eps: Any) -> Rewrite:
    """Takes in the multiplication by a weight, if that is all that happens to the result."""
    root = nodes.after_casts(normalized)
    users = nodes.data_users(root)
    for own, weight in operands(users[0], "mul") if len(users) == 1 else []:
        if own is root and nodes.is_float(weight) and nodes.equal(example(weight).shape, example(x).shape[-1:]):
            return _rewrite(nodes.after_casts(users[0]), x, nodes.before_widening(weight), eps)
    return _rewrite(root, x, None, eps)


def _rewrite(root: Node, x: Node, weight: Node | None, eps: Any) -> Rewrite:
    require(nodes.is_float(root) and example(x).dim() > 0, "its result is not bf16, fp16 or fp32")
    return Rewrite("rms_norm", [root], rms_norm, (x, weight), {"eps": eps, "out_dtype": example(root).dtype})
