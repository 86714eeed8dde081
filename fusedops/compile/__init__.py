"""The torch.compile backend. It rewrites Dynamo's graph into fused ops, and hands the result to Inductor.

The modules behind this one import torch's compiler, which takes seconds, so they are imported on use.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves


def backend(
    module: torch.fx.GraphModule,
    example_inputs: list[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(model, backend="fusedops")` calls."""
    from fusedops.compile.fuse import fuse
    from fusedops.compile.lowerings import register_ops

    register_ops()
    inductor = torch._TorchCompileInductorWrapper(mode, options, None)
    fuse(module)
    needs_autograd = _needs_autograd(module)
    compiled = inductor(module, example_inputs)

    def below_autograd(*args: Any) -> Any:
        """An op's registered gradient runs in Python even when unused, and that costs more than a small kernel."""
        with torch._C._AutoDispatchBelowAutograd():
            return compiled(*args)

    return compiled if needs_autograd else below_autograd


def _needs_autograd(module: torch.fx.GraphModule) -> bool:
    """Dynamo guards on the grad mode and on which inputs require grad, so the answer holds whenever the graph runs."""
    computed = [node.meta.get("example_value") for node in module.graph.nodes if node.op.startswith("call")]
    return any(getattr(value, "requires_grad", False) for value in tree_leaves(computed))
