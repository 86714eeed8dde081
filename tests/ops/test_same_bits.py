"""On the CPU, a row's bits depend on neither the rows around it nor the threads."""

import itertools

import pytest
import torch
from support import inputs
from support.inputs import BF16, FP16, FP32, randn

import fusedops

FORMATS = [
    *itertools.product(("plain", "packed"), (BF16, FP16, FP32)),
    *((kind, BF16) for kind in (*inputs.WEIGHT_KINDS[2:], *inputs.PLANE_KINDS)),
]


@pytest.mark.parametrize(("kind", "dtype"), FORMATS, ids=str)
@pytest.mark.extensions
def test_a_gemm_row(isa, set_threads, kind, dtype):
    arguments = inputs.gemm((40 if "emulated" in isa else 200,), 139, 1100, kind, dtype, out_dtype=FP32)
    whole = fusedops.preshuffle_gemm(**arguments)
    for threads, rows in ((1, 1), (2, 1), (5, 2), (3, 3), (2, 6), (1, 9), (7, 16), (1, 33)):
        set_threads(threads)
        assert torch.equal(fusedops.preshuffle_gemm(**arguments | {"x": arguments["x"][-rows:]}), whole[-rows:])


@pytest.mark.parametrize(("heads", "dtype"), [(6, FP32), (14, BF16)], ids=str)
@pytest.mark.extensions
def test_a_decoding_row(isa, set_threads, heads, dtype):
    arguments = inputs.decode([700, 5, 300], heads, 2, 64, dtype)
    whole = fusedops.flash_decode_attention(**arguments, return_lse=True)
    for row, threads in enumerate((1, 3, 7)):
        set_threads(threads)
        own = {name: tensor[row : row + 1] for name, tensor in arguments.items()}
        for part, of_all in zip(fusedops.flash_decode_attention(**own, return_lse=True), whole, strict=True):
            assert torch.equal(part[0], of_all[row])


@pytest.mark.parametrize("window", [None, 60])
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
@pytest.mark.extensions
def test_a_prompts_attention_in_any_chunks(isa, set_threads, dtype, window):
    q, k, v = randn(150, 2, 40, dtype=dtype), *randn(2, 1, 1, 150, 40, dtype=dtype)

    def attend(first, end):
        rows = torch.tensor([0, end - first]), torch.tensor([end])
        return fusedops.flash_varlen_attention(
            q[first:end], k, v, *rows, window=window, max_queries=150, return_lse=True
        )

    set_threads(1)
    whole = attend(0, 150)
    set_threads(3)
    chunks = itertools.starmap(attend, itertools.pairwise((0, 1, 3, 47, 48, 53, 95, 96, 101, 149, 150)))
    for parts, expected in zip(zip(*chunks, strict=True), whole, strict=True):
        assert torch.equal(torch.cat(parts), expected)
