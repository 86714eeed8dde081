"""Runs a function through the backend, and sees which kernels ran."""

from collections import Counter

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from fusedops.compile.fuse import fuse


def ops_run_by(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = function()
    # An op that has a gradient shows again beneath its autograd layer.
    events = [e for e in profile.events() if e.name.startswith("fusedops::") and not is_nested_in(e.cpu_parent, e.name)]
    return result, Counter(event.name.removeprefix("fusedops::") for event in events)


def is_nested_in(event, name):
    return event is not None and (event.name == name or is_nested_in(event.cpu_parent, name))


def without_inductor(module, example_inputs):
    """The backend's rewrite and the tracing that follows it, without the seconds that generating code takes."""
    fuse(module)
    return torch._dynamo.lookup_backend("aot_eager")(module, example_inputs)


def fresh(inputs):
    return tree_map_only(torch.Tensor, lambda t: t.detach().clone().requires_grad_(t.requires_grad), inputs)


def assert_agree(actual, expected, tolerance):
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if isinstance(ours, torch.Tensor):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            assert (ours.double() - theirs.double()).norm() <= tolerance * theirs.double().norm()
