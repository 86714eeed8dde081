"""The ops under opcheck, torch.compile with Inductor, and torch.export."""

import re

import pytest
import torch
from support import cases, inputs
from support.inputs import FP8, FP32, randn
from support.oracles import verify
from torch._inductor.utils import run_and_get_code
from torch.fx.experimental import _config as shape_config
from torch.utils._python_dispatch import TorchDispatchMode

import fusedops


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class RecordCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "fusedops":
            self.calls.append((function, args))
        return function(*args, **(kwargs or {}))


@cases.parametrize(cases.traced_cases(5))
def test_opcheck(case):
    with RecordCalls() as recorded:
        getattr(fusedops, case.op)(**case.make())
    ((op, args),) = recorded.calls
    args = [a.nan_to_num() if isinstance(a, torch.Tensor) and a.dtype in inputs.FLOATS else a for a in args]
    checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    if not any(isinstance(a, torch.Tensor) and a.dtype == FP8 for a in args):
        checks.append("test_schema")  # torch cannot run it on FP8.
    assert set(torch.library.opcheck(op, args, test_utils=checks).values()) == {"SUCCESS"}


@pytest.mark.slow
@pytest.mark.parametrize("index", range(len(cases.traced_cases(5))), ids=[c.op for c in cases.traced_cases(5)])
@shape_config.patch(use_duck_shape=False)  # Some of the first case's sizes coincide by chance.
def test_one_dynamic_graph_serves_two_sizes(index):
    first, second = cases.traced_cases(5)[index], cases.traced_cases(7)[index]
    compiled = torch.compile(getattr(fusedops, first.op), fullgraph=True, dynamic=True)
    verify(first.op, first.make(), compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        verify(second.op, second.make(), compiled)


@cases.parametrize(cases.traced_cases(5))
def test_export(case):
    arguments = case.make()

    class Module(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = arguments.get("weight")

        def forward(self, tensors):
            return getattr(fusedops, case.op)(
                **arguments | tensors | ({"weight": self.weight} if "weight" in arguments else {})
            )

    tensors = {name: t for name, t in arguments.items() if isinstance(t, torch.Tensor) and name != "weight"}
    program = torch.export.export(Module(), (tensors,))
    assert f"fusedops.{case.op}" in str(program.graph)
    verify(case.op, arguments, lambda **_: program.module()(tensors))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_writeback_into_a_view(mode):
    @torch.compile(fullgraph=True, dynamic=True)
    def write(buffer, arguments):
        fusedops.down_proj_writeback(**arguments, out=buffer[1])

    for rows in (3, 5):
        with mode():
            arguments, buffer = inputs.gemm((rows,), 24, 40, residual=FP32), torch.zeros(2, rows, 24)
            write(buffer, arguments)
            assert not buffer[0].any()
            assert torch.equal(buffer[1], fusedops.out_proj_residual(**arguments))


@pytest.mark.parametrize("fullgraph", [False, True])
def test_cache_write_into_views_is_refused(fullgraph):
    @torch.compile(fullgraph=fullgraph, dynamic=True)
    def write(pool, arguments):
        return fusedops.qk_norm_rope_cache(**arguments | {"k_cache": pool[0, 1], "v_cache": pool[1, 1]})

    for tokens in (3, 5):
        torch.compiler.reset()
        arguments = inputs.cache_write(tokens, 4, 2, 16)
        pool = torch.zeros(2, 2, *arguments["k_cache"].shape)
        with pytest.raises(Exception, match="must be whole tensors"):
            write(pool, arguments)
        assert not pool.any()


@pytest.mark.parametrize("dynamic", [False, True])
def test_writes_in_place_copy_nothing(dynamic):
    write = inputs.cache_write(1, 4, 2, 16, FP32, FP32) | {
        name: randn(1, 2, 7777, 16) for name in ("k_cache", "v_cache")
    }
    weight, residual = fusedops.preshuffle(randn(333, 64)), randn(1, 333)

    def step(write, residual):
        q = fusedops.qk_norm_rope_cache(**write)
        attended = fusedops.flash_decode_attention(q, write["k_cache"], write["v_cache"])
        fusedops.down_proj_writeback(attended.flatten(1), weight, residual)

    compiled, expected = torch.compile(step, fullgraph=True, dynamic=dynamic), residual.clone()
    _, (code,) = run_and_get_code(compiled, write, residual)
    step(write, expected)
    assert torch.equal(residual, expected)
    assert len(re.findall(r"= empty_strided_cpu\(", code)) == 1  # The rotated q.
    assert "cpp_fused" not in code
    assert "clone" not in code[code.index("def call") :]


def test_a_new_cache_scale_does_not_recompile():
    compiled = torch.compile(fusedops.flash_decode_attention, fullgraph=True, dynamic=True)
    arguments = inputs.decode([9, 4], 4, 2, 16, fp8=True)
    verify("flash_decode_attention", arguments | {"k_scale": torch.tensor(0.25)}, compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        verify("flash_decode_attention", arguments | {"k_scale": torch.tensor(0.75)}, compiled)
