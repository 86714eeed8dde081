"""Times the cases: fused, eager and compiled, after checking that they agree."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import fusedops
from fusedops.bench.cases import Case
from fusedops.bench.timing import Machine, Timings
from fusedops.sizes import ceil_div

_Inputs = tuple[Any, ...]

# Past this many operations per byte it does not matter where the weights come from, and one call is long enough.
_COMPUTE_BOUND = 100


def check_agreement(what: str, ours: Any, theirs: Any, tolerance: float = 0.03) -> None:
    """Refuses to time results that differ by more than bf16 explains."""
    pairs = [(ours, theirs)] if isinstance(ours, Tensor) else zip(ours, theirs, strict=True)
    for mine, other in pairs:
        error = ((mine.float() - other.float()).norm() / other.float().norm()).item()
        if not error <= tolerance:
            raise RuntimeError(f"{what}: the results differ by {error:.1%}, so their times mean nothing")


def _copies(inputs: _Inputs, cold: int, calls: int, packs: bool) -> list[_Inputs]:
    def copy() -> _Inputs:
        if packs:
            return fusedops.preshuffle(inputs[0]), *inputs[1:]
        return *(tensor.clone() for tensor in inputs[:cold]), *inputs[cold:]

    return [copy() for _ in range(calls)]


def _call_all(function: Callable[..., Any], calls: list[_Inputs]) -> None:
    for inputs in calls:
        function(*inputs)


def time_case(case: Case, machine: Machine, with_compile: bool) -> Timings:
    """Seconds per call. Each call of a round has its own copy of the weights, so that they come from memory."""
    with machine.device:
        inputs = case.make_inputs()
    calls = ceil_div(machine.beyond_cache_bytes(), case.moved_bytes)
    if not case.cold:
        calls = min(calls, 500)
    elif case.flops > _COMPUTE_BOUND * case.moved_bytes:
        calls = 1
    plain_calls = _copies(inputs, case.cold, calls, packs=False)
    rivals = {
        "fused": (case.fused, _copies(inputs, case.cold, calls, packs=True) if case.packs else plain_calls),
        "eager": (case.plain, plain_calls),
    }
    if with_compile:
        torch.compiler.reset()
        rivals["compiled"] = (torch.compile(case.plain, dynamic=False), plain_calls)

    # On copies of the activations, which some cases write to. This also warms each rival up.
    results = {
        name: function(*arguments[0][: case.cold], *(tensor.clone() for tensor in inputs[case.cold :]))
        for name, (function, arguments) in rivals.items()
    }
    for name in list(results)[1:]:
        check_agreement(f"{case.name.strip()} and {name} PyTorch", results["fused"], results[name])
    del results
    timings = machine.time(
        {name: machine.prepared(functools.partial(_call_all, *rival)) for name, rival in rivals.items()}
    )
    return timings.per_call(calls)


def print_table(title: str, cases: list[Case], machine: Machine, with_compile: bool) -> None:
    print(f"\n{title}\n{'op':24}{'time':>11}{'limit':>15}{'vs eager':>10}{'vs compile':>12}")
    for case in cases:
        with torch.inference_mode():
            timings = time_case(case, machine, with_compile)
        ours = timings.seconds["fused"]
        time = f"{ours * 1e3:.1f} ms" if ours >= 1e-3 else f"{ours * 1e6:.0f} us"
        compiled = f"{timings.ratio('fused', 'compiled').median:.1f}x" if with_compile else "-"
        share = timings.share("fused", case.moved_bytes, case.flops)
        eager = timings.ratio("fused", "eager").median
        print(f"{case.name:24}{time:>11}{share:>15}{eager:>9.1f}x{compiled:>12}", flush=True)
