"""Under autocast, the ops and modules give what the PyTorch ops that they replace do."""

import pytest
import torch
from support.checkpoints import relative_error
from support.inputs import BF16, FP16, randn
from torch.nn import functional as F

import fusedops

SIZES, ONE_ROW = torch.tensor([2, 3]), torch.tensor([0, 5])


def swiglu(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def sdpa(q, k, **options):
    return F.scaled_dot_product_attention(q, k, k, **options)


def rotated(x, angles):
    return x * angles.cos() + torch.cat([-x[..., 4:], x[..., :4]], -1) * angles.sin()


ANGLES = torch.randn(5, 8, generator=torch.Generator().manual_seed(0))
GEMM = (5, 16), (16, 16), (16,)
# Ours, PyTorch's, and the shapes of their fp32 inputs. Where an op follows a linear, it gets 16-bit inputs.
PAIRS = {
    "preshuffle_gemm": (lambda x, w, b: fusedops.preshuffle_gemm(x, w, bias=b), F.linear, GEMM),
    "swiglu_gemm": (lambda x, w, b: fusedops.swiglu_gemm(x, w, bias=b), lambda *a: swiglu(F.linear(*a)), GEMM),
    "out_proj_residual": (lambda x, w: fusedops.out_proj_residual(x, w, x), lambda x, w: F.linear(x, w) + x, GEMM[:2]),
    "grouped_gemm": (
        lambda x, w: fusedops.grouped_gemm(x, w, SIZES),
        lambda x, w: torch.cat([F.linear(x[:2], w[0]), F.linear(x[2:], w[1])]),
        [(5, 16), (2, 8, 16)],
    ),
    "grouped_gemm_wgrad": (
        lambda x, g: fusedops.grouped_gemm_wgrad(x, g, SIZES),
        lambda x, g: torch.stack([g[:2].T @ x[:2], g[2:].T @ x[2:]]),
        [(5, 16), (5, 8)],
    ),
    "swiglu": (lambda x, w: fusedops.swiglu(x @ w, up=x), lambda x, w: F.silu(x @ w) * x, GEMM[:2]),
    "rms_norm": (fusedops.rms_norm, lambda x, w: F.rms_norm(x, [16], w, 1e-6), [(5, 16), (16,)]),
    "rope_repeat": (
        lambda q, w: fusedops.rope_repeat(q, q @ w, None, ANGLES.cos(), ANGLES.sin())[1],
        lambda q, w: rotated(q @ w, ANGLES),
        [(1, 2, 5, 8), (8, 8)],
    ),
}
WITHOUT_GRADIENTS = {
    "down_proj_writeback": (
        lambda x, w: fusedops.down_proj_writeback(x, w, x.clone()),
        lambda x, w: x.clone().add_(F.linear(x, w)),
        GEMM[:2],
    ),
    "flash_decode_attention": (
        lambda q, k: fusedops.flash_decode_attention(q, k, k),
        lambda q, k: sdpa(q[:, :, None], k)[:, :, 0],
        [(1, 2, 8), (1, 2, 5, 8)],
    ),
    "flash_varlen_attention": (
        lambda q, k: fusedops.flash_varlen_attention(q.bfloat16(), k, k, ONE_ROW, ONE_ROW[1:]),
        lambda q, k: sdpa(q.transpose(0, 1)[None], k, is_causal=True)[0].transpose(0, 1),
        [(5, 2, 8), (1, 2, 5, 8)],
    ),
    "route_tokens": (
        lambda x, w: fusedops.route_tokens(x, x @ w, 16).weights.sum(),
        lambda x, w: (x @ w).float().softmax(-1).sum(),
        GEMM[:2],
    ),
}


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("name", PAIRS | WITHOUT_GRADIENTS)
def test_an_op(name, dtype):
    *functions, shapes = (PAIRS | WITHOUT_GRADIENTS)[name]
    tensors = [randn(*shape).requires_grad_(name in PAIRS) for shape in shapes]
    with torch.autocast("cpu", dtype):
        ours, theirs = (function(*tensors) for function in functions)
    assert ours.dtype == theirs.dtype
    assert relative_error(ours.detach().float(), theirs.detach().float()) < 0.02
    if name in PAIRS:
        grad = torch.randn_like(theirs)
        for own, other in zip(*(torch.autograd.grad(out, tensors, grad) for out in (ours, theirs)), strict=True):
            assert relative_error(own, other) < 0.03


@pytest.mark.parametrize("quant", [None, "int8"])
def test_modules_after_pytorchs(quant):
    first, second, gate, up, down = (torch.nn.Linear(32, 32) for _ in range(5))
    linear = fusedops.nn.Linear.from_linear(second, quant=quant)
    mlp, x = fusedops.nn.SwiGLUMLP.from_linears(gate, up, down, quant=quant), randn(4, 32)
    with torch.autocast("cpu", BF16):
        hidden = first(x)
        pairs = [(linear(hidden), second(hidden)), (mlp(x, x), x + down(F.silu(gate(x)) * up(x)))]
        grads = [torch.autograd.grad(out.sum(), first.weight, retain_graph=True)[0] for out in pairs[0]]
    for ours, theirs in (*pairs, grads):
        assert ours.dtype == theirs.dtype
        assert relative_error(ours.detach().float(), theirs.detach().float()) < 0.03


def test_the_decoder_keeps_its_own_dtypes(tiny):
    expected = fusedops.models.load(tiny).generate([[1, 2, 3]], 8)
    with torch.autocast("cpu", BF16):
        assert fusedops.models.load(tiny).generate([[1, 2, 3]], 8) == expected
