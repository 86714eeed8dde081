"""`fusedops.explain`, for `patch` and for the compile backend."""

from collections.abc import Callable
from typing import Any

from fusedops.compile.outcomes import format_outcomes
from fusedops.integrations.patching.convert import outcomes_of


def explain(model: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Prints what the backend fuses in `model(*args, **kwargs)`, and what it leaves and why.

    This runs the model once, side effects included, but compiles no code. For a patched model it first prints what
    `patch` replaced and left, and stops there if it is given no arguments.
    """
    if (outcomes := outcomes_of(model)) is not None:
        print(format_outcomes(outcomes, ("Patched", "Not patched")))
    if outcomes is None or args or kwargs:
        from fusedops.compile.report import collect_outcomes  # It imports torch's compiler, which takes seconds.

        print(format_outcomes(collect_outcomes(model, args, kwargs)))
