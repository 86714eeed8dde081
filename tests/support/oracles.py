"""Each op's formula in float64, written apart from its PyTorch reference.

`verify(op, arguments)` runs the op and compares every element. The bound is half a unit in the last place of
the result's dtype, plus fp32's error on the magnitudes that went into that element.
"""

import math

import torch

import fusedops
from fusedops import combine_routes, route_tokens
from fusedops.ops.attention_step import qk_norm_rope_attention as attention_step
from fusedops.weights.frozen_rows import FrozenRows
from support.delta_oracles import gated_delta_rule  # noqa: F401 (verify finds it by name)
from support.inputs import BF16, FP8, FP16, FP32, owned_rows, randn

FP32_ERROR = 1e-6
MATRIX_UNIT_ERROR = 4  # Times that: such units truncate their sums, and do not restart them.

on_accelerator = on_gpu = has_bf16_pairs = False  # Set by the backend fixture.


def assert_close(actual, expected, dtype, magnitude=None, error=FP32_ERROR):
    assert (actual.dtype, actual.shape) == (dtype, expected.shape)
    info = torch.finfo(dtype)
    slack = error * (expected.abs() if magnitude is None else magnitude)
    bound = ((expected.abs() + slack).clamp_min(info.tiny)) * info.eps / 2 + slack
    wrong = ~((actual.double() - expected).abs() <= bound) & (actual.double() != expected)
    assert not wrong.any(), (
        f"{int(wrong.sum())} of {wrong.numel()} wrong, first at {wrong.nonzero()[0].tolist()}:"
        f" {actual.double()[wrong][0]} for {expected[wrong][0]}"
    )


def same_bits(a, b):
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[a.element_size()]
    return a.dtype == b.dtype and torch.equal(a.view(bits), b.view(bits))


def spread(scales, group, width):
    return scales.double().repeat_interleave(group, -1)[..., :width]


def real_weight(weight):
    if isinstance(weight, FrozenRows):
        return weight._values.double()
    return (weight.dequantize() if isinstance(weight, fusedops.PackedWeight) else weight).double()


def product(x, x_scale, w, quant):
    """Returns x @ w.T and its magnitude."""
    real_x, k = x.double(), x.shape[-1]
    if x_scale is not None:
        group = next(
            g for g in (max(k, 1), 128, 32) if x_scale.shape[-1] in (math.ceil(k / g), math.ceil(max(k, 1) / g))
        )
        real_x = real_x * spread(x_scale, group, k)
    magnitude = real_x.abs() @ w.abs().T * (MATRIX_UNIT_ERROR if on_accelerator else 1)
    if quant not in (None, "fp8") and k and not on_accelerator and x.dtype != torch.int8:
        # The kernel rounds each group of 128 inputs to 8 bits, in steps that come from the second largest.
        groups = torch.nn.functional.pad(real_x.abs(), (0, -k % 128)).unflatten(-1, (math.ceil(k / 128), 128))
        steps = spread(groups.topk(2).values[..., 1], 128, k) / 127 * (1 + 2**-15)
        magnitude = magnitude + (steps / 2) @ w.abs().T / FP32_ERROR
    if quant == "uint4":
        magnitude = 3 * magnitude  # The kernels use 20 bits of an fp32 scale.
    return real_x @ w.T, magnitude


def vendor_roundings(x, x_scale, weight):
    """How many operands a GPU may round to 16 bits: for many rows, those whose scales change along K."""
    rows, packed = math.prod(x.shape[:-1]), isinstance(weight, fusedops.PackedWeight)
    if not on_gpu or x.dtype == FP32 or rows < (17 if not packed else 257 if weight.quant else 128):
        return 0
    return (x_scale is not None and x_scale.shape[-1] > 1) + (packed and weight._description[3] > 0)


def dense_product(x, x_scale, weight, *addends):
    expected, magnitude = product(x, x_scale, real_weight(weight), getattr(weight, "quant", None))
    rounding = vendor_roundings(x, x_scale, weight) * torch.finfo(FP16 if x.dtype == FP16 else BF16).eps / 2
    magnitude = magnitude * (1 + rounding / (MATRIX_UNIT_ERROR * FP32_ERROR))
    for term in addends:
        if term is not None:
            expected, magnitude = expected + term.double(), magnitude + term.double().abs()
    return expected, magnitude


def gemm(run, x, weight, residual=None, out=None, x_scale=None, bias=None, out_dtype=None):
    expected, magnitude = dense_product(x, x_scale, weight, bias, residual)
    like = next(t for t in (out, residual, x) if t is not None)
    result = run()
    assert_close(result, expected, out_dtype or (like.dtype if like.element_size() > 1 else BF16), magnitude)
    if getattr(weight, "quant", None) and expected.numel() >= 64:
        assert (result.double() - expected).norm() <= 2e-2 * expected.norm()
    return result


def gated(gate, up, activation="silu", clamp=None):
    """Returns the two factors of the result, and the sigmoid's argument."""
    # Not clamp(), whose gradient at the limit itself depends on torch's version.
    limit = clamp or math.inf
    g, u = torch.where(gate > limit, limit, gate), torch.where(up.abs() > limit, limit * up.sign().detach(), up)
    logit = {"silu": g, "gpt_oss": 1.702 * g, "gelu_tanh": 2 * math.sqrt(2 / math.pi) * (g + 0.044715 * g**3)}[
        activation
    ]
    return g * logit.sigmoid(), u + (activation == "gpt_oss"), logit


def swiglu_gemm(run, x, weight, x_scale=None, bias=None, out_dtype=None, **gating):
    dtype, (sums, magnitude) = (
        out_dtype or (x.dtype if x.element_size() > 1 else BF16),
        dense_product(x, x_scale, weight, bias),
    )
    if on_gpu and dtype != FP32 and math.prod(x.shape[:-1]) > 16:  # The vendor's route may round the gate and up.
        magnitude = (
            magnitude + (sums - (0 if bias is None else bias.double())).abs() * torch.finfo(dtype).eps / 2 / FP32_ERROR
        )
    (gate, up), (gate_size, up_size) = sums.tensor_split(2, -1), magnitude.tensor_split(2, -1)
    silu, up, _ = gated(gate, up, **gating)
    # The slope of each activation is at most 1.13.
    carried = 1.13 * gate_size * (up.abs() + FP32_ERROR * up_size) + silu.abs() * up_size
    result = run()
    assert_close(result, silu * up, dtype, carried + (silu * up).abs())
    if result.numel() >= 64:
        assert (result.double() - silu * up).norm() <= (0.1 if gating.get("clamp") else 3e-2) * (silu * up).norm()


def down_proj_writeback(run, residual, out=None, **arguments):
    assert gemm(run, residual=residual, out=out, **arguments) is (residual if out is None else out)


def row_slices(group_sizes):
    ends = group_sizes.cumsum(0).tolist()
    return [slice(end - size, end) for end, size in zip(ends, group_sizes.tolist(), strict=True)]


def grouped_gemm(run, x, weight, group_sizes, x_scale=None, bias=None, group_offset=0, out_dtype=None):
    expected, magnitude = torch.zeros(2, len(x), weight.shape[1], dtype=torch.float64)
    biases = torch.zeros(weight.shape[:2]) if bias is None else bias
    for w, b, rows in zip(real_weight(weight), biases, row_slices(group_sizes)[group_offset:], strict=False):
        scales = None if x_scale is None else x_scale[rows]
        expected[rows], magnitude[rows] = product(x[rows], scales, w, getattr(weight, "quant", None))
        expected[rows], magnitude[rows] = expected[rows] + b, magnitude[rows] + b.abs()
    assert_close(run(), expected, out_dtype or (x.dtype if x.element_size() > 1 else BF16), magnitude)


def grouped_gemm_wgrad(run, x, grad, group_sizes, out_dtype=None):
    expected, magnitude = torch.zeros(2, len(group_sizes), grad.shape[1], x.shape[1], dtype=torch.float64)
    for group, rows in enumerate(row_slices(group_sizes)):
        expected[group], magnitude[group] = product(grad[rows].T, None, x[rows].T.double(), None)
    assert_close(run(), expected, out_dtype or x.dtype, magnitude)


def as_float(scale):
    return 1.0 if scale is None else float(scale)


class Attention:
    """The expected results of queries, filled in a row at a time. Those of other queries are zeros and -inf."""

    def __init__(self, q, k_cache, v_cache, block_table, scale=None, k_scale=None, v_scale=None, sinks=None):
        self.q, self.table, self.scale = q, block_table, q.shape[2] ** -0.5 if scale is None else scale
        self.sides = (k_cache, k_scale), (v_cache, v_scale)
        self.expected, self.magnitude = torch.zeros(2, *q.shape, dtype=torch.float64)
        self.sinks = sinks
        self.lse = torch.full(q.shape[:2], -math.inf).double() if sinks is None else sinks.double().repeat(len(q), 1)

    def add_row(self, row, queries, t, visible=None, q_doubt=None):
        """The `queries` see positions `t`, where `visible`. Each of their features may be off by `q_doubt`."""
        _, kv_heads, page_size, _ = self.sides[0][0].shape
        pages = torch.full_like(t, row) if self.table is None else self.table[row, t // page_size]
        k, v = (
            cache[pages, :, t % page_size].double().repeat_interleave(self.q.shape[1] // kv_heads, 1) * as_float(factor)
            for cache, factor in self.sides
        )
        scores = torch.einsum("qhd,thd->qht", self.q[queries].double(), k) * self.scale
        if visible is not None:
            scores = scores.masked_fill(~visible[:, None], -math.inf)
        if self.sinks is not None:
            scores = torch.cat([scores, self.sinks.expand(scores.shape[:2])[:, :, None]], 2)
        self.expected[queries], self.magnitude[queries] = (
            torch.einsum("qht,thd->qhd", scores.softmax(2)[:, :, : len(t)], x) for x in (v, v.abs())
        )
        self.lse[queries] = scores.logsumexp(2)
        if q_doubt is not None and len(t):
            score_doubt = torch.einsum("qhd,thd->qht", q_doubt[queries], k.abs()).amax(2, keepdim=True) * self.scale
            self.magnitude[queries] *= 1 + 2 * score_doubt / self.error()

    def error(self):
        on_bf16_unit = has_bf16_pairs and self.q.dtype == self.sides[0][0].dtype == BF16
        rounded_probabilities = (on_accelerator or on_bf16_unit) * torch.finfo(self.q.dtype).eps / 2
        return 10 * FP32_ERROR + rounded_probabilities

    def check(self, result, return_lse=False, more_error=0):
        if return_lse:
            result, lse = result
            assert_close(lse, self.lse, FP32, self.lse.abs().nan_to_num(posinf=0) + 10)
        assert_close(result, self.expected, self.q.dtype, self.magnitude, self.error() + more_error)


def flash_decode_attention(
    run, q, k_cache, v_cache, seq_lens=None, seq_starts=None, mask=None, block_table=None, return_lse=False, **scales
):
    attention = Attention(q, k_cache, v_cache, block_table, **scales)
    capacity = k_cache.shape[2] * (1 if block_table is None else block_table.shape[1])
    for b in range(len(q)):
        t = torch.arange(capacity if seq_lens is None else seq_lens[b])[0 if seq_starts is None else seq_starts[b] :]
        attention.add_row(b, slice(b, b + 1), t if mask is None else t[mask[b, t]])
    attention.check(run(), return_lse)


def flash_varlen_attention(
    run, q, k_cache, v_cache, q_starts, seq_lens, block_table=None, window=None, max_keys=None, return_lse=False,
    max_queries=None, cached_keys=None, **scales,
):  # fmt: skip
    attention = Attention(q, k_cache, v_cache, block_table, **scales)
    for b, (queries, length) in enumerate(zip(row_slices(q_starts.diff()), seq_lens.tolist(), strict=True)):
        age = torch.arange(length - (queries.stop - queries.start), length)[:, None] - torch.arange(length)
        visible = (age >= 0) & (age < (window or length))
        attention.add_row(b, queries, visible.any(0).nonzero()[:, 0], visible[:, visible.any(0)])
    # The vendor's route rounds an FP8 cache's values once they are scaled. The cases' keys have an exact scale.
    rounds_values = on_gpu and max_keys is not None and k_cache.dtype == FP8
    rounds_twice = on_gpu and max_keys is not None and attention.sinks is not None  # It applies sinks afterwards.
    attention.check(run(), return_lse, (rounds_values + rounds_twice) * torch.finfo(q.dtype).eps / 2)


def rotate(x, cos, sin, rotary_dim, interleaved):
    """Returns the result and its magnitude."""
    dim = x.shape[-1] if rotary_dim is None else rotary_dim
    feature, half = torch.arange(dim), max(dim // 2, 1)
    pair, second = (feature // 2, feature % 2) if interleaved else (feature % half, feature // half)
    partner = feature ^ 1 if interleaved else (feature + half) % (2 * half)
    column = feature if cos.shape[-1] == dim else pair
    own = x[..., :dim] * cos.double()[..., column]
    crossed = x[..., partner] * (2 * second - 1) * sin.double()[..., column]
    return torch.cat([own + crossed, x[..., dim:]], -1), torch.cat([own.abs() + crossed.abs(), x[..., dim:].abs()], -1)


def rope_repeat(run, q, k, v, cos, sin, rotary_dim=None, interleaved=False, repeat=True):
    copies = q.shape[1] // k.shape[1] if repeat else 1
    q_out, k_out, v_out = run()
    for result, x in ((q_out, q), (k_out, k.repeat_interleave(copies, 1))):
        expected, magnitude = rotate(x.double(), cos.unsqueeze(-3), sin.unsqueeze(-3), rotary_dim, interleaved)
        assert_close(result, expected, q.dtype, magnitude)
    assert v_out is None if v is None else same_bits(v_out, v.repeat_interleave(copies, 1))


def normalize(x, weight, eps):
    return x.double() / (x.double().square().mean(-1, keepdim=True) + eps).sqrt() * weight.double()


def rms_norm(run, x, weight=None, residual=None, eps=1e-6, out_dtype=None):
    y, added = (
        normalize(x, torch.ones(1) if weight is None else weight, eps),
        torch.zeros_like(x) if residual is None else residual,
    )
    assert_close(run(), y + added, out_dtype or added.dtype, y.abs() + added.abs())


def add_rms_norm(run, x, residual, weight=None, eps=1e-6, out_dtype=None):
    out, total = run()
    assert_close(total, x.double() + residual, residual.dtype, x.double().abs() + residual.abs())
    rms_norm(lambda: out, total, weight, eps=eps, out_dtype=out_dtype or x.dtype)


def norm_and_rotate(x, weight, eps, cos, sin, rotary_dim=None, interleaved=False):
    x = x.double() if weight is None else normalize(x, weight, eps)
    return rotate(x, cos[:, None], sin[:, None], rotary_dim, interleaved)


def qk_norm_rope_cache(
    run, q, k, v, cos, sin, k_cache, v_cache, slots, positions=None, q_weight=None, k_weight=None,
    eps=1e-6, rotary_dim=None, interleaved=False, k_scale=None, v_scale=None, out_dtype=None,
):  # fmt: skip
    rows = torch.arange(len(q)) if positions is None else positions

    def prepare(x, weight):
        return norm_and_rotate(x, weight, eps, cos[rows], sin[rows], rotary_dim, interleaved)

    before = k_cache.double(), v_cache.double()
    expected, magnitude = prepare(q, q_weight)
    assert_close(run(), expected, out_dtype or (BF16 if k_cache.dtype == FP8 else k_cache.dtype), magnitude)
    assert_cache_holds(k_cache, v_cache, before, slots, prepare(k, k_weight), v, k_scale, v_scale)


def qk_norm_rope_attention(
    run, qkv, cos, sin, k_cache, v_cache, slots, seq_lens, block_table, arrivals, out_dtype,
    q_weight=None, k_weight=None, eps=1e-6, window=None, max_keys=None, **softmax,
):  # fmt: skip
    kv_heads, before = k_cache.shape[1], (k_cache.double(), v_cache.double())
    q, k, v = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    result = run()
    assert_cache_holds(k_cache, v_cache, before, slots, norm_and_rotate(k, k_weight, eps, cos, sin), v)
    # The query is rounded. Within fp32's error of a tie, it may go either way.
    q, magnitude = norm_and_rotate(q, q_weight, eps, cos, sin)
    low, high = ((q + side * FP32_ERROR * magnitude).to(out_dtype).double() for side in (-1, 1))
    attention = Attention(q.to(out_dtype), k_cache, v_cache, block_table, **softmax)
    for b, length in enumerate(seq_lens.tolist()):
        attention.add_row(b, slice(b, b + 1), torch.arange(length)[-(window or 0) :], q_doubt=high - low)
    attention.check(result)


def assert_cache_holds(k_cache, v_cache, before, slots, new_keys, v, k_scale=None, v_scale=None):
    """`new_keys` comes with its magnitude. Every other slot must be as it was `before`."""
    kept, page_size = slots >= 0, k_cache.shape[2]
    where = (slots[kept] // page_size, slice(None), slots[kept] % page_size)
    new = new_keys, (v.double(), v.double().abs())
    for cache, expected, (values, sizes), scale in zip(
        (k_cache, v_cache), before, new, (k_scale, v_scale), strict=True
    ):
        magnitude, limit = torch.zeros_like(expected), torch.finfo(cache.dtype).max
        expected[where] = (values[kept] / as_float(scale)).clamp(-limit, limit)
        magnitude[where] = sizes[kept] / as_float(scale)
        assert torch.equal(cache.double().isnan(), expected.isnan())
        assert_close(cache.float().nan_to_num().to(cache.dtype), expected.nan_to_num(), cache.dtype, magnitude)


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


preshuffle_gemm = out_proj_residual = gemm


def written_arguments(op, arguments):
    if op == "down_proj_writeback":
        return {"out" if "out" in arguments else "residual"}
    return {"k_cache", "v_cache"} if op.startswith("qk_norm_rope") else {"clamp_counts"}


def function_of(op):
    return attention_step if op == "qk_norm_rope_attention" else getattr(fusedops, op)


def verify(op, arguments, function=None):
    """Also checks that the op leaves its other arguments alone."""
    read_only = {
        n: t for n, t in arguments.items() if isinstance(t, torch.Tensor) and n not in written_arguments(op, arguments)
    }
    before = {name: tensor.clone() for name, tensor in read_only.items()}
    globals()[op](lambda: (function or function_of(op))(**arguments), **arguments)
    assert all(same_bits(tensor, before[name]) for name, tensor in read_only.items())


def check_routing(x, logits, top_k, normalize):
    rows, weights, sizes, places = route_tokens(x, logits, top_k, normalize=normalize)
    chosen = [sorted(range(len(row)), key=lambda e, row=row: (-row[e], e))[:top_k] for row in logits.tolist()]
    routes = sorted((expert, token, i) for token, experts in enumerate(chosen) for i, expert in enumerate(experts))
    experts, tokens, ranks = torch.tensor(routes, dtype=torch.int64).view(-1, 3).T
    assert sizes.tolist() == experts.bincount(minlength=logits.shape[1]).tolist()
    assert places[tokens, ranks].tolist() == list(range(len(routes)))
    assert same_bits(rows, x[tokens])
    expected = logits.double().softmax(1)[tokens, experts]
    if normalize:
        expected /= torch.zeros(len(x), dtype=torch.float64).index_add(0, tokens, expected)[tokens]
    assert_close(weights, expected, FP32, error=2e-6)

    residual, results = randn(*x.shape), randn(*rows.shape, dtype=x.dtype)
    for given, weighted in ((None, results.double()), (weights, results.double() * weights[:, None])):
        total, magnitude = (f(residual.double()).index_add(0, tokens, f(weighted)) for f in (torch.clone, torch.abs))
        assert_close(combine_routes(residual, results, places, weights=given), total, FP32, magnitude)
