"""RoPE on q and k, and the repeat of KV heads if that comes straight after."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from fusedops.compile import nodes
from fusedops.compile.nodes import argument, equal, example, name, operands
from fusedops.compile.repeat import unrepeated
from fusedops.compile.rewrite import Rewrite, require
from fusedops.ops.rope import rope_repeat

_NEARBY = 80  # Nodes after q's rotation in which to look for k's, and for the repeats.


class _Rotation(NamedTuple):
    root: Node
    x: Node
    cos: Node
    sin: Node
    interleaved: bool


def _joined(node: Any, operation: str) -> Any:
    """The two tensors that a cat or stack joins along the last dimension."""
    if name(node) != operation or not nodes.is_float(node) or not nodes.is_last_dim(argument(node, 1, "dim", 0), node):
        return None
    parts = argument(node, 0, "tensors")
    return parts if isinstance(parts, (tuple, list)) and len(parts) == 2 else None


def _rotate_half_form(node: Node) -> _Rotation | None:
    """x * cos + cat(-x2, x1) * sin"""
    for own, crossed in operands(node, "add"):
        for (x, cos), (turned, sin) in itertools.product(operands(own, "mul"), operands(crossed, "mul")):
            parts = _joined(turned, "cat")
            whole = parts and name(parts[0]) == "neg" and nodes.halved(parts[1], nodes.source(parts[0]))
            if whole and nodes.is_float(x) and nodes.same_values(whole, x):
                return _Rotation(node, x, cos, sin, False)
    return None


def _pairwise_form(node: Node) -> _Rotation | None:
    """x1 * cos - x2 * sin beside x2 * cos + x1 * sin: as two halves, or stacked and flattened."""
    interleaved = nodes.keeps_order(node) and name(nodes.source(node)) == "stack"
    parts = _joined(nodes.source(node), "stack") if interleaved else _joined(node, "cat")
    for minuend, subtrahend in operands(parts[0], "sub") if parts else []:
        for (x1, cos), (x2, sin) in itertools.product(operands(minuend, "mul"), operands(subtrahend, "mul")):
            whole = nodes.halved(x1, x2, interleaved=interleaved)
            terms = operands(parts[1], "add") if whole and nodes.same_shape(whole, node) else []
            if whole and any(_is_product(a, x2, cos) and _is_product(b, x1, sin) for a, b in terms):
                return _Rotation(node, whole, cos, sin, interleaved)
    return None


def _is_product(node: Any, *factors: Node) -> bool:
    def same(a: Any, b: Any) -> bool:
        return nodes.is_tensor(a) and nodes.is_tensor(b) and nodes.same_values(a, b)

    return any(all(map(same, pair, factors)) for pair in operands(node, "mul"))


def _as_rotation(node: Node) -> _Rotation | None:
    found = _rotate_half_form(node) or _pairwise_form(node)
    if found is None or not all(map(nodes.is_float, found[:4])):
        return None
    root = nodes.after_casts(node)
    x = next((x for x in (nodes.before_widening(found.x), found.x) if example(x).dtype == example(root).dtype), found.x)
    return found._replace(root=root, x=x)


def _head_dim_index(rotations: list[_Rotation]) -> int | None:
    """1 for [B, H, S, D] and 2 for [B, S, H, D]: the tables do not vary along the heads, and only heads differ."""
    table = (1, 1, 1, 1, *example(rotations[0].cos).shape)[-4:]
    shapes = [tuple(example(rotation.x).shape) for rotation in rotations]
    for dim in (1, 2):
        others = [shape[:dim] + shape[dim + 1 :] for shape in shapes]
        if len(shapes[-1]) == 4 and equal(table[dim], 1) and equal(others[0], others[-1]):
            return dim
    return None


def _following(node: Node) -> Iterator[Node]:
    for _ in range(_NEARBY):
        node = node.next
        if node.op == "output":
            return
        if not node.meta.get("fused"):
            yield node


def _goes_with(q: _Rotation, k: _Rotation) -> bool:
    same_tables = nodes.same_values(q.cos, k.cos) and nodes.same_values(q.sin, k.sin)
    same_dtypes = example(q.x).dtype == example(k.x).dtype and example(q.root).dtype == example(k.root).dtype
    alike = same_tables and same_dtypes and q.interleaved == k.interleaved and nodes.same_shape(k.root, k.x)
    return alike and _head_dim_index([q, k]) is not None


def _repeats(q: _Rotation, k: _Rotation, heads_at: int) -> tuple[Node, Node | None, Node | None] | None:
    """The repeat of k to the heads of q, if nothing else uses k; then v and its repeat, if they are there."""

    def is_rotated_k(tensor: Node) -> bool:
        if heads_at == 2:
            swapped = name(tensor) == "transpose" and set(tensor.args[1:]) in ({1, 2}, {-3, -2})
            tensor = nodes.source(tensor) if swapped else k.x
        return tensor is k.root

    repeats = [
        (node, tensor)
        for node in _following(max(q.root, k.root))
        if (tensor := unrepeated(node))
        and equal(example(node).shape[1], example(q.x).shape[heads_at])
        and not nodes.shares_storage(node, tensor)  # A mere view costs nothing as it is.
    ]
    k_repeat, rotated = next(((node, tensor) for node, tensor in repeats if is_rotated_k(tensor)), (None, None))
    if k_repeat is None or rotated is None:
        return None
    for node, v in repeats:
        if v is not rotated and nodes.same_shape(v, rotated) and example(v).dtype == example(k.x).dtype:
            return k_repeat, v, node
    return k_repeat, None, None


def match(node: Node) -> Iterator[Rewrite]:
    """Yields the widest rewrite first."""
    if (first := _as_rotation(node)) is None:
        return
    tables = example(first.cos), example(first.sin)
    require(example(first.x).dim() == 4, "it is not on a 4-D tensor")
    require(
        nodes.same_shape(first.root, first.x) and nodes.same_shape(first.cos, first.sin), "x or a table is broadcast"
    )
    width = example(first.x).shape[-1] // (1 if name(node) == "add" else 2)
    require(tables[0].dim() and equal(tables[0].shape[-1], width), "the tables are broadcast over the features")
    require(not any(table.requires_grad for table in tables), "the tables need a gradient")
    require(_head_dim_index([first]), "the tables differ between heads")

    def rewrite(roots: list[Node], q: _Rotation, k: _Rotation | None, v: Node | None, repeat: bool) -> Rewrite:
        options = (_head_dim_index([q, k or q]), first.interleaved, repeat, example(q.root).dtype)
        return Rewrite("rope_repeat", roots, rotate, (q.x, k and k.x, v, first.cos, first.sin, *options))

    second = next((r for r in map(_as_rotation, _following(first.root)) if r and _goes_with(first, r)), None)
    if second is not None:
        heads_at = _head_dim_index([first, second]) or 1
        for q, k in ((first, second), (second, first)):
            if repeats := _repeats(q, k, heads_at):
                k_repeat, v, v_repeat = repeats
                if v_repeat is not None:
                    yield rewrite([q.root, k_repeat, v_repeat], q, k, v, True)
                yield rewrite([q.root, k_repeat], q, k, None, True)
        yield rewrite([first.root, second.root], first, second, None, False)
    yield rewrite([first.root], first, None, None, False)


def rotate(
    q: Tensor, k: Tensor | None, v: Tensor | None, cos: Tensor, sin: Tensor,
    heads_at: int, interleaved: bool, repeat: bool, dtype: Any,
) -> list[Tensor]:  # fmt: skip
    """v, and k once repeated, are [B, H, S, D] whatever the layout of q."""
    q = q.transpose(1, heads_at)
    k = q[:, :0] if k is None else k.transpose(1, heads_at)
    tables = [table[(None,) * (4 - table.dim())].select(heads_at, 0).expand(-1, q.shape[2], -1) for table in (cos, sin)]
    if {cos.dtype, sin.dtype} != {q.dtype}:
        tables = [table.float() for table in tables]
    q, k, v = rope_repeat(q, k, v, *tables, interleaved=interleaved, repeat=repeat)
    results = q.transpose(1, heads_at), k if repeat else k.transpose(1, heads_at), v
    return [result.to(dtype) for result in results if result is not None]
