"""Random keyword arguments for each op. Whatever an op must not read holds NaN."""

import math
import mmap

import torch

import fusedops
from fusedops.weights.formats import FORMATS, GGUF_FORMATS, WeightFormat, WeightRows
from fusedops.weights.frozen_rows import FrozenRows
from fusedops.weights.packed_weight import pack

BF16, FP16, FP32, FP8 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
FLOATS = (BF16, FP16, FP32)


def randn(*shape, dtype=FP32):
    if dtype == torch.int8:
        return torch.randint(-128, 128, shape, dtype=dtype)
    return torch.randn(shape).to(dtype)


def positive(*shape):
    return torch.rand(shape) + 0.5


def gguf_weight(rows, k, name, group=None):
    """Random codes and scales, which give weights of about 1."""
    row = FORMATS[GGUF_FORMATS[name]]
    group = int(group or max(row.groups))
    values = (torch.randint(1 << row.bits, (*rows, k)) + row.lowest_value).to(row.dtype)
    typical = (128 if name.startswith("IQ4") else 2**row.bits / 2) * (64 if row.lines.multipliers else 1)
    scales = randn(*rows, -(-k // group), 1) / typical
    offsets = [-scales * 2**row.bits / 2 * positive(*scales.shape)] * row.lines.offsets
    multipliers = randn(*scales.shape[:-1], row.lines.multipliers * group // 32, 2, dtype=torch.int8)
    if row.lines.offsets:
        multipliers &= 63
    floats = torch.cat([scales, *offsets], -1).half().view(torch.int16)
    lines = torch.cat([floats, multipliers.view(torch.int16)[..., 0]], -1).flatten(-2)
    return pack(values, lines, name, group, k=k)


def make_weight(n, k, kind, dtype, groups=()):
    if kind in ("fp8 blocks", "int8 blocks"):
        values = randn(*groups, n, k, dtype=FP8 if kind == "fp8 blocks" else torch.int8)
        return fusedops.preshuffle(values, scale=positive(*groups, math.ceil(n / 128), math.ceil(k / 128)) / 64)
    if kind == "int4 given":
        values = torch.randint(-8, 8, (*groups, n, k), dtype=torch.int8)
        return fusedops.preshuffle(values, quant="int4", scale=randn(*groups, n, math.ceil(k / 64)), group_size=64)
    if kind == "uint4 given":
        values, zero_point = (torch.randint(16, (*groups, n, width), dtype=torch.uint8) for width in (k, -(-k // 128)))
        scale = randn(*zero_point.shape) / 4
        return fusedops.preshuffle(values, quant="uint4", scale=scale, zero_point=zero_point, group_size=128)
    if kind.split()[0] in GGUF_FORMATS:
        return gguf_weight((*groups, n), k, *kind.split())
    if kind == "int6 given":
        values = torch.randint(-32, 32, (*groups, n, k), dtype=torch.int8)
        return fusedops.preshuffle(values, quant="int6", scale=randn(*groups, n, -(-k // 128)) / 8, group_size=128)
    if kind.endswith(" rows"):  # FP8, as a model holds it for the vendor's GEMM.
        rows = make_weight(n, k, kind.removesuffix(" rows"), dtype)._unpacked()
        return FrozenRows((n,), lambda i, j: rows.map(lambda each: each[i:j]))
    if kind == "transposed":
        return randn(*groups, k, n, dtype=dtype).mT
    weight = randn(*groups, n, k, dtype=dtype)
    if kind == "plain":
        return weight
    if kind == "frozen":
        return FrozenRows((*groups, n), lambda i, j: WeightRows(WeightFormat.PLAIN, weight.flatten(0, -2)[i:j]))
    return fusedops.preshuffle(weight, quant=None if kind == "packed" else kind)


QUANTS = ("fp8", "int8", "int4", "uint4", "mxfp4")
WEIGHT_KINDS = ("plain", "packed", *QUANTS, "fp8 blocks", "int8 blocks", "int4 given", "uint4 given")
# These share their tiles and epilogues with the others, so they get fewer cases.
PLANE_KINDS = ("int5", "int6", "int6 given", *GGUF_FORMATS, "Q4_K 64", "Q6_K 32")


def gemm(rows, n, k, kind="packed", dtype=BF16, x_dtype=None, x_group=None, bias=None, residual=None, **more):
    arguments = {"x": randn(*rows, k, dtype=x_dtype or dtype), "weight": make_weight(n, k, kind, dtype), **more}
    if x_dtype is not None:
        arguments["x_scale"] = positive(*rows, math.ceil(k / x_group) if x_group else 1) / 64
    if bias is not None:
        arguments["bias"] = randn(n, dtype=bias)
    if residual is not None:
        arguments["residual"] = randn(*rows, n, dtype=residual)
    if "out" in more:
        arguments["out"] = torch.full((*rows, n), math.nan, dtype=more["out"])
    return arguments


def grouped(sizes, n, k, kind="packed", dtype=BF16, spare_rows=0, served=None, index=torch.int32, **more):
    first, count = more.get("group_offset", 0), len(sizes) if served is None else served
    arguments = gemm((sum(sizes) + spare_rows,), 0, k, "plain", dtype, **more)
    arguments |= {"weight": make_weight(n, k, kind, dtype, (count,)), "group_sizes": torch.tensor(sizes, dtype=index)}
    if "bias" in arguments:
        arguments["bias"] = randn(count, n, dtype=more["bias"])
    unread = arguments.get("x_scale", arguments["x"])
    unread[: sum(sizes[:first])] = unread[sum(sizes[: first + count]) :] = math.nan
    if kind == "plain":
        arguments["weight"][arguments["group_sizes"][first : first + count] == 0] = math.nan
    return arguments


def wgrad(sizes, n, k, dtype=BF16, spare_rows=0, index=torch.int64, **more):
    x, grad = (randn(sum(sizes) + spare_rows, width, dtype=dtype) for width in (k, n))
    x[sum(sizes) :] = grad[sum(sizes) :] = math.nan
    return {"x": x, "grad": grad, "group_sizes": torch.tensor(sizes, dtype=index), **more}


def sink_logits(heads):
    """Some take most of the softmax, some little, and the last nothing."""
    return torch.cat([2 + 3 * randn(heads - 1), torch.tensor([-math.inf])])


def decode(lengths, heads, kv_heads, dim, dtype=BF16, starts=None, masked=False, page_size=None, fp8=False, **more):
    batch, capacity = len(lengths), max(lengths, default=0) + 3
    if page_size:
        capacity = math.ceil(capacity / page_size) * page_size
    index = torch.int32 if page_size else torch.int64
    arguments = {"q": randn(batch, heads, dim, dtype=dtype), "seq_lens": torch.tensor(lengths, dtype=index), **more}
    used = torch.arange(capacity) < arguments["seq_lens"][:, None]
    if starts is not None:
        arguments["seq_starts"] = torch.tensor(starts, dtype=index)
        used &= torch.arange(capacity) >= arguments["seq_starts"][:, None]
    if masked:
        arguments["mask"] = torch.rand(batch, capacity) < 0.6
        used &= arguments["mask"]
    if more.get("sinks"):
        arguments["sinks"] = sink_logits(heads)
    if fp8:
        arguments |= {"k_scale": 0.5, "v_scale": torch.tensor([1.5])}

    order = torch.randperm(batch * capacity // page_size) if page_size else None
    for name in ("k_cache", "v_cache"):
        cache = randn(batch, kv_heads, capacity, dim).masked_fill(~used[:, None, :, None], math.nan)
        if page_size:
            cache = (
                cache.unflatten(2, (capacity // page_size, page_size)).transpose(1, 2).flatten(0, 1)[order.argsort()]
            )
        arguments[name] = cache.contiguous().to(FP8 if fp8 else dtype)
    if page_size:
        needed = used.unflatten(1, (capacity // page_size, page_size)).any(-1)
        arguments["block_table"] = order.view(needed.shape).masked_fill(~needed, 1 << 30).to(index)
    return arguments


def varlen(rows, heads, kv_heads, dim, dtype=BF16, padding=0, window=None, bounded=False, **more):
    """Each row is its number of queries and its length."""
    counts, lengths = [count for count, _ in rows], [length for _, length in rows]
    starts = [length if not count else max(length - count + 1 - (window or length), 0) for count, length in rows]
    arguments = decode(lengths, heads, kv_heads, dim, dtype, starts, window=window, **more)
    index = arguments.pop("seq_starts").dtype
    arguments["q"] = torch.cat([randn(sum(counts), heads, dim), torch.full((padding, heads, dim), math.nan)]).to(dtype)
    arguments["q_starts"] = torch.tensor([0, *counts]).cumsum(0).to(index)
    cached = sum(length - count for count, length in rows if count)
    bounds = {"max_keys": max(lengths, default=0), "max_queries": max(counts, default=0), "cached_keys": cached}
    return arguments | (bounds if bounded else {})


def attention_step(lengths, heads, kv_heads, dim, dtype=BF16, page_size=16, fp8=False, norms=True, window=None, **more):
    """A length counts the new token, and 0 is a padding row. Without a page size, each row is one page."""
    batch, starts = len(lengths), [max(length - (window or length), 0) for length in lengths]
    old = decode(lengths, heads, kv_heads, dim, dtype, starts, page_size=page_size, fp8=fp8)
    table = old.get("block_table", torch.arange(batch, dtype=torch.int32)[:, None])
    page_size, last = old["k_cache"].shape[2], old["seq_lens"] - 1
    slots = (table[range(batch), last // page_size] * page_size + last % page_size).masked_fill(last < 0, -1).int()
    for cache in (old["k_cache"], old["v_cache"]):
        cache[slots[last >= 0] // page_size, :, slots[last >= 0] % page_size] = torch.tensor(math.nan).to(cache.dtype)
    return {
        "qkv": randn(batch, heads + 2 * kv_heads, dim),
        **tables((batch,), dim, True, FP32),
        **{name: old[name] for name in ("k_cache", "v_cache")},
        "slots": slots,
        "seq_lens": old["seq_lens"].int(),
        "block_table": table,
        "arrivals": torch.zeros(batch * heads, dtype=torch.int32),
        "out_dtype": dtype,
        "window": window,
        **({"q_weight": randn(dim), "k_weight": randn(dim)} if norms else {}),
        **more,
        **({"sinks": sink_logits(heads)} if more.get("sinks") else {}),
    }


def tables(leading, rotary_dim, per_pair, dtype):
    # Unrelated values for the two features of a pair show whether each is read from its own place.
    width = rotary_dim // 2 if per_pair else rotary_dim
    return {"cos": randn(*leading, width, dtype=dtype), "sin": randn(*leading, width, dtype=dtype)}


def rope(batch, heads, kv_heads, tokens, dim, dtype=BF16, table=(), per_pair=False, table_dtype=FP32, v=True, **more):
    return {
        "q": randn(batch, heads, tokens, dim, dtype=dtype),
        "k": randn(batch, kv_heads, tokens, dim, dtype=dtype),
        "v": randn(batch, kv_heads, tokens, dim, dtype=dtype) if v else None,
        **tables((*table, tokens), more.get("rotary_dim", dim), per_pair, table_dtype),
        **more,
    }


def cache_write(
    tokens, heads, kv_heads, dim, dtype=FP32, cache=BF16, norms=BF16, positions=False, per_pair=True, **more
):
    pages, page_size = tokens // 4 + 2, 5
    slots = torch.randperm(pages * page_size)[:tokens]
    slots[2::5] = -1
    arguments = {
        "q": randn(tokens, heads, dim, dtype=dtype),
        "k": randn(tokens, kv_heads, dim, dtype=dtype),
        "v": randn(tokens, kv_heads, dim, dtype=dtype),
        **tables((tokens + 7,), more.get("rotary_dim", dim), per_pair, FP32),
        "k_cache": randn(pages, kv_heads, page_size, dim, dtype=cache),
        "v_cache": randn(pages, kv_heads, page_size, dim, dtype=cache),
        "slots": slots,
        **more,
    }
    if positions:
        arguments["positions"] = torch.randint(tokens + 7, (tokens,), dtype=torch.int32)
    if norms is not None:
        arguments |= {"q_weight": randn(dim, dtype=norms), "k_weight": randn(dim, dtype=norms)}
    if cache == FP8:
        arguments |= {"k_scale": torch.tensor(0.3), "v_scale": 0.004}  # Small enough that some values saturate.
    return arguments


def norm(rows, width, dtype=BF16, weight=BF16, residual=None, **more):
    more |= {"residual": randn(*rows, width, dtype=residual)} if residual else {}
    return {"x": randn(*rows, width, dtype=dtype), "weight": weight and randn(width, dtype=weight), **more}


def owned_rows(rows, expert_ends, alignment):
    owned, start = torch.zeros(rows, dtype=torch.bool), 0
    for end in expert_ends:
        owned[start:end] = True
        start = math.ceil(end / alignment) * alignment
    return owned


def swiglu(rows, width, dtype=BF16, split=False, weights=False, experts=None, counts=False, grad=None, **more):
    x = randn(*rows, 2 * width) * 3
    arguments = {"weights": positive(*rows), "routed_scale": 2.5} if weights else {}
    if grad is not None:
        arguments["grad"] = randn(*rows, width, dtype=grad)
    if experts is not None:
        padding = ~owned_rows(math.prod(rows), experts, 4).view(rows)
        for tensor in (x, arguments.get("weights"), arguments.get("grad")):
            if tensor is not None:
                tensor[padding] = math.nan
        arguments |= {"expert_ends": torch.tensor(experts, dtype=torch.int32), "expert_alignment": 4}
    if counts:
        arguments["clamp_counts"] = torch.arange(4)
    x = x.to(dtype)
    return ({"x": x[..., :width].clone(), "up": x[..., width:].clone()} if split else {"x": x}) | arguments | more


def swiglu_fp8_backward(rows, width, group_size=128, **more):
    arguments = swiglu(rows, width, grad=BF16, group_size=group_size, **more)
    scales = positive(*rows, 2 * width // group_size)
    return {"x_fp8": arguments.pop("x").to(FP8), "x_scales": scales, **arguments}


def fp8_quant(rows, width, dtype=BF16, **more):
    return {"x": (randn(*rows, width) * 10 ** (6 * torch.rand(*rows, 1) - 5)).to(dtype), **more}


def far_apart(rows, width):
    """bf16 rows more than 2^31 elements apart. Only the pages that they touch take memory."""
    stride = 2**31 + 24
    region = mmap.mmap(-1, 2 * ((rows - 1) * stride + width), flags=mmap.MAP_PRIVATE | 0x4000)  # MAP_NORESERVE
    return torch.frombuffer(region, dtype=BF16).as_strided((rows, width), (stride, 1)).copy_(randn(rows, width))
