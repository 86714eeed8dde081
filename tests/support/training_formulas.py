"""Inputs and float64 formulas for the ops that training adds. Autograd differentiates the formulas."""

import math

import torch

import fusedops
from support.inputs import BF16, FP32, make_weight, randn, sink_logits
from support.oracles.bounds import assert_close
from support.oracles.swiglu import gated


def attention_inputs(
    batch, heads, kv_heads, queries, keys, dim, dtype=BF16, mask=None, sinks=False, lengths=None, **more
):
    """q has its tokens before its heads in memory, as a model leaves it, unless the batch is 2."""
    q = (
        randn(batch, heads, queries, dim, dtype=dtype)
        if batch == 2
        else randn(batch, queries, heads, dim, dtype=dtype).transpose(1, 2)
    )
    arguments = {
        "q": q,
        "k": randn(batch, kv_heads, keys, dim, dtype=dtype),
        "v": randn(batch, kv_heads, keys, dim, dtype=dtype),
    }
    if mask == "padding":
        arguments["mask"] = (torch.arange(keys) < torch.linspace(0, keys, batch)[:, None])[:, None, None]
    elif mask == "random":
        arguments["mask"] = torch.rand(1, 1, queries, keys) < torch.rand(queries, 1) ** 2
    if sinks:
        arguments["sinks"] = sink_logits(heads)
    if lengths is not None:
        arguments["cu_seqlens"] = torch.tensor([0, *lengths]).cumsum(0).int()
    return arguments | more


def flash_attention(q, k, v, causal=False, window=None, mask=None, scale=None, sinks=None, cu_seqlens=None, **_):
    (batch, heads, queries, dim), keys = q.shape, k.shape[2]
    k, v = (side.repeat_interleave(heads // side.shape[1], 1) for side in (k, v))
    age = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    visible = (age >= (0 if causal else -math.inf)) & (age.abs() < (window or math.inf))
    if cu_seqlens is not None:
        blocks = [torch.ones(n, n, dtype=torch.bool) for n in cu_seqlens.diff().tolist()]
        visible = visible & torch.block_diag(*blocks, torch.zeros([keys - int(cu_seqlens[-1])] * 2, dtype=torch.bool))
    visible = visible if mask is None else visible & mask
    scores = (q @ k.mT * (dim**-0.5 if scale is None else scale)).masked_fill(~visible, -math.inf)
    # Without a sink, a very low one gives a query that sees nothing its zeros.
    logits = (torch.full([heads], -math.inf) if sinks is None else sinks).double().clamp_min(-1e30)
    return torch.cat([scores, logits[:, None, None].expand(batch, -1, queries, 1)], 3).softmax(3)[..., :keys] @ v


def experts_inputs(tokens, experts, top_k, hidden, width, kind="plain", dtype=BF16, bias=False, **more):
    arguments = {
        "x": randn(tokens, hidden, dtype=dtype) / math.sqrt(hidden),
        "gate_up": make_weight(2 * width, hidden, kind, dtype, (experts,)),
        "down": make_weight(hidden, width, kind, dtype, (experts,)),
        "expert_ids": torch.randint(experts, (tokens, top_k)),
        "expert_weights": torch.rand(tokens, top_k).to(dtype),
    }
    if bias:
        arguments |= {"gate_up_bias": randn(experts, 2 * width, dtype=dtype), "down_bias": randn(experts, hidden)}
    return arguments | more


def fused_experts(x, gate_up, down, expert_ids, expert_weights, gate_up_bias=None, down_bias=None, **gating):
    def project(rows, weight, bias):
        return torch.einsum("tkni,tki->tkn", weight[expert_ids], rows) + (0 if bias is None else bias[expert_ids])

    rows = x[:, None].expand(-1, expert_ids.shape[1], -1)
    activated, up, _ = gated(*project(rows, gate_up, gate_up_bias).chunk(2, -1), **gating)
    return (project(activated * up, down, down_bias) * expert_weights[..., None]).sum(1)


def loss_inputs(rows, vocab, hidden, kind="plain", dtype=FP32, ignore_index=-100, bias=False, **more):
    target = torch.randint(vocab, rows)
    target.view(-1)[1::3] = ignore_index
    x, weight = randn(*rows, hidden, dtype=dtype) / math.sqrt(hidden), make_weight(vocab, hidden, kind, dtype)
    more |= {"bias": randn(vocab, dtype=dtype)} if bias else {}
    return {"x": x, "weight": weight, "target": target, "ignore_index": ignore_index, **more}


def linear_cross_entropy(x, weight, target, bias=0, logit_scale=1, softcap=None, reduction="mean", **options):
    options.pop("round_logits", None)
    logits = logit_scale * (x @ weight.T + bias).view(target.numel(), len(weight))
    logits = logits if softcap is None else softcap * (logits / softcap).tanh()
    loss = torch.nn.functional.cross_entropy(logits, target.flatten(), reduction=reduction, **options)
    return loss.view(target.shape) if reduction == "none" else loss


FORMULAS = {function.__name__: function for function in (flash_attention, fused_experts, linear_cross_entropy)}


def check(each, function=None, device="cpu"):
    """These ops round between their steps, so an element's bound comes from the largest in its tensor."""
    arguments, function = each.make(), function or getattr(fusedops, each.op)
    leaves = [name for name, t in arguments.items() if isinstance(t, torch.Tensor) and t.is_floating_point()]
    packed = {name: t for name, t in arguments.items() if isinstance(t, fusedops.PackedWeight)}
    exact = {name: arguments[name].double().requires_grad_() for name in leaves}
    expected = FORMULAS[each.op](**arguments | exact | {name: t.dequantize().double() for name, t in packed.items()})
    arguments = {name: t.to(device) if hasattr(t, "to") else t for name, t in arguments.items()}
    dtype, is_quantized = arguments[leaves[0]].dtype, any(weight.quant for weight in packed.values())
    error = max(2 * torch.finfo(dtype).eps, 2e-5, 0.03 * is_quantized)

    def assert_near(actual, wanted, dtype, floor=0.1):
        largest = wanted.abs().max().clamp_min(floor) if wanted.numel() else 0
        assert_close(actual.detach().cpu(), wanted.detach(), dtype, largest, error)

    with torch.no_grad():
        assert_near(function(**arguments), expected, FP32 if each.op == "linear_cross_entropy" else dtype)
    result = function(**arguments | {name: arguments[name].requires_grad_() for name in leaves})
    assert_near(result, expected, result.dtype)
    grad = torch.randn(result.shape).to(result.dtype)
    actual = torch.autograd.grad(result, [arguments[name] for name in leaves], grad.to(device), materialize_grads=True)
    exact_grads = torch.autograd.grad(expected, list(exact.values()), grad.double())
    for name, got, wanted in zip(leaves, actual, exact_grads, strict=True):
        # A sink's gradient is a sum of a rounded term for each query, and those terms mostly cancel.
        assert_near(got, wanted, got.dtype, floor=1.0 if name == "sinks" else 0.1)
