"""Reads the nodes of a Dynamo graph, however an operation was spelled: operator, function or method."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from fusedops.dtypes import FLOAT_DTYPES

_SYNONYMS = {
    "truediv": "div", "divide": "div", "true_divide": "div", "multiply": "mul", "subtract": "sub", "negative": "neg",
    "concat": "cat", "concatenate": "cat", "clip": "clamp", "mm": "matmul", "logical_not": "invert",
    "bitwise_not": "invert", "iadd": "add_", "isub": "sub_", "imul": "mul_", "itruediv": "div_", "ifloordiv": "div_",
    "imod": "remainder_", "ipow": "pow_", "iand": "bitwise_and_", "ior": "bitwise_or_", "ixor": "bitwise_xor_",
    "ilshift": "shift_", "irshift": "shift_", "imatmul": "matmul_", "setitem": "copy_", "and_": "and", "or_": "or",
}  # fmt: skip
_CASTS = {"to", "type", "type_as", "float", "bfloat16", "half"}
_RESHAPES = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"}
_COPIES = {"contiguous", "clone"}
_VIEWS = {"getitem", "getattr", "chunk", "split", "tensor_split", "unbind", "narrow", "select", "transpose", "t"}
_VIEWS |= {"permute", "expand", "expand_as"}
_READS_ONLY_ITS_FIRST = {"to", "type_as", "view_as", "reshape_as", "expand_as"}


def name(node: Any) -> str:
    """The operation's name, or "" if it is not one of torch's or Python's own."""
    if not isinstance(node, Node):
        return ""
    if node.op == "call_method":
        spelled = str(node.target)
    elif node.op == "call_function" and _is_builtin(node.target):
        spelled = getattr(node.target, "__name__", "")
    else:
        return ""
    return _SYNONYMS.get(spelled, spelled)


def _is_builtin(target: Any) -> bool:
    if isinstance(target, (torch._ops.OperatorBase, torch._ops.OpOverloadPacket)):
        return False
    module = getattr(target, "__module__", None) or type(getattr(target, "__self__", None)).__module__
    return module.partition(".")[0] in ("torch", operator.add.__module__, "builtins")


def example(node: Any) -> Any:
    """The fake value that Dynamo traced the node with. A constant is its own."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def is_tensor(node: Any) -> bool:
    """Subclasses, such as DTensor, give operations a meaning of their own, so they do not count."""
    value = example(node)
    return isinstance(node, Node) and type(value) is FakeTensor and value.layout == torch.strided


def is_float(node: Any) -> bool:
    return is_tensor(node) and example(node).dtype in FLOAT_DTYPES


def argument(node: Node, position: int, keyword: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(keyword, default)


def source(node: Node) -> Any:
    return argument(node, 0, "input")


def operands(node: Any, operation: str) -> list[tuple[Any, Any]]:
    """Both orders of a commutative operation's two operands, one order of another's, or none."""
    if name(node) != operation or len(node.args) != 2 or node.kwargs:
        return []
    first, second = node.args
    return [(first, second), (second, first)] if operation in ("add", "mul") else [(first, second)]


def equal(a: Any, b: Any) -> bool:
    """For sizes and shapes. A symbolic comparison leaves a guard, so the answer holds whenever the graph runs."""
    if isinstance(a, (tuple, list)):
        return len(a) == len(b) and all(map(equal, a, b))
    return guard_or_false(a == b)


def same_shape(a: Node, b: Node) -> bool:
    return equal(example(a).shape, example(b).shape)


def is_last_dim(dim: Any, of: Node) -> bool:
    if isinstance(dim, (tuple, list)) and len(dim) == 1:
        (dim,) = dim
    return isinstance(dim, int) and dim in (-1, example(of).dim() - 1)


def same_layout(tensor: Tensor, strides: Any) -> bool:
    pairs = zip(tensor.shape, tensor.stride(), strides, strict=True)
    return all(equal(size, 1) or equal(own, other) for size, own, other in pairs)


def shares_storage(a: Any, b: Any) -> bool:
    tensors = example(a), example(b)
    if not all(isinstance(tensor, Tensor) and tensor.layout == torch.strided for tensor in tensors):
        return False
    return tensors[0].untyped_storage() is tensors[1].untyped_storage()


def same_values(a: Node, b: Node) -> bool:
    """Whether the two are one view of one tensor, or equal casts of it."""
    if is_cast(a) and is_cast(b) and example(a).dtype == example(b).dtype:
        return same_values(source(a), source(b))
    first, second = example(a), example(b)
    alike = shares_storage(a, b) and first.dtype == second.dtype and same_shape(a, b)
    return alike and same_layout(first, second.stride()) and equal(first.storage_offset(), second.storage_offset())


def is_cast(node: Any) -> bool:
    """From one float dtype to another, or to the same."""
    if name(node) not in _CASTS or not (is_float(node) and is_float(source(node))):
        return False
    return example(node).device == example(source(node)).device


def keeps_order(node: Any) -> bool:
    """Whether the node has its source's elements, in the same row-major order."""
    operation = name(node)
    if not (operation and is_tensor(node) and is_tensor(source(node))):
        return False
    if operation == "dropout":
        return not argument(node, 2, "training", True) or argument(node, 1, "p", 0.5) == 0
    if operation == "getitem":
        return shares_storage(node, source(node)) and equal(example(node).numel(), example(source(node)).numel())
    return operation in _RESHAPES | _COPIES and example(node).dtype == example(source(node)).dtype


def only_moves_data(node: Node) -> bool:
    return name(node) in _VIEWS or is_cast(node) or keeps_order(node)


def is_view(node: Any) -> bool:
    """A tuple of views, such as chunk gives, counts as one."""
    if not isinstance(node, Node) or not only_moves_data(node):
        return False
    return not (is_tensor(node) and is_tensor(source(node))) or shares_storage(node, source(node))


def before_casts(node: Any) -> Any:
    while is_cast(node) or (keeps_order(node) and same_shape(node, source(node))):
        node = source(node)
    return node


def before_widening(node: Any) -> Any:
    """Skips only casts that lose nothing, so that a fused op may read the narrower tensor."""
    while is_cast(node) and example(node).dtype in (torch.float32, example(source(node)).dtype):
        node = source(node)
    return node


def before_reshapes(node: Any) -> Any:
    while keeps_order(node):
        node = source(node)
    return node


def before_reshapes_and_casts(node: Any) -> Any:
    while is_cast(node) or keeps_order(node):
        node = source(node)
    return node


def after_casts(node: Node) -> Node:
    while len(users := data_users(node)) == 1 and is_cast(users[0]):
        node = users[0]
    return node


def data_inputs(node: Node) -> list[Node]:
    """The inputs whose values the node reads, and not just their size or dtype."""
    if isinstance(example(node), (int, torch.SymInt, torch.Size)) and name(node) not in ("item", "tolist"):
        return []
    inputs = node.all_input_nodes[:1] if name(node) in _READS_ONLY_ITS_FIRST else node.all_input_nodes
    return [
        i for i in inputs if isinstance(example(i), (Tensor, tuple, list)) and not isinstance(example(i), torch.Size)
    ]


def data_users(node: Node) -> list[Node]:
    return [user for user in node.users if node in data_inputs(user) and not user.meta.get("fused")]


def halved(first: Any, second: Any, *, interleaved: bool = False) -> Node | None:
    """The tensor of which the two are the halves of the last dimension, or its even and odd elements."""
    if not (is_tensor(first) and is_tensor(second) and same_shape(first, second) and example(first).dim()):
        return None
    (*rows, half), a, b = example(first).shape, example(first), example(second)
    second_ancestors = _view_ancestors(second)
    for candidate in _view_ancestors(first):
        whole = example(candidate)
        if candidate in second_ancestors and is_tensor(candidate) and equal(whole.shape, (*rows, 2 * half)):
            *row_strides, step = whole.stride()
            strides, gap = (*row_strides, step * (1 + interleaved)), step if interleaved else half * step
            offsets = (a.storage_offset(), b.storage_offset() - gap)
            if same_layout(a, strides) and same_layout(b, strides) and equal(offsets, (whole.storage_offset(),) * 2):
                return candidate
    return None


def _view_ancestors(node: Node) -> list[Node]:
    ancestors = []
    while is_view(node):
        ancestors.append(node := source(node))
    return ancestors
