"""Inputs that have broken other kernel libraries, and results that are known exactly."""

import math

import pytest
import torch
from support import inputs
from support.backends import DEVICES, EMULATED_ISAS, flushes_bf16
from support.inputs import BF16, FLOATS, FP8, FP16, FP32, far_apart, randn
from support.oracles import verify
from support.oracles.bounds import assert_close, same_bits

import fusedops


@pytest.mark.parametrize("pack", [torch.clone, fusedops.preshuffle])
@pytest.mark.extensions
def test_sums_are_rounded_only_once(backend, pack):
    x, weight = torch.ones(1, 2, dtype=BF16), pack(torch.tensor([[256, 1]], dtype=BF16))
    assert fusedops.preshuffle_gemm(x, weight, out_dtype=FP32).item() == 257
    assert fusedops.out_proj_residual(x, weight, torch.tensor([[-256]], dtype=BF16)).item() == 1


@pytest.mark.parametrize("kind", [*inputs.WEIGHT_KINDS, "Q5_K", "Q6_K"])
@pytest.mark.parametrize("rows", [2, 20])
@pytest.mark.extensions
def test_a_nan_spoils_its_own_row_and_no_other(backend, kind, rows):
    arguments = inputs.gemm((rows,), 20, 70, kind)
    arguments["x"][1, 69] = math.nan
    assert fusedops.preshuffle_gemm(**arguments).isnan().sum(1).tolist() == [20 * (row == 1) for row in range(rows)]


@pytest.mark.extensions
def test_subnormal_bf16_counts_as_zero_only_where_the_instructions_say_so(isa):
    x, weight = torch.tensor([[2.0**-130, 2.0**-120]], dtype=BF16), torch.tensor([[2.0**100, 2.0**90]], dtype=BF16)
    result = fusedops.preshuffle_gemm(x, fusedops.preshuffle(weight), out_dtype=FP32)
    assert result.item() == (1 if flushes_bf16(isa) else 2) * 2.0**-30


def test_writeback_into_a_shifted_residual(backend):
    buffer = randn(41, 300)
    arguments = inputs.gemm((40,), 300, 64)
    expected = fusedops.out_proj_residual(**arguments, residual=buffer[:-1])
    assert torch.equal(fusedops.down_proj_writeback(**arguments, residual=buffer[:-1], out=buffer[1:]), expected)


def test_views_of_a_joined_tensor(backend):
    arguments = inputs.cache_write(2, 16, 8, 128)
    q, k, v = randn(2, 4096).view(2, 32, 128).split([16, 8, 8], 1)
    pool = randn(*arguments["k_cache"].shape[:3], 3, 128, dtype=BF16)
    between = pool[..., 1, :].clone()
    verify(
        "qk_norm_rope_cache",
        arguments | {"q": q, "k": k, "v": v, "k_cache": pool[..., 0, :], "v_cache": pool[..., 2, :]},
    )
    assert torch.equal(pool[..., 1, :], between)
    verify("rope_repeat", inputs.rope(2, 16, 8, 1, 128) | {"q": q[:, :, None], "k": k[:, :, None], "v": v[:, :, None]})


def test_unaligned_rows(backend):
    verify("swiglu", {"x": randn(3 * 6840 + 1, dtype=BF16)[1:].view(3, 6840)})


def test_garbage_in_unused_cache_slots(backend):
    k, v = torch.zeros(1, 1, 16, 8), torch.arange(16.0)[:, None].repeat(1, 1, 1, 8)
    k[:, :, 13:] = v[:, :, 13:] = math.nan
    result = fusedops.flash_decode_attention(randn(1, 1, 8), k, v, torch.tensor([13]))
    torch.testing.assert_close(result, torch.full((1, 1, 8), 6.0), rtol=2e-7, atol=0)


def test_empty_splits(backend):
    k = randn(3, 1, 4096, 8, dtype=BF16)
    result = fusedops.flash_decode_attention(
        randn(3, 2, 8, dtype=BF16), k, torch.ones_like(k), torch.tensor([0, 1, 4096])
    )
    assert result.flatten(1).tolist() == [[value] * 16 for value in (0, 1, 1)]


def test_a_split_that_the_mask_empties_and_scores_that_would_overflow(backend):
    q, k, v = randn(2, 2, 8), randn(2, 1, 1500, 8), randn(2, 1, 1500, 8)
    mask = torch.stack([torch.arange(1500) > 1100, torch.zeros(1500, dtype=torch.bool)])
    verify("flash_decode_attention", {"q": q, "k_cache": k, "v_cache": v, "mask": mask, "return_lse": True})
    best = (q @ k[:, 0].mT).argmax(-1)
    assert torch.equal(fusedops.flash_decode_attention(q * 1e6, k, v), v[torch.arange(2)[:, None], 0, best])


def test_many_attention_rows(backend):
    v = randn(70_000, 1, 1, 2)
    assert torch.equal(fusedops.flash_decode_attention(randn(70_000, 1, 2), torch.zeros_like(v), v), v[:, :, 0])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("tokens", "start", "heads", "kv_heads", "dim", "window", "fp8"),
    [
        (1, 0, 2, 2, 2, None, False),
        (150, 0, 4, 2, 128, None, False),
        (37, 100, 7, 1, 256, 20, False),
        (9, 50, 6, 2, 20, 1, True),
    ],
)
@pytest.mark.extensions
def test_a_prefill_chunk(backend, dtype, tokens, start, heads, kv_heads, dim, window, fp8):
    rows = [(0, 0), (tokens, start + tokens)]
    verify("flash_varlen_attention", inputs.varlen(rows, heads, kv_heads, dim, dtype, window=window, fp8=fp8))


@pytest.mark.parametrize("gate", [0, -200])
def test_zero_block(backend, gate):
    codes, scales = fusedops.swiglu_fp8_quant(torch.full((1, 128), gate, dtype=BF16), up=torch.ones(1, 128, dtype=BF16))
    assert not codes.float().any()
    assert scales.item() == (torch.tensor(1e-4) / torch.tensor(448.0)).item()


@pytest.mark.parametrize("round_scale", [False, True])
def test_a_nan_spoils_no_other_group(backend, round_scale):
    x = randn(1, 192)
    clean = fusedops.swiglu_fp8_quant(x, 32, clamp=2.0, round_scale=round_scale)
    x[0, 40] = math.nan
    codes, scales = fusedops.swiglu_fp8_quant(x, 32, clamp=2.0, round_scale=round_scale)
    assert codes.float()[0, 40].isnan()
    assert same_bits(codes.view(3, 32)[::2], clean.y_fp8.view(3, 32)[::2])
    assert torch.equal(scales[:, ::2], clean.scales[:, ::2])


def test_silu_over_the_whole_range(backend):
    gate = torch.cat([torch.linspace(-80, 100, 100_001), torch.tensor([-1e30, 1e30, 1e-30])])
    assert_close(
        fusedops.swiglu(gate, up=torch.ones_like(gate)), torch.nn.functional.silu(gate.double()), FP32, error=5e-7
    )


def test_gradient_passes_at_the_clamp_but_not_beyond(backend):
    x = torch.tensor([[2.0, 2.0], [2.5, -2.0], [2.0, -2.5]])
    assert (fusedops.swiglu_backward(x, torch.ones(3, 1), clamp=2.0).x_grad != 0).tolist() == [[1, 1], [0, 1], [1, 0]]


def every_value(dtype):
    bits = 8 * dtype.itemsize
    return torch.arange(-(2 ** (bits - 1)), 2 ** (bits - 1)).to(torch.int8 if bits == 8 else torch.int16).view(dtype)


def convert(values, dtype):
    """Through the kernels' own conversions: a cache write stores v as it is."""
    v, table, slots = values.view(-1, 1, 16), torch.zeros(len(values), 0), torch.arange(len(values) // 16)
    k_cache, v_cache = torch.zeros(2, 1, 1, len(v), 16, dtype=dtype)
    fusedops.qk_norm_rope_cache(v, v, v, table, table, k_cache, v_cache, slots, rotary_dim=0)
    return v_cache.flatten()


def assert_same_values(actual, expected):
    nan = expected.float().isnan()
    assert torch.equal(actual.float().isnan(), nan)
    assert same_bits(actual[~nan], expected[~nan])


def test_every_bf16_value_to_e4m3(backend):
    values = every_value(BF16)
    assert_same_values(convert(values, FP8), values.float().clamp(-448, 448).to(FP8))


def test_every_e4m3_code_as_input_cache_and_weight(backend):
    codes, one = every_value(FP8), torch.ones(1, 1)
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    as_input = fusedops.preshuffle_gemm(codes[:, None], one, x_scale=one.expand(256, 1), out_dtype=FP32)
    torch.testing.assert_close(as_input[:, 0], codes.float(), **exactly)
    cache = codes.view(1, 1, 1, 256)
    as_cache = fusedops.flash_decode_attention(torch.zeros(1, 1, 256), torch.zeros_like(cache), cache)
    torch.testing.assert_close(as_cache[0, 0], codes.float(), **exactly)
    finite = codes[~codes.float().isnan()]
    for rows in (1, 20):
        as_weight = fusedops.preshuffle_gemm(
            one.expand(rows, 1), fusedops.preshuffle(finite[:, None], scale=torch.ones(254))
        )
        assert torch.equal(as_weight[-1], finite.float())


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_every_16_bit_value_and_the_ties_between_them(backend, dtype):
    values = every_value(dtype)
    assert_same_values(convert(values, FP32), values.float())
    ties = ((values.double() + values.roll(-1).double()) / 2).float()
    near = torch.cat(
        [values.float(), ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), torch.full((16,), 65520.0)]
    )
    assert_same_values(convert(near, dtype), near.to(dtype))


def test_offsets_past_32_bits(backend):
    if backend in (*DEVICES, *EMULATED_ISAS):
        pytest.skip("it would copy the whole of each buffer")
    verify("down_proj_writeback", {"x": far_apart(4, 40), "weight": far_apart(5, 40), "residual": far_apart(4, 5)})
    verify("grouped_gemm_wgrad", {"x": far_apart(4, 9), "grad": far_apart(4, 5), "group_sizes": torch.tensor([3, 1])})
    weights = far_apart(2, 200).view(2, 5, 40)
    verify("grouped_gemm", {"x": far_apart(4, 40), "weight": weights, "group_sizes": torch.tensor([3, 1])})
    for op in ("rms_norm", "swiglu", "swiglu_fp8_quant", "fp8_quant"):
        verify(op, {"x": far_apart(3, 64)})
    caches = {name: far_apart(2, 160).view(2, 2, 5, 16) for name in ("k_cache", "v_cache")}
    verify("qk_norm_rope_cache", inputs.cache_write(2, 4, 2, 16) | caches | {"slots": torch.tensor([9, 0])})
    verify("flash_decode_attention", {"q": far_apart(2, 64).view(2, 4, 16), **caches})
    verify("rope_repeat", inputs.rope(2, 2, 2, 5, 16) | {"q": caches["k_cache"], "k": caches["v_cache"]})


@pytest.mark.parametrize("x_group", [256, 32])
@pytest.mark.parametrize("quant", ["int8", "int6", "int5", "int4", "uint4", "mxfp4"])
@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.extensions
def test_int8_inputs_times_integer_weights_are_exact(backend, rows, quant, x_group):
    """The first rows have the extreme codes, which would show a sum that overflows."""
    x = torch.cat([torch.full((1, 256), -128), torch.full((1, 256), 127), torch.randint(-100, 100, (rows, 256))])
    low, high = {"uint4": (0, 15), "mxfp4": (0x77, 0xFF)}.get(quant) or (
        -(2 ** int(quant[3])) // 2,
        2 ** int(quant[3]) // 2 - 1,
    )
    codes = torch.randint(low, high + 1, (104, 128 if quant == "mxfp4" else 256))
    codes[0], codes[1] = low, high
    given = {
        "int8": {"scale": torch.ones(104)},
        **{name: {"scale": torch.ones(104, 8)} for name in ("int6", "int5", "int4")},
        "uint4": {"scale": torch.ones(104, 8), "zero_point": torch.arange(104)[:, None].expand(-1, 8) * 15 % 16},
        "mxfp4": {"scale": torch.full((104, 8), 127, dtype=torch.uint8)},
    }[quant]
    weight = fusedops.preshuffle(codes.to(torch.int8 if low < 0 else torch.uint8), quant=quant, **given)
    x_scale = torch.full((len(x), 256 // x_group), 0.25)
    result = fusedops.preshuffle_gemm(x.to(torch.int8), weight, x_scale=x_scale, out_dtype=torch.float32)
    assert torch.equal(result.double(), x.double() / 4 @ weight.dequantize().double().T)


@pytest.mark.parametrize("kind", [*inputs.WEIGHT_KINDS[2:], *inputs.PLANE_KINDS])
@pytest.mark.extensions
def test_one_huge_input_does_not_drown_the_rest(isa, kind):
    """The error is compared with what the other inputs add, which the huge one would otherwise hide."""
    weight = inputs.gemm((1,), 128, 300, kind)["weight"]
    real, x = weight.dequantize().double(), randn(20, 300)
    places = torch.randint(300, (20,))
    x[range(20), places] = 1e4
    for rows in (1, 20):
        result = fusedops.preshuffle_gemm(x[:rows], weight, out_dtype=FP32)
        of_the_rest = result - 1e4 * real[:, places[:rows]].T
        expected = x[:rows].double() @ real.T - 1e4 * real[:, places[:rows]].T
        assert (of_the_rest - expected).norm() <= 2e-2 * expected.norm()
