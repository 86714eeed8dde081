"""Traces a model as the backend would, for `fusedops.explain`."""

import re
import types
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from fusedops.compile.fuse import fuse
from fusedops.compile.outcomes import Outcome


def collect_outcomes(model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Outcome]:
    outcomes: list[Outcome] = []

    def record(module: torch.fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        outcomes.extend(fuse(module))
        return module.forward

    def call() -> None:
        model(*args, **kwargs)

    # Dynamo counts recompilations for each code object and then stops tracing, so each report gets its own.
    fresh = types.FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)
    before = _graph_breaks()
    torch.compile(fresh, backend=record, dynamic=False)()
    breaks = (_graph_breaks() - before).elements()
    return outcomes + [Outcome("graph break", False, f"of this: {_summary(message)}", "") for message in breaks]


def _graph_breaks() -> Counter[str]:
    """So far in this process. Where Dynamo cannot resume after one, as in a loop, the whole function is left to
    Python."""
    counters = torch._dynamo.utils.counters
    return counters["graph_break"] | counters["unimplemented"]


def _summary(message: str) -> str:
    explanation = re.search(r"Explanation: (.*)", message)
    return message.strip().partition("\n")[0] + (f" ({explanation[1]})" if explanation else "")
