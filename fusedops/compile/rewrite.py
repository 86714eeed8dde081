"""Replaces a matched part of the graph with one call, after checking that nothing else depends on that part."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fusedops.compile import nodes
from fusedops.compile.nodes import data_inputs, data_users, example, name

_VALUE_TYPES = (Tensor, tuple, list, int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


class NearMiss(Exception):
    """The graph resembles a pattern, but must stay as it is. The message says why."""


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise NearMiss(reason)


@dataclass
class Rewrite:
    """`function(*args, **kwargs)` gives the values of `roots`: a tensor, or a list that starts with them."""

    op: str
    roots: list[Node]
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    differentiable: bool = True
    writes: bool = False

    def apply(self) -> None:
        inputs = [a for a in (*self.args, *self.kwargs.values()) if isinstance(a, Node)]
        between = self._between(inputs)
        if not self.differentiable:
            require(not any(example(root).requires_grad for root in self.roots), "its gradient is needed")
        self._check_private(between, inputs)
        position = self._position(between, inputs)

        graph = position.graph
        with graph.inserting_before(position):
            call = graph.call_function(self.function, self.args, self.kwargs)
            call.meta["reads_only"] = not self.writes
            for index, root in enumerate(self.roots):
                result = call
                if not self.writes:
                    result = graph.call_function(in_layout, (call, index, _memory_order(example(root))))
                    result.meta["reads_only"] = True
                result.meta.update(root.meta)
                root.replace_all_uses_with(result)
        for node in reversed(between):
            if not node.users:
                graph.erase_node(node)
            elif not data_users(node):
                node.meta["fused"] = True  # Only its size is still read, and tracing drops it.

    def _between(self, inputs: list[Node]) -> list[Node]:
        """The roots and all that lies between them and the inputs, in graph order."""
        found, pending = set(), list(self.roots)
        while pending:
            node = pending.pop()
            if node not in found and node not in inputs and node.op in ("call_function", "call_method"):
                found.add(node)
                pending += data_inputs(node)
        return sorted(found)

    def _check_private(self, between: list[Node], inputs: list[Node]) -> None:
        shareable = set(inputs)  # Others may go on using an input, in any guise.
        for node in between:
            moves = nodes.only_moves_data(node) or name(node) in ("repeat_interleave", "invert")
            if moves and all(i in shareable or i not in between for i in data_inputs(node)):
                shareable.add(node)
            elif node not in self.roots:
                require(all(user in between for user in data_users(node)), "an intermediate result has another user")

    def _position(self, between: list[Node], inputs: list[Node]) -> Node:
        """The node before which the call goes: after all its inputs, and before any use of its results."""
        users = [user for root in self.roots for user in root.users if user not in between]
        position = min([max(self.roots), *users])
        require(all(node < position for node in inputs), "a result is used before all the inputs exist")
        read, node = [*inputs, *between], between[0]
        while node is not between[-1]:
            require(node in between or not _disturbs(node, read), "something in between may change its inputs")
            node = node.next
        return position


def _disturbs(node: Node, read: list[Node]) -> bool:
    """Whether moving a computation across the node could change its result."""
    if node.op not in ("call_function", "call_method", "call_module") or node.meta.get("reads_only"):
        return False
    operation, result = name(node), example(node)
    if operation and not data_inputs(node) and not isinstance(result, _VALUE_TYPES) and "check" not in operation:
        return node.op == "call_function" and node.target.__module__.startswith("torch")  # The grad mode, autocast...
    # An in-place operation returns the very tensor that it wrote, however it is spelled.
    in_place = not nodes.only_moves_data(node) and operation != "to" and isinstance(result, Tensor)
    written = [i for i in node.all_input_nodes if in_place and nodes.shares_storage(i, node)]
    if operation.endswith("_") and isinstance(nodes.source(node), Node):
        written.append(nodes.source(node))
    elif not operation or result is None or "out" in node.kwargs or operation.endswith("_"):
        written = node.all_input_nodes
    return any(nodes.shares_storage(target, value) for target in written for value in read)


def _memory_order(tensor: Tensor) -> list[int]:
    """The dimensions from outermost to innermost."""
    return list(torch._prims_common.compute_elementwise_output_logical_to_physical_perm(tensor)[0])


def in_layout(results: Tensor | list[Tensor], index: int, order: list[int]) -> Tensor:
    """Lays a result out as the original was, since a later `view` may count on that. Most often it is so already."""
    tensor = results if isinstance(results, Tensor) else results[index]
    return tensor.permute(order).contiguous().permute(sorted(range(len(order)), key=order.__getitem__))
