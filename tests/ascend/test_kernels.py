"""Paths through the Ascend kernels and launchers that the shared cases do not reach."""

import contextlib
import mmap
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support import cases, inputs
from support.cases import case
from support.inputs import BF16, FP8, FP32, far_apart, randn
from support.oracles import verify
from support.oracles.routing import check_routing

import fusedops
import kernels_ascend
from fusedops.ops.registry import OPS
from kernels_ascend import device, tiling

from . import emulator
from .guard_bands import forbid_access


@pytest.fixture
def launches(backend):
    seen, execute = [], emulator.execute
    with mock.patch.object(emulator, "execute", lambda launch: (seen.append(launch), execute(launch))):
        yield seen


def test_every_op_has_a_launcher():
    assert kernels_ascend.LAUNCHERS.keys() == OPS.keys()
    assert [name for name in OPS if kernels_ascend.LAUNCHERS[name].__module__.endswith("compositions")] == [
        "add_rms_norm",
        "rms_norm_backward",
        "sample_tokens",
    ]


def test_the_first_npu_tensor_registers_the_launchers():
    """torch is given an empty backend named "npu". Its tensors have no memory, so the first call has no rows."""
    script = """if True:
        import sys, types, torch, fusedops
        from unittest import mock
        from ascend import emulator
        sys.modules["torch_npu"] = types.ModuleType("torch_npu")
        torch.utils.backend_registration._setup_privateuseone_for_python_backend("npu")
        library = torch.library.Library("aten", "IMPL")
        empty = lambda size, dtype=None, **_: torch._C._acc.create_empty_tensor(size, dtype or torch.float32)
        library.impl("empty.memory_format", empty, "PrivateUse1")
        library.impl("view", lambda tensor, size: empty(size, tensor.dtype), "PrivateUse1")
        op, key = torch.ops.fusedops.rms_norm.default, torch._C.DispatchKey.PrivateUse1
        assert not op.has_kernel_for_dispatch_key(key)
        assert op(empty((0, 2)), None, None, 0.0, None).device.type == "npu"
        arguments = (torch.full((2,), 3.0), None, None, 0.0, None)
        with mock.patch.object(emulator, "execute", wraps=emulator.execute) as execute, emulator.npu():
            assert op.redispatch(torch._C.DispatchKeySet(key), *arguments).tolist() == [1, 1]
        assert execute.call_count == 1
    """
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[1])


def test_triton_is_imported_only_for_an_npu():
    script = """if True:
        import sys, types, fusedops
        assert "triton" not in sys.modules
        sys.modules["torch_npu"] = types.ModuleType("torch_npu")
        assert fusedops.native.ascend.launchers().keys() == fusedops.ops.registry.OPS.keys()
        assert "triton" in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], check=True)


COMPOSED = ("flash_attention", "linear_cross_entropy", "fused_experts")


@cases.parametrize([case for case in cases.traced_cases(5) if case.op not in COMPOSED])
def test_each_op_is_one_kernel(launches, case):
    verify(case.op, case.make())
    assert len(launches) == (2 if case.op == "flash_varlen_attention" else 1)


@pytest.mark.parametrize("kind", ["packed", "fp8", "int4"])
def test_a_packed_weight_is_read_where_it_lies(launches, kind):
    arguments = inputs.gemm((3,), 40, 600, kind)
    verify("preshuffle_gemm", arguments)
    given = [argument.data_ptr() for argument in launches[0].args if isinstance(argument, torch.Tensor)]
    assert arguments["weight"]._panels.data_ptr() in given


@pytest.mark.parametrize("quant", ["int8", "int4"])
def test_the_layout_gives_back_what_was_packed(backend, quant):
    values = torch.randint(-8, 8, (1000, 600), dtype=torch.int8)  # Packed in several pieces.
    weight = fusedops.preshuffle(values, quant=quant, scale=torch.ones(1000, 5), group_size=128)
    assert torch.equal(weight.unpack()[0], values)
    assert torch.equal(weight.rows(torch.tensor([999, 17])), values[[999, 17]].float())


@pytest.mark.parametrize(("rows", "widest"), [(3, tiling.GEMM_DECODE_COLUMNS[1]), (260, tiling.GEMM_COLUMNS[1])])
def test_the_widest_tiles_in_chunks_that_do_not_divide(launches, rows, widest):
    n = (3 * tiling.GEMM_CHUNK_BLOCKS + 2) * widest + 5
    verify("down_proj_writeback", inputs.gemm((rows,), n, 270, bias=FP32, residual=FP32, out=BF16))
    assert launches[0].constants["COLUMNS"] == widest


@cases.parametrize(
    [
        case("preshuffle_gemm", (20,), 70, 300, "int8", x_dtype=torch.int8, out_dtype=FP32),
        case("preshuffle_gemm", (70,), 70, 300, "fp8 blocks", x_dtype=FP8, x_group=128),
        case("out_proj_residual", (260,), 4200, 0, bias=BF16, residual=BF16),
        case("grouped_gemm", [3, 0, 9], 40, 300, "int8", x_dtype=torch.int8),
        case("rope_repeat", 1, 4, 2, 3, 450, rotary_dim=300),
        case("qk_norm_rope_cache", 4, 40, 20, 450, rotary_dim=300),
        case("swiglu", (300,), 8, experts=list(range(1, 300, 2))),
    ]
)
def test_sizes_past_one_tile_and_the_integer_product(backend, case):
    verify(case.op, case.make())


@cases.parametrize(
    [
        case("flash_decode_attention", [2100, 0, 300], 40, 2, 64, starts=[7, 0, 299], return_lse=True),
        case("flash_decode_attention", [1300, 700], 4, 2, 128, starts=[290, 0], page_size=300),
    ]
)
def test_long_rows_are_split_and_merged(launches, case):
    verify(case.op, case.make())
    assert [launch.kernel.__name__ for launch in launches] == ["_flash_decode", "_merge_splits"]


def test_routing_up_to_the_most_experts_and_the_fallback_past_them(backend, monkeypatch):
    check_routing(randn(300, 2100), randn(300, tiling.ROUTING_LOGITS), 8, False)
    monkeypatch.setenv("FUSEDOPS_STRICT", "0")
    with pytest.warns(fusedops.FallbackWarning, match="logits of 2048 experts"):
        check_routing(randn(3, 8), randn(3, tiling.ROUTING_LOGITS + 1), 2, True)


def test_int8_sums_that_would_overflow_32_bits(backend):
    x = torch.full((1, 2**17), -128, dtype=torch.int8)
    weight = fusedops.preshuffle(x, scale=torch.ones(1))
    assert fusedops.preshuffle_gemm(x, weight, x_scale=torch.ones(1, 1), out_dtype=FP32).item() == 2**31


def test_writeback_over_its_own_bias(backend):
    arguments = inputs.gemm((300,), 40, 64, residual=FP32)
    arguments["bias"] = arguments["residual"][-1]
    expected = fusedops.out_proj_residual(**arguments)
    assert torch.equal(fusedops.down_proj_writeback(**arguments), expected)


def test_the_weight_of_an_empty_group_is_never_read(backend):
    weight, x = far_apart(3, 24 * 16).view(3, 24, 16), randn(5, 16, dtype=BF16)
    expected = fusedops.grouped_gemm(x, weight.clone(), torch.tensor([2, 0, 3]))
    forbid_access(weight[1].data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE, mmap.PAGESIZE)
    assert torch.equal(fusedops.grouped_gemm(x, weight, torch.tensor([2, 0, 3])), expected)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_the_gradient_of_rope_repeat(backend, dtype, interleaved):
    args = (*inputs.rope(2, 6, 6, 19, 150, dtype, table=(2,), rotary_dim=140).values(), interleaved, 2)
    expected = OPS["rope_repeat_backward"].run_reference(*args)
    torch.testing.assert_close(torch.ops.fusedops.rope_repeat_backward(*args), expected)


@pytest.mark.parametrize(
    ("unit", "tasks", "programs"),
    [(device.Unit.CUBE, 70_000, 20), (device.Unit.VECTOR, 70_000, 40), (device.Unit.VECTOR, 3, 3)],
)
def test_a_launch_runs_on_its_tensors_device_with_a_program_a_core(monkeypatch, unit, tasks, programs):
    events, kernel = [], mock.MagicMock()

    @contextlib.contextmanager
    def on_device(index):
        events.append(f"enter {index}")
        yield
        events.append("leave")

    properties = SimpleNamespace(get_device_properties={1: {"num_aicore": 20, "num_vectorcore": 40}}.get)
    monkeypatch.setattr("triton.runtime.driver", SimpleNamespace(active=SimpleNamespace(utils=properties)))
    monkeypatch.setattr(torch, "npu", SimpleNamespace(device=on_device), raising=False)
    kernel.__getitem__.side_effect = lambda grid: lambda *args, **constants: events.append((grid, args[0], constants))
    tensor = mock.Mock(torch.Tensor, device=SimpleNamespace(index=1))
    device.launch(kernel, unit, tasks, None, tensor, ROWS=8)
    assert events == ["enter 1", ((programs,), tasks, {"ROWS": 8}), "leave"]
