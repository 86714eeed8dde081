"""Random shapes, dtypes, strides and alignments."""

import math
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import inputs
from support.inputs import FLOATS, FP8, WEIGHT_KINDS
from support.oracles import verify
from support.oracles.bounds import same_bits
from support.oracles.delta import rule_inputs

import fusedops

dtypes = st.sampled_from(FLOATS)
seeds = st.integers(0, 2**16)
row_shapes = st.lists(st.integers(0, 9), max_size=2).map(tuple)
flags = st.booleans()


def scatter(tensor, rng, last_is_adjacent):
    """The same values in a view with shuffled, gapped and offset dimensions. Also returns its buffer."""
    order = list(range(tensor.dim() - last_is_adjacent))
    rng.shuffle(order)
    strides, extent = [1] * tensor.dim(), 1
    for d in reversed(order + [tensor.dim() - 1] * last_is_adjacent):
        strides[d] = extent * (1 if last_is_adjacent and d == tensor.dim() - 1 else rng.choice([1, 1, 2]))
        extent = strides[d] * max(tensor.shape[d], 1) + rng.choice([0, 0, 3])
    # All ones is NaN in every float dtype.
    buffer = torch.full(
        ((extent + 8) * tensor.element_size(),), 1 if tensor.dtype == torch.bool else 255, dtype=torch.uint8
    )
    return buffer.view(tensor.dtype).as_strided(tensor.shape, strides, rng.randrange(4)).copy_(tensor), buffer


def verify_scattered(op, seed, make, *args, **kwargs):
    torch.manual_seed(seed)
    arguments, rng, gaps = make(*args, **kwargs), random.Random(seed), []
    for name, tensor in arguments.items():
        if isinstance(tensor, torch.Tensor):
            view, buffer = scatter(tensor, rng, last_is_adjacent=name.endswith("_cache"))
            arguments[name] = view
            gaps.append((view, buffer, view.clone(), buffer.clone()))
    verify(op, arguments)
    for view, buffer, values, original in gaps:
        view.copy_(values)
        assert same_bits(buffer, original), "something was written between or beside the elements"


@given(
    seed=seeds, op=st.sampled_from(["preshuffle_gemm", "out_proj_residual", "down_proj_writeback"]), rows=row_shapes,
    kind=st.sampled_from(("plain", "plain", *WEIGHT_KINDS, *inputs.PLANE_KINDS[::2])),
    n=st.integers(0, 140), k=st.integers(0, 600), dtype=dtypes,
    x_dtype=st.sampled_from([None, None, FP8, torch.int8]), x_group=st.sampled_from([None, 32, 128]),
    bias=st.none() | dtypes, residual=dtypes, out=st.none() | dtypes,
)  # fmt: skip
@pytest.mark.extensions
def test_gemm(backend, seed, op, residual, out, **arguments):
    if op != "preshuffle_gemm":
        arguments["residual"] = residual
    if out is not None:
        arguments["out" if op == "down_proj_writeback" else "out_dtype"] = out
    verify_scattered(op, seed, inputs.gemm, **arguments)


@given(
    seed=seeds, rows=row_shapes, half=st.integers(0, 70), k=st.integers(0, 300), kind=st.sampled_from(WEIGHT_KINDS),
    dtype=st.sampled_from([torch.bfloat16, torch.float32]), x_dtype=st.sampled_from([None, None, FP8]),
    bias=st.none() | dtypes,
)  # fmt: skip
@pytest.mark.extensions
def test_swiglu_gemm(backend, seed, half, **arguments):
    verify_scattered("swiglu_gemm", seed, inputs.gemm, n=2 * half, **arguments)


group_sizes = st.lists(st.sampled_from([0, 0, 1, 2, 7, 16, 17, 70]), max_size=6)


@given(
    seed=seeds, sizes=group_sizes, spare_rows=st.integers(0, 3), n=st.integers(0, 70), k=st.integers(0, 300),
    kind=st.sampled_from(("plain", *WEIGHT_KINDS)), dtype=dtypes, x_dtype=st.sampled_from([None, None, FP8]),
    x_group=st.sampled_from([None, 32, 128]), out_dtype=dtypes,
    unserved=st.tuples(st.integers(0, 2), st.integers(0, 2)),
)  # fmt: skip
@pytest.mark.extensions
def test_grouped_gemm(backend, seed, sizes, unserved, **arguments):
    before, after = unserved
    arguments |= {"sizes": [5] * before + sizes + [3] * after, "group_offset": before, "served": len(sizes)}
    verify_scattered("grouped_gemm", seed, inputs.grouped, **arguments)


@given(
    seed=seeds, sizes=group_sizes, spare_rows=st.integers(0, 3), n=st.integers(0, 140), k=st.integers(0, 300),
    dtype=dtypes, out_dtype=dtypes,
)  # fmt: skip
def test_grouped_gemm_wgrad(backend, seed, **arguments):
    verify_scattered("grouped_gemm_wgrad", seed, inputs.wgrad, **arguments)


@given(
    seed=seeds, ranges=st.lists(st.tuples(st.integers(0, 1200), st.integers(0, 60)), max_size=3),
    group=st.integers(1, 5), kv_heads=st.integers(1, 3), dim=st.integers(1, 256), dtype=dtypes, masked=flags,
    page_size=st.none() | st.integers(1, 40), fp8=flags,
)  # fmt: skip
def test_decode_attention(backend, seed, ranges, group, **arguments):
    arguments |= {"lengths": [end for end, _ in ranges], "starts": [start for _, start in ranges]}
    heads = group * arguments["kv_heads"]
    verify_scattered("flash_decode_attention", seed, inputs.decode, heads=heads, return_lse=True, **arguments)


@given(
    seed=seeds, rows=st.lists(st.tuples(st.sampled_from([0, 1, 1, 2, 5, 17, 60]), st.integers(0, 150)), max_size=4),
    group=st.integers(1, 5), kv_heads=st.integers(1, 2), dim=st.integers(1, 256), dtype=dtypes, fp8=flags,
    page_size=st.none() | st.integers(1, 40), window=st.none() | st.integers(1, 90), padding=st.integers(0, 20),
)  # fmt: skip
@pytest.mark.extensions
def test_varlen_attention(backend, seed, rows, group, **arguments):
    arguments |= {"rows": [(count, count + cached) for count, cached in rows], "heads": group * arguments["kv_heads"]}
    verify_scattered("flash_varlen_attention", seed, inputs.varlen, return_lse=True, **arguments)


rotations = {"pairs": st.integers(0, 40), "kept": st.integers(0, 11), "interleaved": flags, "per_pair": flags}


@given(
    seed=seeds, batch=st.integers(0, 3), group=st.integers(1, 4), kv_heads=st.integers(1, 3), tokens=st.integers(0, 40),
    dtype=dtypes, shared=flags, v=flags, repeat=flags, **rotations,
)  # fmt: skip
def test_rope_repeat(backend, seed, group, shared, pairs, kept, **arguments):
    arguments |= {"heads": group * arguments["kv_heads"], "table": () if shared else (arguments["batch"],)}
    verify_scattered("rope_repeat", seed, inputs.rope, dim=2 * pairs + kept, rotary_dim=2 * pairs, **arguments)


@given(
    seed=seeds, tokens=st.integers(0, 20), heads=st.integers(0, 5), kv_heads=st.integers(1, 3), dtype=dtypes,
    cache=dtypes | st.just(FP8), norms=st.none() | dtypes, positions=flags, **rotations,
)  # fmt: skip
def test_cache_write(backend, seed, pairs, kept, **arguments):
    arguments |= {"dim": 2 * pairs + kept, "rotary_dim": 2 * pairs}
    verify_scattered("qk_norm_rope_cache", seed, inputs.cache_write, **arguments)


@given(
    seed=seeds, rows=row_shapes, width=st.integers(0, 700), dtype=dtypes, weight=st.none() | dtypes, out_dtype=dtypes
)
def test_rms_norm(backend, seed, **arguments):
    verify_scattered("rms_norm", seed, inputs.norm, **arguments)


@st.composite
def swiglu_options(draw):
    rows = draw(row_shapes)
    ends = st.lists(st.integers(0, math.prod(rows)), max_size=4).map(sorted)
    clamp = st.sampled_from([None, 0.5, 3.0])
    return {"rows": rows, "weights": draw(flags), "experts": draw(st.none() | ends), "clamp": draw(clamp)}


scale_options = st.builds(
    lambda group_size, level: {"group_size": group_size, "round_scale": level > 0, "packed_ue8m0": level > 1},
    st.sampled_from([32, 128]),
    st.integers(0, 2),
)


@given(seed=seeds, options=swiglu_options(), scales=scale_options, width=st.integers(0, 700), dtype=dtypes, split=flags)
def test_swiglu(backend, seed, options, scales, **arguments):
    arguments |= options | {"counts": options["clamp"] is not None}
    verify_scattered("swiglu", seed, inputs.swiglu, **arguments)
    verify_scattered("swiglu_fp8_quant", seed, inputs.swiglu, **arguments, **scales)


@given(
    seed=seeds, options=swiglu_options(), scales=scale_options, width=st.integers(0, 700), dtype=dtypes, recompute=flags
)
def test_swiglu_backward(backend, seed, options, scales, width, dtype, recompute):
    options = options | {"recompute": recompute}
    verify_scattered("swiglu_backward", seed, inputs.swiglu, width=width, dtype=dtype, grad=dtype, **options)
    width -= width % scales["group_size"]
    verify_scattered("swiglu_fp8_quant_backward", seed, inputs.swiglu_fp8_backward, width=width, **options, **scales)


@given(seed=seeds, rows=row_shapes, width=st.integers(0, 700), dtype=dtypes, scales=scale_options)
def test_fp8_quant(backend, seed, scales, **arguments):
    verify_scattered("fp8_quant", seed, inputs.fp8_quant, **arguments, **scales)


layouts = st.tuples(st.tuples(st.integers(0, 9), st.integers(0, 9)), st.integers(0, 20))


@given(x_layout=layouts, out_layout=layouts)
def test_overlap_is_refused_exactly_when_elements_coincide(backend, x_layout, out_layout):
    x_cells, out_cells = (
        torch.arange(99).as_strided(shape, *layout).flatten().tolist()
        for shape, layout in (((3, 2), x_layout), ((3, 3), out_layout))
    )
    buffer = torch.randn(99)
    arguments = {
        "x": buffer.as_strided((3, 2), *x_layout),
        "weight": torch.randn(3, 2),
        "residual": torch.randn(3, 3),
        "out": buffer.as_strided((3, 3), *out_layout),
    }
    if len(set(out_cells)) < len(out_cells) or set(out_cells) & set(x_cells):
        with pytest.raises(ValueError, match="out must not overlap"):
            fusedops.down_proj_writeback(**arguments)
    else:
        verify("down_proj_writeback", arguments)


@given(
    seed=seeds, lengths=st.lists(st.integers(0, 70), max_size=3), key_heads=st.integers(1, 2), group=st.integers(1, 3),
    key_dim=st.integers(1, 40), value_dim=st.integers(1, 40), dtype=dtypes, packed=flags, state=flags,
    use_qk_l2norm_in_kernel=flags,
)  # fmt: skip
def test_gated_delta_rule(backend, seed, key_heads, group, **arguments):
    verify_scattered("gated_delta_rule", seed, rule_inputs, key_heads=key_heads, heads=key_heads * group, **arguments)
