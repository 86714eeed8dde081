"""The norms and RoPE in float64."""

import torch

from support.oracles.bounds import assert_close, same_bits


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
