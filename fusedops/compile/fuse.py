"""Runs every pattern over a graph."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch.fx import Graph, GraphModule, Node

from fusedops import native
from fusedops.compile import attention, linear, nodes, norm, rope, swiglu
from fusedops.compile.rewrite import NearMiss, Rewrite, require
from fusedops.ops.registry import announce_fallback

# A pattern comes before any that would take a part of it. It may offer several rewrites, the best first.
_PATTERNS: dict[str, Callable[[Node], Iterator[Rewrite] | Rewrite | None]] = {
    "attention": attention.match,
    "RoPE": rope.match,
    "SwiGLU + FP8": swiglu.match_quantized,
    "SwiGLU": linear.match_swiglu,
    "RMSNorm": norm.match,
    "linear + residual": linear.match_residual,
    "linear": linear.match_alone,
}


class Outcome(NamedTuple):
    """What became of a place that resembles a pattern: the op that now serves it, or else why none does."""

    pattern: str
    fused: bool
    detail: str
    stack_trace: str


def fuse(module: GraphModule) -> list[Outcome]:
    """Rewrites the module in place, subgraphs such as a checkpointed block included."""
    outcomes: list[Outcome] = []
    for submodule in module.modules():
        if isinstance(submodule, GraphModule):
            outcomes += _fuse_graph(submodule.graph)
            submodule.graph.lint()
            submodule.recompile()
    return outcomes


def _fuse_graph(graph: Graph) -> Iterator[Outcome]:
    _name_results_of_adds(graph)
    for pattern, match in _PATTERNS.items():
        for node in graph.nodes:
            if node.meta.get("fused") or not nodes.name(node) or not nodes.is_tensor(node):
                continue
            stack_trace = node.stack_trace or ""
            try:
                if op := _apply_first(match(node), node):
                    yield Outcome(pattern, True, op, stack_trace)
            except NearMiss as miss:
                yield Outcome(pattern, False, str(miss), stack_trace)


def _apply_first(found: Iterator[Rewrite] | Rewrite | None, node: Node) -> str | None:
    """Returns the op of the first rewrite that applies. If none does, raises the last one's reason."""
    miss = None
    for rewrite in [found] if isinstance(found, Rewrite) else found or []:
        if reason := native.why_no_kernels(nodes.example(node).device.type):
            announce_fallback(rewrite.op, reason)
        require(reason is None, reason or "")
        try:
            rewrite.apply()
            return rewrite.op
        except NearMiss as error:
            miss = error
    if miss is not None:
        raise miss
    return None


def _name_results_of_adds(graph: Graph) -> None:
    """After `y.add_(r)`, Dynamo may go on using `y`. Using the add's node instead shows who reads the sum."""
    for node in graph.nodes:
        if nodes.name(node) == "add_" and nodes.is_tensor(nodes.source(node)):
            target = nodes.source(node)
            for user in [user for user in target.users if user > node]:
                user.replace_input_with(target, node)
