"""What Triton makes of our kernels, for the launches of Qwen3.5's sizes and of a real vocabulary."""

import re

import pytest
import torch
from support.inputs import BF16, FP32

import fusedops
from fusedops.ops.delta_net import Recurrence, delta_net

from . import emulator

pytestmark = pytest.mark.vendor("cuda")

# The least that a GPU of each kind has. sm_86 and sm_89 get sm_80's tiles.
SHARED_BYTES = {"sm_80": 99 << 10, "sm_90": 227 << 10, "gfx942": 64 << 10}
TENSOR_CORES = {"sm_80": r"mma\.sync", "sm_90": r"wgmma\.mma_async", "gfx942": "v_mfma"}
WITHOUT_MATMULS = {"prepare_keys", "finish_key_grad", "loss_and_gradient"}


def launch_every_kernel(device):
    def empty(*shape, dtype=BF16):
        return torch.empty(shape, dtype=dtype, device=device, requires_grad=dtype == BF16)

    tokens, key_heads, heads, dim = 128, 16, 32, 128
    q, v, g = empty(1, tokens, key_heads, dim), empty(1, tokens, heads, dim), empty(1, tokens, heads, dtype=FP32)
    fusedops.gated_delta_rule(q, q, v, g, empty(1, tokens, heads), use_qk_l2norm_in_kernel=True)[0].sum().backward()

    widths = 2 * (key_heads + heads // 2) * dim, heads * dim, heads, heads
    projections = empty(tokens, sum(widths), dtype=FP32).split(widths, 1)
    weights = (empty(*shape, dtype=FP32) for shape in ([heads], [heads], [dim], [2, heads, dim, dim]))
    recurrence = Recurrence(*(empty(size, dtype=torch.int32) for size in (2, 1, tokens)))
    delta_net(*projections, *weights, recurrence, eps=1e-6, out_dtype=BF16)

    x, target = empty(4, 8), empty(4, dtype=torch.int64)
    fusedops.linear_cross_entropy(x, empty(151_936, 8), target)
    options = {"bias": empty(50_257), "label_smoothing": 0.1, "softcap": 30.0, "reduction": "none"}
    fusedops.linear_cross_entropy(x, empty(50_257, 8), target, **options).sum().backward()


@pytest.mark.parametrize("target", SHARED_BYTES)
def test_no_kernel_spills_and_the_matmuls_take_tensor_cores(training_gpu, backend, target):
    from . import triton_compiler, triton_interpreter

    with emulator.without_running(backend):
        launch_every_kernel(training_gpu)
    assert len({launch.name for launch in triton_interpreter.launches}) == 10
    for launch in triton_interpreter.launches:
        code = triton_compiler.compile_launch(launch, triton_compiler.TARGETS[target])
        assert code.spilled_bytes == 0, launch.name
        assert code.shared_bytes <= SHARED_BYTES[target], launch.name
        assert launch.name in WITHOUT_MATMULS or re.search(TENSOR_CORES[target], code.text), launch.name
