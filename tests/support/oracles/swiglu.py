"""SwiGLU and FP8 quantisation in float64."""

import math

import torch

from support.inputs import BF16, FP8, FP32, owned_rows
from support.oracles.bounds import FP32_ERROR, as_float, assert_close, same_bits, spread


def gated(gate, up, activation="silu", clamp=None):
    """Returns the two factors of the result, and the sigmoid's argument."""
    # Not clamp(), whose gradient at the limit itself depends on torch's version.
    limit = clamp or math.inf
    g, u = torch.where(gate > limit, limit, gate), torch.where(up.abs() > limit, limit * up.sign().detach(), up)
    logit = {"silu": g, "gpt_oss": 1.702 * g, "gelu_tanh": 2 * math.sqrt(2 / math.pi) * (g + 0.044715 * g**3)}[
        activation
    ]
    return g * logit.sigmoid(), u + (activation == "gpt_oss"), logit


def assert_quantized(
    codes, scales, y, owned, group_size=128, round_scale=False, column_major_scales=False, packed_ue8m0=False, slack=0
):
    """`y` is float64. A group's peak may be off by `slack` times fp32's error, where y's formula cancels."""
    width = y.shape[-1]
    count = math.ceil(width / group_size)
    groups = torch.nn.functional.pad(y, (0, -width % group_size)).unflatten(-1, (count, group_size))
    exact = groups.abs().amax(-1).clamp_min(1e-4) / 448
    if column_major_scales:
        assert scales.stride() == (1, math.ceil(len(y) / 4) * 4)
    if packed_ue8m0:
        assert (scales.dtype, scales.shape) == (torch.int32, (*y.shape[:-1], math.ceil(count / 4)))
        exponents = torch.stack([scales >> 8 * byte & 255 for byte in range(4)], -1).flatten(-2)
        assert not exponents[..., count:].any()
        scales = (exponents[..., :count] << 23).view(FP32)
    if round_scale:
        # Within fp32's error of a power of two, either neighbour is right.
        low, high = (2 ** (exact * (1 + side * FP32_ERROR)).log2().ceil() * owned for side in (-1, 1))
        assert ((scales == low) | (scales == high)).all()
    else:
        assert_close(scales, exact * owned, FP32, error=FP32_ERROR * (1 + slack))

    assert (codes.dtype, codes.shape) == (FP8, y.shape)
    expected = (y / spread(scales + ~owned, group_size, width)).float().clamp(-448, 448).to(FP8)
    signed = [(t.view(torch.int8).int() & 127) * torch.where(t.view(torch.int8) < 0, -1, 1) for t in (codes, expected)]
    steps = (signed[0] - signed[1]).abs()
    assert (steps <= 1).all()
    return steps


def assert_codes_match(steps):
    assert steps.sum() <= max(1, 1e-3 * steps.numel())


def fp8_quant(run, x, **options):
    codes, scales = run()
    assert_quantized(codes, scales, x.double(), torch.ones(*x.shape[:-1], 1, dtype=torch.bool), **options)
    # A bf16 value times its factor often lies on a tie, so the codes are checked against the formula in fp32.
    if not options.get("round_scale") and x.numel():
        group = options.get("group_size", 128)
        peaks = torch.stack([part.float().abs().amax(-1).clamp_min(1e-4) for part in x.split(group, -1)], -1)
        factors = spread(torch.full_like(peaks, 448) / peaks, group, x.shape[-1]).float()
        assert same_bits(codes, (x.float() * factors).clamp(-448, 448).to(FP8))


class Swiglu:
    def __init__(
        self, x, up=None, clamp=None, weights=None, routed_scale=None, expert_ends=None, expert_alignment=1, **rest
    ):
        activation = rest.pop("activation", "silu")
        self.rest, self.routed_scale, self.clamp = rest, as_float(routed_scale), clamp or math.inf
        rows = x.shape[:-1]
        ends = [math.prod(rows)] if expert_ends is None else expert_ends.tolist()
        self.owned = owned_rows(math.prod(rows), ends, expert_alignment).view(*rows, 1)
        halves = x.tensor_split(2, -1) if up is None else (x, up)
        self.gate, self.up = (self.masked(half).requires_grad_() for half in halves)
        self.weights = self.masked((torch.ones(rows) if weights is None else weights)[..., None]).requires_grad_()
        self.has_weights = weights is not None
        activated, self.u, logit = gated(self.gate, self.up, activation, clamp)
        self.y = activated * self.u * self.weights * self.routed_scale
        # SiLU's logit is the gate itself. Another's is rounded, and the exponential magnifies that error.
        self.growth = 1 if activation == "silu" else 1 + logit.detach().abs()
        self.floor = 0 if activation == "silu" else 1e-28  # Its sigmoid may be too small for fp32.

    def masked(self, tensor):
        return tensor.detach().double().masked_fill(~self.owned, 0)

    def magnitude(self, values):
        return values.abs() * self.growth + self.floor

    def run_counting(self, run):
        counts = self.rest.pop("clamp_counts", None)
        if counts is None:
            return run()
        kinds = (self.gate > self.clamp, self.up > self.clamp, self.up < -self.clamp, self.owned.expand_as(self.y))
        expected = counts + torch.stack([kind.sum() for kind in kinds])
        result = run()
        assert torch.equal(counts, expected)
        return result

    def check_backward(self, result, dtype):
        """Against autograd. Returns x_grad."""
        grad = self.masked(self.rest.pop("grad"))
        gate_grad, up_grad, weights_grad = torch.autograd.grad(self.y, (self.gate, self.up, self.weights), grad)
        x_grad, y = torch.cat([gate_grad, up_grad], -1), self.y.detach()
        # silu's derivative passes through zero, as the difference of two terms of up to this size.
        terms = (grad * self.u * self.weights * self.routed_scale * (1 + self.gate.abs())).abs().detach()
        assert_close(result.x_grad, x_grad, dtype, torch.cat([terms * self.growth, self.magnitude(up_grad)], -1))
        if self.has_weights:
            magnitude = self.magnitude(grad * y / self.weights.detach().clamp_min(0.5)).sum(-1)
            assert_close(result.weights_grad, weights_grad[..., 0], FP32, magnitude)
        else:
            assert result.weights_grad is None
        if self.rest.pop("recompute", False):
            assert_close(result.y, y, dtype, self.magnitude(y))
        else:
            assert result.y is None
        return x_grad


def swiglu(run, x, out_dtype=None, **options):
    formula = Swiglu(x, **options)
    assert_close(
        formula.run_counting(run), formula.y.detach(), out_dtype or x.dtype, formula.magnitude(formula.y.detach())
    )


def swiglu_fp8_quant(run, x, **options):
    formula = Swiglu(x, **options)
    codes, scales = formula.run_counting(run)
    assert_codes_match(assert_quantized(codes, scales, formula.y.detach(), formula.owned, **formula.rest))


def swiglu_backward(run, x, **options):
    Swiglu(x, **options).check_backward(run(), x.dtype)


def swiglu_fp8_quant_backward(run, x_fp8, x_scales, **options):
    x = x_fp8.float() * spread(x_scales, options["group_size"], x_fp8.shape[-1]).float()
    formula, result = Swiglu(x, **options), run()
    x_grad = formula.check_backward(result, BF16)
    assert_codes_match(
        assert_quantized(result.x_grad_fp8, result.x_grad_scales, x_grad, formula.owned, slack=1, **formula.rest)
    )
