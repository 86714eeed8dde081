"""A linear layer whose only use is the cross-entropy of its result."""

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
    head = nodes.before_reshapes_and_casts(logits)
    if name(head) != "linear":
        return None
    x, weight = nodes.source(head), argument(head, 1, "weight")
    if not (nodes.is_float(head) and nodes.is_float(x) and nodes.is_float(weight) and example(weight).dim() == 2):
        return None
    require(argument(head, 2, "bias") is None, "the linear has a bias")
    is_by_token = example(logits).dim() == 2 and nodes.equal(example(logits).shape[1], example(weight).shape[0])
    require(is_by_token, "the logits are not [tokens, classes]")
    require(nodes.is_tensor(target) and example(target).dtype == torch.int64, "the targets are not class indices")
    options = (argument(node, i, keyword) for i, keyword in ((2, "weight"), (3, "size_average"), (5, "reduce")))
    is_plain = all(option is None for option in options) and not argument(node, 7, "label_smoothing")
    require(is_plain, "it has class weights, label smoothing or a deprecated option")
    settings = argument(node, 4, "ignore_index", -100), argument(node, 6, "reduction", "mean")
    dtypes = example(head).dtype, example(node).dtype
    return Rewrite("linear_cross_entropy", [node], loss_of, (x, weight, target, *settings, *dtypes))


def loss_of(
    x: Tensor, weight: Tensor, target: Tensor, ignore_index: int, reduction: str, dtype: torch.dtype,
    out_dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    """`dtype` is the product's. Under autocast, x and the weight are cast to it."""
    rows = x.to(dtype).reshape(len(target), x.shape[-1])
    loss = linear_cross_entropy(rows, weight.to(dtype), target, ignore_index=ignore_index, reduction=reduction)
    return loss.to(out_dtype)
