"""The emulator must catch what a device would let pass in silence."""

import pytest
import torch

import fusedops
import kernels_ascend
from kernels_ascend import device
from kernels_ascend.tiles import i64, load_run, store_run

from . import emulator
from .guard_bands import OverrunError


@device.kernel
def _shifted_copy(tasks: i64, target, target_shift: i64, source, source_shift: i64, count: i64):
    store_run(target + target_shift, count, load_run(source + source_shift, count, 16))


def shifted_copy(target_shift, source_shift):
    target, source = torch.zeros(10), torch.arange(10.0)
    emulator.execute(_shifted_copy, device.Unit.VECTOR, 1, [1, target, target_shift, source, source_shift, 10], {})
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
