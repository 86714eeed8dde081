"""The emulator must catch what a device would let pass in silence."""

import copy

import pytest
import torch
from support.checkpoints import make_model
from support.inputs import FP8

import fusedops
import kernels_ascend
from fusedops import models
from fusedops.ops import fp8
from kernels_ascend import device
from kernels_ascend.tiles import i64, load_run, store_run

from . import emulator
from .guard_bands import OverrunError


@device.kernel
def _shifted_copy(tasks: i64, target, target_shift: i64, source, source_shift: i64, count: i64):
    store_run(target + target_shift, count, load_run(source + source_shift, count, 16))


def shifted_copy(target_shift, source_shift):
    target, source = torch.zeros(10), torch.arange(10.0)
    with emulator.npu():
        device.launch(_shifted_copy, device.Unit.VECTOR, 1, target, target_shift, source, source_shift, 10)
    return target


def test_an_access_within_bounds_passes():
    assert shifted_copy(0, 0).tolist() == list(range(10))


@pytest.mark.parametrize("shifts", [(1, 0), (-1, 0), (0, 1), (10**6, 0), (-(10**6), 0), (0, -(10**6))], ids=str)
def test_guard_bands_catch_an_overrun(shifts):
    with pytest.raises(OverrunError):
        shifted_copy(*shifts)


def test_a_read_just_before_a_buffer_gives_nan():
    assert shifted_copy(0, -1).isnan().tolist() == [True] + [False] * 9


def test_a_result_that_no_kernel_writes_is_nan(backend, monkeypatch):
    monkeypatch.setitem(kernels_ascend.LAUNCHERS, "rms_norm", lambda *args: None)
    assert fusedops.rms_norm(torch.ones(3, 8)).isnan().all()


def test_pytorchs_float8_kernels_are_refused(backend):
    with pytest.raises(NotImplementedError, match=r"the 910B has no float8 .* fp8\.py"):
        fp8.Fp8Options(32, False, False, False).fill(
            torch.empty(1, 32, dtype=FP8), torch.empty(1, 1), torch.ones(1, 32)
        )


def test_an_fp8_model_needs_none_of_them(backend, tmp_path):
    make_model(head_dim=32, num_hidden_layers=1).save_pretrained(tmp_path)
    model = models.load(tmp_path, dtype="bf16", quant="fp8", cache_dtype="fp8")
    _, cache = model.prefill([[1, 2]], 3)
    assert model.decode([3], copy.deepcopy(cache)).isfinite().all()
    weight = fusedops.preshuffle(torch.randn(20, 40), quant="fp8")
    assert torch.equal(copy.deepcopy(weight).rows(torch.tensor([3]))[0], weight.dequantize()[3])
