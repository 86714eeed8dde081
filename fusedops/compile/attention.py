"""Attention as `scaled_dot_product_attention`, or with one query per row also spelled out."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fusedops.compile import nodes
from fusedops.compile.nodes import argument, equal, example, name, operands
from fusedops.compile.repeat import unrepeated
from fusedops.compile.rewrite import Rewrite, require
from fusedops.ops.attention import MAX_HEAD_DIM, flash_decode_attention
from fusedops.ops.flash_attention import beats_sdpa, flash_attention


def match(node: Node) -> Rewrite | None:
    if name(node) != "scaled_dot_product_attention":
        return _match_spelled_out(node)
    q, k, v, mask = (argument(node, i, keyword) for i, keyword in enumerate(("query", "key", "value", "attn_mask")))
    scale, is_causal = argument(node, 6, "scale"), argument(node, 5, "is_causal")
    require(not argument(node, 4, "dropout_p"), "it has dropout")
    _require_heads(q, k, v)
    if equal(example(q).shape[2], 1):
        require(not is_causal, "is_causal lets a single query see only the first key")
        return _rewrite(node, q, k, v, mask, False, scale)
    _require_shared_mask(mask)
    # Under a compiler, transformers spells a causal mask out.
    is_faster = beats_sdpa(
        example(node), bool(is_causal) or _differs_between_queries(mask), example(node).requires_grad
    )
    require(is_faster, "the vendor's kernel is expected to be as fast")
    is_square = not is_causal or equal(example(q).shape[2], example(k).shape[2])
    require(is_square, "is_causal counts from the first key, and there are more or fewer keys than queries")
    arguments = (q, *_keys_and_values(node, q, k, v), mask, bool(is_causal), scale, example(node).dtype)
    return Rewrite("flash_attention", [node], attend_with_many_queries, arguments)


def _match_spelled_out(node: Node) -> Rewrite | None:
    if not (product := operands(node, "matmul")):
        return None
    softmax, v = nodes.before_casts(product[0][0]), product[0][1]
    if name(softmax) == "dropout":
        require(name(nodes.before_casts(nodes.source(softmax))) != "softmax", "it has dropout")
    if name(softmax) != "softmax" or not nodes.is_last_dim(argument(softmax, 1, "dim"), softmax):
        return None
    scores, hidden = nodes.before_casts(nodes.source(softmax)), None
    require(name(scores) != "add", "its mask is additive")
    if name(scores) == "masked_fill" and argument(scores, 2, "value") == -math.inf:
        scores, hidden = nodes.source(scores), argument(scores, 1, "mask")
    scores, scale = _without_scale(scores)
    if not (product := operands(nodes.before_casts(scores), "matmul")):
        return None
    (q, q_scale), keys = _without_scale(product[0][0]), product[0][1]
    swapped = name(keys) == "transpose" and all(isinstance(dim, int) for dim in keys.args[1:])
    if not (swapped and {dim % 4 for dim in keys.args[1:]} == {2, 3}) and not (
        name(keys) == "getattr" and keys.args[1] == "mT"
    ):
        return None
    return _rewrite(node, q, nodes.source(keys), v, hidden, True, scale * q_scale)


def _without_scale(node: Any) -> tuple[Any, float]:
    for operation, power in (("mul", 1), ("div", -1)):
        for tensor, factor in operands(node, operation):
            if isinstance(example(factor), (int, float, torch.SymFloat)) and float(example(factor)):
                return tensor, float(example(factor)) ** power  # A symbolic factor is guarded to this value.
    return node, 1.0


def _require_heads(*tensors: Node) -> None:
    require(all(nodes.is_float(t) and example(t).dim() == 4 for t in tensors), "its inputs are not [B, H, S, D]")


def _require_shared_mask(mask: Node | None) -> None:
    if mask is not None:
        require(nodes.is_tensor(mask) and example(mask).dtype == torch.bool, "its mask is additive")
        shared = example(mask).dim() < 3 or equal(example(mask).shape[-3], 1) or equal(example(mask).stride(-3), 0)
        require(shared, "its mask differs between heads")


def _differs_between_queries(mask: Node | None) -> bool:
    has_rows = mask is not None and example(mask).dim() > 1
    return has_rows and not (equal(example(mask).shape[-2], 1) or equal(example(mask).stride(-2), 0))


def _keys_and_values(root: Node, q: Node, k: Node, v: Node) -> tuple[Node, Node]:
    """From before their heads were repeated, if they were."""
    batch, heads, _, features = example(q).shape
    require(nodes.same_shape(k, v) and nodes.same_shape(root, q), "the shapes of q, k and v are unusual")
    require(equal(example(k).shape[0], batch) and equal(heads % example(k).shape[1], 0), "k is broadcast")
    require(0 < features <= MAX_HEAD_DIM, f"its heads have more than {MAX_HEAD_DIM} features")
    keys, values = unrepeated(k), unrepeated(v)
    if keys is not None and values is not None and nodes.same_shape(keys, values):
        k, v = keys, values
    require(all(equal(example(t).stride(3), 1) for t in (k, v)), "k or v is not contiguous along its features")
    return k, v


def _rewrite(root: Node, q: Node, k: Node, v: Node, mask: Node | None, mask_hides: bool, scale: Any) -> Rewrite:
    _require_heads(q, k, v)
    require(equal(example(q).shape[2], 1), "it has more than one query")
    _require_shared_mask(mask)
    arguments = (q, *_keys_and_values(root, q, k, v), mask, mask_hides, scale, example(root).dtype)
    return Rewrite("flash_decode_attention", [root], attend, arguments, differentiable=False)


# The last argument of these two is the result's dtype. Under autocast, the inputs are cast to it.


def attend_with_many_queries(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None, dtype: torch.dtype
) -> Tensor:
    if mask is not None:
        mask = mask[(None,) * (4 - mask.dim())][:, :1].expand(-1, -1, -1, k.shape[2])
    return flash_attention(q.to(dtype), k.to(dtype), v.to(dtype), causal=causal, mask=mask, scale=scale)


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, mask_hides: bool, scale: float | None, dtype: torch.dtype
) -> Tensor:
    q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    if mask is not None:
        mask = mask[(None,) * (4 - mask.dim())][:, 0, 0].expand(k.shape[0], k.shape[2])
        mask = ~mask if mask_hides else mask
    return flash_decode_attention(q[:, :, 0], k, v, mask=mask, scale=scale)[:, :, None]
