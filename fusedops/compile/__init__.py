"""The torch.compile backend. It rewrites Dynamo's graph into fused ops, and hands the result to Inductor.

The modules behind this one import torch's compiler, which takes seconds, so they are imported on use.
"""

from collections.abc import Callable
from typing import Any

import torch


def backend(
    module: torch.fx.GraphModule,
    example_inputs: list[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(model, backend="fusedops")` calls."""
    from fusedops.compile.fuse import fuse

    inductor = torch._TorchCompileInductorWrapper(mode, options, None)
    fuse(module)
    return inductor(module, example_inputs)
