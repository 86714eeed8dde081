"""Runs every pattern over a graph."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch.fx import Graph, GraphModule, Node

from fusedops import native
from fusedops.compile import attention, linear, loss, nodes, norm, rope, swiglu
from fusedops.compile.outcomes import Outcome
from fusedops.compile.rewrite import NearMiss, Rewrite, require
from fusedops.ops.registry import announce_fallback

# A pattern comes before any that would take a part of it. It may offer several rewrites, the best first.
_PATTERNS: dict[str, Callable[[Node], Iterator[Rewrite] | Rewrite | None]] = {
    "attention": attention.match,
    "RoPE": rope.match,
    "SwiGLU + FP8": swiglu.match_quantized,
    "SwiGLU": linear.match_swiglu,
    "linear + cross-entropy": loss.match,
    "linear + residual": linear.match_residual,
    "RMSNorm": norm.match,
    "linear": linear.match_alone,
}

# On an H100 these are level with Inductor's kernels on many rows, or behind, and Inductor also fuses their neighbours.
_ELEMENTWISE_OPS = ("rms_norm", "add_rms_norm", "rope_repeat", "swiglu")
_MOST_DECODED_ELEMENTS = 16 << 15  # 16 rows of the widest MLP.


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
            place = _place(node.stack_trace or "")
            try:
                if op := _apply_first(match(node), node):
                    yield Outcome(pattern, True, op, place)
            except NearMiss as miss:
                yield Outcome(pattern, False, str(miss), place)


def _apply_first(found: Iterator[Rewrite] | Rewrite | None, node: Node) -> str | None:
    """Returns the op of the first rewrite that applies. If none does, raises the last one's reason."""
    miss = None
    for rewrite in [found] if isinstance(found, Rewrite) else found or []:
        if reason := native.why_no_kernels(nodes.example(node).device.type):
            announce_fallback(rewrite.op, reason)
        require(reason is None, reason or "")
        try:
            require(not _is_better_left_to_inductor(rewrite), "Inductor is expected to be as fast for this many rows")
            rewrite.apply()
            return rewrite.op
        except NearMiss as error:
            miss = error
    if miss is not None:
        raise miss
    return None


def _is_better_left_to_inductor(rewrite: Rewrite) -> bool:
    """A symbolic size counts as it was traced, without a guard. One that depends on data counts as large."""
    result = nodes.example(rewrite.roots[0])
    if rewrite.op not in _ELEMENTWISE_OPS or not result.is_cuda:
        return False
    size = result.numel()
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    return hint is None or hint > _MOST_DECODED_ELEMENTS


def _name_results_of_adds(graph: Graph) -> None:
    """After `y.add_(r)`, Dynamo may go on using `y`. Using the add's node instead shows who reads the sum."""
    for node in graph.nodes:
        if nodes.name(node) == "add_" and nodes.is_tensor(nodes.source(node)):
            target = nodes.source(node)
            for user in [user for user in target.users if user > node]:
                user.replace_input_with(target, node)


def _place(stack_trace: str) -> str:
    """The innermost frame of the user's own code."""
    frames = [(Path(file), line) for file, line in re.findall(r'File "(.*)", line (\d+)', stack_trace)]
    not_theirs = {Path(torch.__file__).parent, Path(__file__).parent}
    return next((f"{file.name}:{line}" for file, line in reversed(frames) if not not_theirs & set(file.parents)), "")
