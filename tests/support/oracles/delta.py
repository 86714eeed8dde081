"""Inputs for the gated delta rule and the ops around it, and their results by a float64 recurrence."""

import itertools
import math

import torch
from torch.nn.functional import silu, softplus

from fusedops.ops.delta_net import Recurrence, causal_conv, delta_net
from fusedops.ops.gate import sigmoid_gate
from support.inputs import BF16, FP32, randn


def rule_inputs(
    lengths, key_heads, heads, key_dim, value_dim, dtype=BF16, packed=False, padding=0, decay=0.1, state=False, **more
):
    """Without `packed`, the lengths are equal. `decay` is the typical size of g."""
    rows = (1, sum(lengths) + padding) if packed else (len(lengths), max(lengths, default=0))
    normalized = more.get("use_qk_l2norm_in_kernel")
    q, k = (randn(*rows, key_heads, key_dim) * (1 if normalized else 0.7 * key_dim**-0.5) for _ in range(2))
    arguments = {"q": q.to(dtype), "k": k.to(dtype), "v": randn(*rows, heads, value_dim, dtype=dtype)}
    arguments |= {"g": -decay * randn(*rows, heads).exp(), "beta": torch.rand(*rows, heads).to(dtype)}
    if packed:
        for tensor in arguments.values():
            tensor[:, sum(lengths) :] = math.nan
        arguments["cu_seqlens"] = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    if state:
        arguments |= {"initial_state": randn(len(lengths), heads, key_dim, value_dim), "output_final_state": True}
    return arguments | more


def _unit(x):
    return x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()


def _step(state, q, k, v, g, beta):
    q, k = (x.repeat_interleave(len(v) // len(x), 0) for x in (q, k))
    state = state * g.exp()[:, None, None]
    state = state + torch.einsum("hk,hv->hkv", k, beta[:, None] * (v - torch.einsum("hkv,hk->hv", state, k)))
    return state, torch.einsum("hkv,hk->hv", state, q)


def rule(q, k, v, g, beta, scale=None, initial_state=None, use_qk_l2norm_in_kernel=False, cu_seqlens=None, **_):
    """The outputs and the final states, through which autograd can go."""
    (batch, length, _, key_dim), shape = q.shape, v.shape
    starts = [row * length for row in range(batch + 1)] if cu_seqlens is None else cu_seqlens.tolist()
    tokens = list(zip(*(x.double().flatten(0, 1)[: starts[-1]] for x in (q, k, v, g, beta)), strict=True))
    zeros = torch.zeros(len(starts) - 1, shape[2], key_dim, shape[3], dtype=torch.float64)
    outputs, finals = [], []
    for state, (first, end) in zip(
        zeros if initial_state is None else initial_state.double(), itertools.pairwise(starts), strict=True
    ):
        for query, key, *rest in tokens[first:end]:
            state, output = _step(
                state, *((_unit(query), _unit(key)) if use_qk_l2norm_in_kernel else (query, key)), *rest
            )
            outputs.append(output[None] * (key_dim**-0.5 if scale is None else scale))
        finals.append(state[None])
    padding = torch.zeros(batch * length - starts[-1], *shape[2:], dtype=torch.float64)
    return torch.cat([*outputs, padding]).view(shape), torch.cat([*finals, zeros[:0]])


def assert_near(actual, expected, dtype, error=2e-5):
    """Half a unit in the last place, and fp32's error on the typical size of a value."""
    assert (actual.dtype, actual.shape) == (dtype, expected.shape)
    if expected.numel():
        info = torch.finfo(dtype)
        slack = error * (expected.abs() + expected.square().mean().sqrt()) + 1e-17
        apart = (actual.double() - expected).abs() - expected.abs().clamp_min(info.tiny) * info.eps / 2
        assert (apart <= slack).all(), f"{float((apart / slack).max())} times the bound"


def gated_delta_rule(run, **arguments):
    (out, final_state), (expected, expected_state) = run(), rule(**arguments)
    assert_near(out, expected, arguments["v"].dtype)
    if arguments.get("output_final_state"):
        assert_near(final_state, expected_state, FP32)
    else:
        assert final_state is None


def recurrence_of(lengths, decodes=False, padding=0):
    """Rows take turns: from zeros, in place, and from a slot that others read too. Longer ones save a state midway."""
    reads, writes, slots = [], [], 1
    for row, length in enumerate(lengths):
        reads.append((-1, slots, 0)[row % 3])
        own = [-1] * (length - 1) + [slots][:length]
        if length > 1:
            own[length // 2 - 1], own[0] = slots + 1, own[0] if length < 4 else slots + 2
        writes, slots = writes + own, slots + 3
    if decodes:
        reads += [-1] * padding
    starts = None if decodes else torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    return (starts, *(torch.tensor(x, dtype=torch.int32) for x in (reads, writes + [-1] * padding))), slots


def walk(states, recurrence, width, step):
    """The outputs, and what the states must become. `step(state, token)` gives the next state and the output."""
    starts, reads, writes = recurrence
    starts = range(len(writes) + 1) if starts is None else starts.tolist()
    outputs, after = torch.zeros(len(writes), width, dtype=torch.float64), states.double()
    for slot, (first, end) in zip(reads.tolist(), itertools.pairwise(starts), strict=True):
        state = states[slot].double() if slot >= 0 else torch.zeros_like(after[0])
        for token in range(first, end):
            state, outputs[token] = step(state, token)
            if writes[token] >= 0:
                after[writes[token]] = state
    return outputs, after


def conv(x, weight, state, recurrence):
    def step(earlier, token):
        window = torch.cat([earlier, x[token, None].double()])
        return window[1:], silu((window * weight).sum(0))

    return walk(state, recurrence, x.shape[1], step)


def net(qkv, z, a, b, a_log, dt_bias, norm_weight, state, recurrence, eps):
    _, heads, key_dim, value_dim = state.shape

    def step(before, token):
        q, k = qkv[token, : -heads * value_dim].double().view(2, -1, key_dim)
        g = -a_log.double().exp() * softplus(a[token].double() + dt_bias)
        v = qkv[token, -heads * value_dim :].double().view(heads, -1)
        after, y = _step(before, _unit(q) * key_dim**-0.5, _unit(k), v, g, b[token].double().sigmoid())
        y = y / (y.square().mean(1, keepdim=True) + eps).sqrt() * norm_weight
        return after, y.flatten() * silu(z[token].double())

    return walk(state, recurrence, z.shape[1], step)


def check_conv(lengths, decodes, padding, channels, taps):
    recurrence, slots = recurrence_of(lengths, decodes, padding)
    x, weight, state = (
        randn(len(recurrence[2]), channels + 8)[:, 8:],
        randn(taps, channels),
        randn(slots, taps - 1, channels),
    )
    expected, after = conv(x, weight, state, recurrence)
    assert_near(causal_conv(x, weight, state, Recurrence(*recurrence)), expected, FP32)
    assert torch.equal(state.double(), after)


def check_net(lengths, decodes, padding, key_dim, value_dim, dtype):
    (recurrence, slots), heads = recurrence_of(lengths, decodes, padding), 2
    widths = 2 * key_dim + heads * value_dim, heads * value_dim, heads, heads, 4
    qkv, z, a, b, _ = randn(len(recurrence[2]), sum(widths)).split(widths, 1)
    arguments = (
        qkv,
        z,
        a,
        b,
        randn(heads),
        torch.tensor([-6.0, 0.5]),
        randn(value_dim),
        randn(slots, heads, key_dim, value_dim),
    )
    expected, after = net(*arguments, recurrence, 1e-3)
    assert_near(delta_net(*arguments, Recurrence(*recurrence), eps=1e-3, out_dtype=dtype), expected, dtype)
    assert_near(arguments[-1], after, FP32)


def check_gate(rows, width, gates, dtype):
    x, gate = randn(rows, width, dtype=dtype), 30 * randn(rows, gates + 8)[:, 8:]
    assert_near(sigmoid_gate(x, gate), x.double() * gate.double().sigmoid(), dtype)
