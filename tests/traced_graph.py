"""Stands in for a GPU's graph where tests use CPU tensors, so that the runner's path for GPUs runs too."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Each makes the host wait for the device, which a capture refuses.
_WAITS = ("_local_scalar_dense", "item", "is_nonzero", "nonzero", "masked_select", "equal")


class _Trace(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op._opname not in _WAITS, f"a graph cannot hold {op}"
        assert op._opname != "index" or all(i is None or i.dtype != torch.bool for i in args[1]), "a mask makes it wait"
        result = op(*args, **(kwargs or {}))
        self.calls.append((op, args, kwargs or {}, result))
        return result


class TracedGraph:
    """Like a graph, a replay runs no Python of the function's: it repeats the ops, on the tensors that they had."""

    captures = replays = 0

    def __init__(self, function, device, shares_with=None):
        TracedGraph.captures += 1
        with _Trace() as trace:
            self.result = function()
        self.ops, self._calls = [op for op, *_ in trace.calls], trace.calls

    def replay(self):
        TracedGraph.replays += 1
        for op, args, kwargs, recorded in self._calls:
            if "empty" in op._opname:
                continue
            for old, new in zip(tree_leaves(recorded), tree_leaves(op(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
