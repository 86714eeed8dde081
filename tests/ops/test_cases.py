import pytest
import torch
from support import cases
from support.oracles import verify

import fusedops


@cases.parametrize(cases.CASES)
def test_matches_float64(backend, case):
    verify(case.op, case.make())


@pytest.mark.parametrize("threads", [1, 7])
@cases.parametrize(cases.CASES[::9])
def test_any_thread_count(set_threads, threads, case):
    set_threads(threads)
    verify(case.op, case.make())


def test_every_public_op_has_cases_and_a_native_kernel():
    ops = {name for name in fusedops.__all__ if hasattr(torch.ops.fusedops, name)}
    ops -= {"route_tokens", "combine_routes"}  # They work as a pair, and test_routing.py has their cases.
    ops -= {case.op for case in cases.training_cases()}
    assert (
        ops
        == {case.op for case in cases.CASES} - {"qk_norm_rope_attention"}
        == {case.op for case in cases.traced_cases(5)}
    )
    fusedops.native.load()
    for name in fusedops.ops.registry.OPS:
        assert torch._C._dispatch_has_kernel_for_dispatch_key(f"fusedops::{name}", "CPU")
