"""A linear layer whose only use is the cross-entropy of its result, which may be scaled and capped first."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fusedops.compile import nodes
from fusedops.compile.nodes import argument, example, name
from fusedops.compile.rewrite import Rewrite, require
from fusedops.ops.cross_entropy import linear_cross_entropy


def match(node: Node) -> Rewrite | None:
    if name(node) != "cross_entropy":
        return None
    logits, target = nodes.source(node), argument(node, 1, "target")
    head, logit_scale = _before_scaling(logits)
    softcap = None
    if name(head) == "tanh" and logit_scale > 0:
        softcap, (head, inner_scale) = logit_scale, _before_scaling(nodes.source(head))
        logit_scale = softcap * inner_scale
    if name(head) != "linear":
        return None
    x, weight = nodes.source(head), argument(head, 1, "weight")
    if not (nodes.is_float(head) and nodes.is_float(x) and nodes.is_float(weight) and example(weight).dim() == 2):
        return None
    bias = argument(head, 2, "bias")
    is_by_class = bias is None or (nodes.is_float(bias) and nodes.equal(example(bias).shape, example(weight).shape[:1]))
    require(is_by_class, "the bias is not one value for each class")
    is_by_token = example(logits).dim() == 2 and nodes.equal(example(logits).shape[1], example(weight).shape[0])
    require(is_by_token, "the logits are not [tokens, classes]")
    require(nodes.is_tensor(target) and example(target).dtype == torch.int64, "the targets are not class indices")
    options = (argument(node, i, keyword) for i, keyword in ((2, "weight"), (3, "size_average"), (5, "reduce")))
    require(all(option is None for option in options), "it has class weights or a deprecated option")
    settings = {
        "bias": bias,
        "label_smoothing": argument(node, 7, "label_smoothing", 0.0),
        "logit_scale": logit_scale,
        "softcap": softcap,
        "round_logits": True,  # The linear that this replaces does.
        "ignore_index": argument(node, 4, "ignore_index", -100),
        "reduction": argument(node, 6, "reduction", "mean"),
    }
    require(not isinstance(settings["label_smoothing"], Node), "its label smoothing is not a constant")
    dtypes = example(head).dtype, example(node).dtype
    return Rewrite("linear_cross_entropy", [node], loss_of, (x, weight, target, *dtypes), settings)


def _before_scaling(node: Any) -> tuple[Any, float]:
    """Skips reshapes, casts and constant factors. Returns the node before them, and the product of the factors."""
    node = nodes.before_reshapes_and_casts(node)
    for operation in ("mul", "div"):
        for scaled, constant in nodes.operands(node, operation):
            if isinstance(constant, (int, float)) and 0 < abs(constant) < math.inf:
                source, factor = _before_scaling(scaled)
                return source, factor * constant if operation == "mul" else factor / constant
    return node, 1.0


def loss_of(
    x: Tensor, weight: Tensor, target: Tensor, dtype: torch.dtype, out_dtype: torch.dtype, **settings: Any
) -> Tensor:
    """`dtype` is the product's. Under autocast, x and the weight are cast to it."""
    rows = x.to(dtype).reshape(len(target), x.shape[-1])
    return linear_cross_entropy(rows, weight.to(dtype), target, **settings).to(out_dtype)
