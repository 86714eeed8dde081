"""How many bytes the kernels load, which bounds their time on any GPU. Only CUDA's emulator traces loads."""

import pytest
import torch
from support import inputs
from support.inputs import QUANTS

import fusedops
from fusedops.ops.sampling import sample_tokens

from .emulator import bytes_read

pytestmark = pytest.mark.vendor("cuda")


@pytest.mark.parametrize("quant", QUANTS)
@pytest.mark.parametrize(("rows", "passes"), [(17, 1), (64, 1), (128, 1), (256, 2)])
def test_a_decode_step_reads_a_quantized_weight_once_for_each_128_rows(backend, launches, quant, rows, passes):
    arguments = inputs.gemm((rows,), 128, 256, quant)
    panels = arguments["weight"]._operands()[0]
    assert bytes_read(backend, panels, lambda: fusedops.preshuffle_gemm(**arguments)) == passes * panels.nbytes
    assert launches()[0].family == "TiledGemm"


@pytest.mark.parametrize("sizes", [[20, 31, 17], [60, 100, 128], [256, 200, 256]], ids=str)
def test_so_does_a_mixture(backend, sizes):
    arguments = inputs.grouped(sizes, 128, 256, "int4")
    panels = arguments["weight"]._operands()[0]
    passes = bytes_read(backend, panels, lambda: fusedops.grouped_gemm(**arguments)) / panels.nbytes
    assert passes == -(-max(sizes) // 128)


@pytest.mark.parametrize("spread", [0.02, 4])
@pytest.mark.parametrize(
    ("settings", "most"),
    [((0, 0, 1, 0), 4), ((0.6, 0, 1, 0), 8.1), ((0.6, 20, 0.95, 0), 12), ((1, 50_000, 0.9, 0), 20)],
)
def test_the_sampler_reads_a_logit_at_most_five_times(backend, spread, settings, most):
    logits, filters = torch.randn(1, 151_936) * spread, torch.tensor([[*settings, 0.6]])
    assert 4 <= bytes_read(backend, logits, lambda: sample_tokens(logits, filters)) / logits.numel() <= most


def test_routing_is_linear_in_the_tokens(backend):
    def loaded(tokens):
        x, logits = inputs.randn(tokens, 8), inputs.randn(tokens, 32)
        return bytes_read(backend, None, lambda: fusedops.route_tokens(x, logits, 8))

    assert loaded(1024) <= 5 * loaded(256)
