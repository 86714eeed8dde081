"""Each spelling that the backend fuses, and each near miss that it must leave."""

import math

import pytest
import torch
from support.compiling import assert_agree, fresh, ops_run_by, without_inductor
from support.inputs import BF16, FP8, FP32, randn
from torch.nn import functional as F

import fusedops

sdpa = F.scaled_dot_product_attention
NO_REPEAT = "no repeat is left in the graph"
FLASH = {"flash_attention": 1, NO_REPEAT: 0}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def linear_inputs(n):
    return randn(1, n, 48), randn(24, 48) / 7, randn(24), randn(1, n, 24)


def in_place(x, w, b, r):
    r += F.linear(x, w, b)
    return r


def in_place_on_the_product(x, w, b, r):
    y = F.linear(x, w, b)
    y.add_(r)
    return y * 2


def in_place_on_a_view(x, w, b, r):
    r[:, 1:].add_(F.linear(x[:, 1:], w))


def in_place_on_its_own_input(x, w, b, r):
    r += F.linear(r, w[:, :24])


def input_changed_before_the_add(x, w, b, r):
    y = F.linear(x, w)
    x[0].mul_(2)
    return r + y


def input_set_before_the_add(x, w, b, r):
    y = F.linear(x, w)
    w[0] = 1
    return r + y


def input_activated_before_the_add(x, w, b, r):
    y = F.linear(x, w)
    F.relu(x, True)
    return r + y


def product_changed_before_the_add(x, w, b, r):
    y = F.linear(x, w)
    y.mul_(2)
    return r + y


def grad_mode_changed_before_the_add(x, w, b, r):
    with torch.no_grad():
        y = F.linear(x, w)
    return r + y


RESIDUAL, GEMM = {"out_proj_residual": 1}, {"preshuffle_gemm": 1}
LINEARS = {
    "addmm": (lambda x, w, b, _: torch.addmm(b, x[0], w.T), {"preshuffle_gemm": 1}),
    "addmm and a residual": (lambda x, w, b, r: r + torch.addmm(b, x[0], w.T).view_as(r), {"out_proj_residual": 1}),
    "addmm with a beta": (lambda x, w, b, _: torch.addmm(b, x[0], w.T, beta=2), {}),
    "residual last": (lambda x, w, b, r: F.linear(x, w, b) + r, RESIDUAL),
    "residual first": (lambda x, w, b, r: torch.add(r, F.linear(x, w)), RESIDUAL),
    "matmul": (lambda x, w, b, r: r.add(x @ w.T), RESIDUAL),
    "reshaped": (lambda x, w, b, r: F.linear(x[0], w, bias=b).view(r.shape) + r, RESIDUAL),
    "idle dropout": (lambda x, w, b, r: r + F.dropout(F.linear(x, w), training=False), RESIDUAL),
    "fp32 residual": (lambda x, w, b, r: F.linear(x.to(BF16), w.to(BF16)).float() + r, RESIDUAL),
    "size of the product": (lambda x, w, b, r: ((y := F.linear(x, w)) + r).view(y.size(1), -1), RESIDUAL),
    "transposed residual": (lambda x, w, b, r: (r.mT.contiguous().mT + F.linear(x, w)).mT.view(-1), RESIDUAL),
    "two linears": (lambda x, w, b, r: F.linear(x, w) + F.linear(x, w * 2), RESIDUAL | GEMM),
    "in place": (in_place, {"down_proj_writeback": 1}),
    "in place on the product": (in_place_on_the_product, RESIDUAL),
    "in place on a view": (in_place_on_a_view, RESIDUAL),
    "in place on its own input": (in_place_on_its_own_input, RESIDUAL),
    "alone": (lambda x, w, b, r: F.linear(x, w, b), GEMM),
    "alone with a cast": (lambda x, w, b, r: F.linear(x.to(BF16), w.to(BF16)).float(), GEMM),
    "another user": (lambda x, w, b, r: ((y := F.linear(x, w)) + r, y), GEMM),
    "alpha": (lambda x, w, b, r: torch.add(r, F.linear(x, w), alpha=2), GEMM),
    "broadcast residual": (lambda x, w, b, r: F.linear(x, w) + r[:, :1], GEMM),
    "dropout": (lambda x, w, b, r: r + F.dropout(F.linear(x, w), 1.0), GEMM),
    "input changed": (input_changed_before_the_add, GEMM),
    "input set": (input_set_before_the_add, GEMM),
    "input activated": (input_activated_before_the_add, GEMM),
    "product changed": (product_changed_before_the_add, GEMM),
    "grad mode changed": (grad_mode_changed_before_the_add, GEMM),
    "float64": (lambda x, w, b, r: F.linear(x.double(), w.double()) + r, {}),
    "many fp32 rows": (lambda x, w, b, r: F.linear(x.repeat(50, 1, 1), w), {}),
}


def row_inputs(n):
    return randn(2, n, 512, dtype=BF16), randn(2, n, 512, dtype=BF16), randn(512, dtype=BF16)


def transformers_norm(x, _, w):
    h = x.to(FP32)
    return w * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


def joined(x, *_):
    gate, up = x.float().chunk(2, dim=-1)
    return F.silu(gate) * up


def quantize(y, size=128, floor=1e-4):
    groups = y.unflatten(-1, (-1, size))
    peak = groups.abs().amax(-1, keepdim=True).clamp_min(floor)
    return (groups * (448 / peak)).to(FP8).flatten(-2), peak.squeeze(-1) / 448


def quantize_by_division(x, u, _):
    groups = (F.silu(x.float()) * u.float()).view(-1, 32)
    scale = torch.clamp(groups.abs().amax(dim=1), min=1e-4) / 448.0
    return (groups / scale.unsqueeze(1)).clamp(-448, 448).to(FP8).view(x.shape), scale


NORM, SWIGLU, QUANT = {"rms_norm": 1}, {"swiglu": 1}, {"swiglu_fp8_quant": 1}
ROWS = {
    "transformers' norm": (transformers_norm, NORM),
    "gpt-fast's norm": (lambda x, _, w: ((h := x.float()) * torch.rsqrt(torch.mean(h * h, dim=-1, keepdim=True) + 1e-5)).type_as(x) * w, NORM),
    "norm by division": (lambda x, *_: x / (1e-6 + x.square().mean(2, True)).sqrt(), NORM),
    "F.rms_norm": (lambda x, _, w: F.rms_norm(x, [512], w, 1e-3), NORM),
    "F.rms_norm by default": (lambda x, *_: F.rms_norm(x / 1000, (512,)), NORM),
    "add, then norm": (lambda x, u, w: (total := x + u, F.rms_norm(total, [512], w, 1e-3)), {"add_rms_norm": 1}),
    "broadcast add, then norm": (lambda x, _, w: F.rms_norm(x + w, [512], w, 1e-3), NORM),
    "norm times a matrix": (lambda x, u, _: F.rms_norm(x, [512], eps=1e-6) * u, NORM),
    "norm of another tensor": (lambda x, u, _: x * (u.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt(), {}),
    "norm of another dimension": (lambda x, *_: x * (x.pow(2).mean(1, keepdim=True) + 1e-6).rsqrt(), {}),
    "norm of cubes": (lambda x, *_: x * (x.pow(4).mean(-1, keepdim=True) + 1e-6).rsqrt(), {}),
    "norm that returns its factor": (lambda x, *_: (x * (f := (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()), f), {}),
    "two tensors": (lambda x, u, _: u * F.silu(x), SWIGLU),
    "chunks": (joined, SWIGLU),
    "slices": (lambda x, *_: F.silu(x[..., :256]) * x[..., 256:], SWIGLU),
    "up first": (lambda x, *_: F.silu(x[..., 256:]) * x[..., :256], SWIGLU),
    "sigmoid": (lambda x, u, _: x * torch.sigmoid(x) * u, SWIGLU),
    "GeGLU": (lambda x, u, _: F.gelu(x, approximate="tanh") * u, SWIGLU),
    "exact GELU": (lambda x, u, _: F.gelu(x) * u, {}),
    "broadcast up": (lambda x, _, w: F.silu(x) * w, {}),
    "silu in place": (lambda x, u, _: F.silu(x, inplace=True) * u, {}),
    "silu has another user": (lambda x, u, _: ((s := F.silu(x)) * u, s), {}),
    "quantised": (lambda x, *_: quantize(joined(x)), QUANT),
    "quantised by division": (quantize_by_division, QUANT),
    "groups of 64": (lambda x, *_: quantize(joined(x), size=64), SWIGLU),
    "another floor": (lambda x, *_: quantize(joined(x), floor=1.0), SWIGLU),
    "y has another user": (lambda x, *_: (quantize(y := joined(x)), y), SWIGLU),
}  # fmt: skip


def rope_inputs(n):
    return randn(2, n, 6, 16), randn(2, n, 3, 16), randn(2, n, 3, 16), randn(2, n, 16), randn(2, n, 16)


def rotate(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), dim=-1) * sin


def rope(repeat, rotate=rotate):
    def function(q, k, v, cos, sin):
        q, k, v, cos, sin = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), cos[:, None], sin.unsqueeze(1)
        return rotate(q, cos, sin), repeat(rotate(k, cos, sin)), repeat(v)

    return function


def expand_and_reshape(x):
    batch, heads, positions, features = x.shape
    return x[:, :, None].expand(batch, heads, 2, positions, features).reshape(batch, 2 * heads, positions, features)


REPEATS = {
    "repeat_interleave": lambda x: x.repeat_interleave(2, dim=1),
    "torch.repeat_interleave": lambda x: torch.repeat_interleave(x.contiguous(), 2, -3),
    "expand and reshape": expand_and_reshape,
    "contiguous between": lambda x: x.unsqueeze(2).expand(-1, -1, 2, -1, -1).contiguous().flatten(1, 2),
    "clone between": lambda x: x.clone().unsqueeze(2).clone().expand(-1, -1, 2, -1, -1).clone().flatten(1, 2),
}


def rotate_in_halves(x, cos, sin):
    (x1, x2), cos, sin = x.chunk(2, -1), cos[..., :8], sin[..., :8]
    return torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin], -1)


def rotate_pairs(x, cos, sin):
    x1, x2, cos, sin = x[..., ::2], x[..., 1::2], cos[..., :8], sin[..., :8]
    return torch.stack([x1 * cos - x2 * sin, x1 * sin + x2 * cos], -1).flatten(-2)


def one_position(q, k, v, cos, sin):
    q, k, v = (x[:, :1].transpose(1, 2) for x in (q, k, v))
    q, k = rotate(q, cos[0, :1], sin[0, :1]), rotate(k, cos[0, :1], sin[0, :1])
    return q, k.expand(2, 3, 2, 16).reshape(2, 6, 1, 16), v.expand(-1, -1, 2, -1).reshape(q.shape)


def token_major(q, k, v, cos, sin):
    q, k = rotate(q, cos[:, :, None], sin[:, :, None]), rotate(k, cos[:, :, None], sin[:, :, None])
    return *(x.transpose(1, 2).repeat_interleave(2, 1) for x in (k, v)), q.view(2, -1)


ROPE = {"rope_repeat": 1}
REPEATED = ROPE | {NO_REPEAT: 0}
ROPES = {
    **{name: (rope(repeat), REPEATED) for name, repeat in REPEATS.items()},
    "a dimension that is already 1": (one_position, REPEATED),
    "token-major": (token_major, REPEATED),
    "halves": (rope(expand_and_reshape, rotate_in_halves), REPEATED),
    "pairs": (rope(expand_and_reshape, rotate_pairs), REPEATED),
    "no repeat": (rope(lambda x: x), ROPE),
    "tiled, not interleaved": (rope(lambda x: x[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2)), ROPE),
    "repeat of positions": (rope(lambda x: x.repeat_interleave(2, 2)), ROPE),
    "k is kept too": (rope(lambda x: (x, expand_and_reshape(x))), ROPE),
    "q alone": (lambda q, k, v, cos, sin: rotate(q, cos[:, :, None], sin[:, :, None]), ROPE),
    "two tables": (lambda q, k, v, c, s: (rotate(q, c[:, :, None], s[:, :, None]), rotate(k, s[:, :, None], c[:, :, None])), {"rope_repeat": 2}),
    "a table for each head": (lambda q, k, v, cos, sin: rotate(k, v, v * 2), {}),
    "halves not swapped": (rope(lambda x: x, lambda x, c, s: x * c + torch.cat((-x[..., :8], x[..., 8:]), -1) * s), {}),
    "halves of another": (lambda q, k, v, c, s: k * c[:, :, None] + torch.cat((-v[..., 8:], v[..., :8]), -1) * s[:, :, None], {}),
}  # fmt: skip


def attention_inputs(n):
    mask = (torch.rand(2, 1, 1, n) < 0.5).index_fill(3, torch.tensor(1), True)
    return randn(2, 6, 1, 16), randn(2, 3, n, 16), randn(2, 3, n, 16), mask


def repeated(function, repeat=expand_and_reshape):
    return lambda q, k, v, mask: function(q, repeat(k), repeat(v), mask)


def spelled_out(q, k, v, mask):
    scores = (q @ k.transpose(-2, -1) / math.sqrt(16)).masked_fill(~mask, -math.inf)
    return torch.matmul(F.softmax(scores, dim=-1, dtype=FP32).to(q.dtype), v)


ATTENTION = {"flash_decode_attention": 1, NO_REPEAT: 0}
ATTENTIONS = {
    **{f"after {name}": (repeated(sdpa, repeat), ATTENTION) for name, repeat in REPEATS.items()},
    "enable_gqa": (lambda q, k, v, _: sdpa(q, k, v, scale=0.4, enable_gqa=True), ATTENTION),
    "one mask for all rows": (repeated(lambda q, k, v, m: sdpa(q, k, v, attn_mask=m[0, 0])), ATTENTION),
    "spelled out": (repeated(spelled_out), ATTENTION),
    "additive mask": (repeated(lambda q, k, v, m: sdpa(q, k, v, m.float())), {}),
    "per-head mask": (repeated(lambda q, k, v, m: sdpa(q, k, v, m | (q[..., :1] > 0))), {}),
    "attention dropout": (repeated(lambda q, k, v, _: sdpa(q, k, v, dropout_p=1e-12)), {}),
    "is_causal": (repeated(lambda q, k, v, _: sdpa(q, k, v, is_causal=True)), {}),
    "two queries": (repeated(lambda q, k, v, _: sdpa(q.repeat(1, 1, 2, 1), k, v)), {}),
    "two masked queries": (repeated(lambda q, k, v, m: sdpa(q.repeat(1, 1, 2, 1), k, v, m.repeat(1, 1, 2, 1))), FLASH),
    "two causal queries": (repeated(lambda q, k, v, _: sdpa(q.repeat(1, 1, 2, 1), k, v, is_causal=True)), {}),
}

PATTERNS = {
    name: (make, *entry)
    for make, table in (
        (linear_inputs, LINEARS),
        (row_inputs, ROWS),
        (rope_inputs, ROPES),
        (attention_inputs, ATTENTIONS),
    )
    for name, entry in table.items()
}


def check(name, backend, dynamic):
    make, function, expected_ops = PATTERNS[name]
    graphs = []

    def keep_graph(module, example_inputs):
        graphs.append(module.graph)
        return backend(module, example_inputs)

    compiled = torch.compile(function, backend=keep_graph, fullgraph=True, dynamic=dynamic)
    for size in (5, 7) if dynamic else (5,):
        inputs = make(size)
        compiled(*fresh(inputs))
        ours, theirs = fresh(inputs), fresh(inputs)
        result, ops = ops_run_by(lambda: compiled(*ours))  # noqa: B023
        assert ops == {op: count for op, count in expected_ops.items() if count}
        assert_agree(
            (result, ours),
            (function(*theirs), theirs),
            1e-2 if make is row_inputs or "BF16" in function.__code__.co_names else 1e-5,
        )
    if NO_REPEAT in expected_ops:
        assert not [
            node
            for node in graphs[-1].nodes
            if "expand" in str(node.target) or "repeat_interleave" in str(node.target)
            if not node.meta.get("fused")
        ]


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", PATTERNS)
def test_pattern(name, dynamic):
    check(name, without_inductor, dynamic)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["in place", "in place on a view", "quantised", "token-major", "spelled out"])
def test_pattern_through_inductor(name):
    check(name, fusedops.compile.backend, dynamic=True)


@pytest.mark.parametrize(
    "name",
    ["residual last", "reshaped", "grad mode changed", "transformers' norm", "chunks", "up first", "expand and reshape",
     "pairs", "token-major", "q alone", "enable_gqa", "in place on the product", "add, then norm",
     "two masked queries", "addmm"],
)  # fmt: skip
@pytest.mark.parametrize("tables_learn", [False, True])
def test_gradients(name, tables_learn):
    make, function, _ = PATTERNS[name]
    inputs = [t.float() if t.is_floating_point() else t for t in make(5)]
    for tensor in inputs if tables_learn else inputs[:3]:
        tensor.requires_grad_(tensor.is_floating_point())

    def gradients(run):
        leaves = fresh(inputs)
        results = torch.utils._pytree.tree_leaves(run(*leaves))
        loss = sum(result.sin().sum() for result in results)
        return loss.requires_grad and torch.autograd.grad(
            loss, [t for t in leaves if t.requires_grad], materialize_grads=True
        )

    assert_agree(
        gradients(torch.compile(function, backend=without_inductor, fullgraph=True)), gradients(function), 1e-4
    )
