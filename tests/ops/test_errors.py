"""Each bad argument gets the same message from the C++ check and the Python one, and nothing is written."""

import pytest
import torch
from support import backends, cases
from support.backends import is_accelerator
from support.cases import case
from support.inputs import BF16, FP8, FP16, FP32
from support.oracles.bounds import same_bits

import fusedops

zeros = torch.zeros


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


GEMM = case("preshuffle_gemm", (4,), 24, 64, "plain")
PACKED = case("preshuffle_gemm", (4,), 24, 64)
GEMM8 = case("preshuffle_gemm", (4,), 24, 300, x_dtype=FP8)
RESIDUAL = case("out_proj_residual", (4,), 24, 64, residual=FP32)
WRITEBACK = case("down_proj_writeback", (4,), 64, 64, "plain", residual=BF16)
GROUPED = case("grouped_gemm", [2, 0, 2], 24, 64)
WGRAD = case("grouped_gemm_wgrad", [2, 0, 2], 24, 64)
DECODE = case("flash_decode_attention", [5, 13], 8, 4, 16)
PAGED = case("flash_decode_attention", [5, 13], 8, 4, 16, page_size=8, fp8=True)
VARLEN = case("flash_varlen_attention", [(2, 5), (3, 13)], 8, 4, 16, page_size=8)
ROPE = case("rope_repeat", 2, 8, 4, 5, 16)
WRITE = case("qk_norm_rope_cache", 3, 8, 4, 16, BF16)
NORM = case("rms_norm", (4,), 16)
SWIGLU = case("swiglu", (4,), 16, counts=True, clamp=1.0)
QUANT = case("swiglu_fp8_quant", (2, 4), 16, counts=True, clamp=1.0)
BACKWARD = case("swiglu_backward", (4,), 16, grad=BF16)
QUANT_BACKWARD = case("swiglu_fp8_quant_backward", (4,), 64, 32)
DELTA = case("gated_delta_rule", [3, 2], 2, 4, 8, 16, packed=True, state=True)
FLOAT_NAMES = "bfloat16 or float16 or float32"
OUTPUT = "(the rows of x, the outputs of weight)"

# A good call, the arguments to change (a function is given the good ones), and the message.
BAD_CALLS = [
    (SWIGLU, {"activation": "relu"}, "activation must be one of silu, gelu_tanh, gpt_oss, got 'relu'"),
    (case("swiglu_gemm", (4,), 24, 64), {"clamp": -1.0}, "clamp must be above 0, got -1"),
    (GROUPED, {"bias": zeros(24)}, "bias must have shape [3, 24] (the outputs of weight), got [24]"),
    (DECODE, {"sinks": zeros(4)}, "sinks must have shape [8] (the heads of q), got [4]"),
    (VARLEN, {"sinks": ints(*range(8))}, "sinks must be float32, got int32"),
    (NORM, {"residual": zeros(16)}, "residual must have shape [4, 16] (that of x), got [16]"),
    (GEMM, {"x": zeros(())}, "x must have shape [..., K], got []"),
    (GEMM, {"x": zeros(4, 64).double()}, f"x must be {FLOAT_NAMES} or float8_e4m3fn or int8, got float64"),
    (GEMM, {"x": zeros(4, 63, dtype=BF16)}, "x must have shape [4, 64] (K is the inputs of weight), got [4, 63]"),
    (PACKED, {"x": zeros(4, 63, dtype=BF16)}, "x must have shape [4, 64] (K is the inputs of weight), got [4, 63]"),
    (GEMM, {"x": zeros(4, 64)}, "weight must be float32, got bfloat16"),
    (PACKED, {"x": zeros(4, 64, dtype=FP16)}, "weight must be float16, got bfloat16"),
    (GEMM, {"weight": zeros(64)}, "weight must have shape [N, K], got [64]"),
    (GEMM, {"weight": zeros(24, 64, dtype=FP8)}, f"weight must be {FLOAT_NAMES}, got float8_e4m3fn"),
    (GEMM, {"weight": torch.nn.Linear(2, 2)}, "weight must be a tensor or a PackedWeight, got Linear"),
    (GEMM, {"bias": zeros(23)}, "bias must have shape [24] (the outputs of weight), got [23]"),
    (GEMM, {"out_dtype": torch.int32}, f"out_dtype must be {FLOAT_NAMES}, got int32"),
    (GEMM, {"x_scale": zeros(4, 1)}, "x_scale must be None unless x is 8-bit, got x of bfloat16"),
    (GEMM8, {"x_scale": None}, "x_scale must be given for x of float8_e4m3fn, got None"),
    (GEMM8, {"x_scale": zeros(4, 1, dtype=BF16)}, "x_scale must be float32, got bfloat16"),
    (GEMM8, {"x_scale": zeros(4, 5)}, "x_scale must have shape [4, 1], or one scale for each 32 or 128 of the 300 inputs, got [4, 5]"),
    (RESIDUAL, {"residual": zeros(24)}, f"residual must have shape [4, 24] {OUTPUT}, got [24]"),
    (WRITEBACK, {"residual": zeros(4, 64).long()}, f"residual must be {FLOAT_NAMES}, got int64"),
    (WRITEBACK, {"out": zeros(5, 64)}, f"out must have shape [4, 64] {OUTPUT}, got [5, 64]"),
    (DELTA, {"q": zeros(5, 2, 8)}, "q must have shape [B, T, H, K], got [5, 2, 8]"),
    (DELTA, {"q": zeros(1, 5, 2, 257)}, "q must have K from 1 to 256, got 257"),
    (DELTA, {"v": zeros(1, 5, 3, 16)}, "v must have a positive multiple of the 2 heads of q, got 3"),
    (DELTA, {"g": zeros(1, 5, 2)}, "g must have shape [1, 5, 4] (one for each head of v), got [1, 5, 2]"),
    (DELTA, {"initial_state": zeros(2, 4, 16, 8)}, "initial_state must have shape [2, 4, 8, 16] (a [K, V] for each sequence and head of v), got [2, 4, 16, 8]"),
    (DELTA, {"cu_seqlens": ints()}, "cu_seqlens must have shape [N + 1], got [0]"),
    (WRITE, {"slots": lambda a: a["k_cache"].view(-1).view(torch.int32)[:3]}, "k_cache must not overlap slots, but they share memory"),
    (WRITE, {"cos": lambda a: a["v_cache"].view(-1).view(a["cos"].dtype)[: a["cos"].numel()].view_as(a["cos"])}, "v_cache must not overlap cos, but they share memory"),
    (WRITEBACK, {"out": zeros(64).expand(4, 64)}, "out must not overlap itself, got shape [4, 64] with strides [0, 1]"),
    (WRITEBACK, {"residual": lambda a: a["x"]}, "residual must not overlap x, but they share memory"),
    (WRITEBACK, {"out": lambda a: a["weight"][60:]}, "out must not overlap weight, but they share memory"),
    (PACKED, {"weight": lambda _: fusedops.preshuffle(zeros(2, 24, 64))}, "weight must have shape [N, K], got [2, 24, 64]"),
    (GROUPED, {"weight": lambda _: fusedops.preshuffle(zeros(24, 64))}, "weight must have shape [G, N, K], got [24, 64]"),
    (GROUPED, {"x": zeros(2, 2, 64)}, "x must have shape [M, K], got [2, 2, 64]"),
    (GROUPED, {"group_sizes": zeros(3)}, "group_sizes must be int32 or int64, got float32"),
    (GROUPED, {"group_offset": -1}, "group_offset must be at least 0, got -1"),
    (GROUPED, {"group_offset": 1}, "group_sizes must have at least 4 groups (group_offset + G), got 3"),
    (WGRAD, {"grad": zeros(5, 24)}, "grad must have shape [4, 24] (the rows of x), got [5, 24]"),
    (WGRAD, {"grad": zeros(4, 24)}, "grad must be bfloat16, got float32"),
    (WGRAD, {"group_sizes": ints([4])}, "group_sizes must have shape [groups], got [1, 1]"),
    (DECODE, {"q": zeros(2, 8, 1, 16)}, "q must have shape [B, Hq, D], got [2, 8, 1, 16]"),
    (DECODE, {"q": zeros(2, 10, 16, dtype=BF16)}, "q must have a multiple of the cache's 4 heads, got 10"),
    (DECODE, {"q": zeros(2, 8, 257)}, "q must have D from 1 to 256, got 257"),
    (DECODE, {"q": zeros(2, 8, 16)}, "k_cache must be float32 or float8_e4m3fn, got bfloat16"),
    (DECODE, {"q": zeros(3, 8, 16, dtype=BF16)}, "k_cache must have shape [3, 4, 16, 16] (the batch size of q), got [2, 4, 16, 16]"),
    (DECODE, {"v_cache": zeros(2, 4, 15, 16)}, "v_cache must have shape [2, 4, 16, 16] (that of k_cache), got [2, 4, 15, 16]"),
    (DECODE, {"v_cache": lambda a: a["v_cache"].mT}, "v_cache must have stride 1 in its last dimension, got 16"),
    (DECODE, {"seq_lens": zeros(2)}, "seq_lens must be int32 or int64, got float32"),
    (DECODE, {"mask": zeros(2, 16)}, "mask must be bool, got float32"),
    (DECODE, {"k_scale": 2.0}, "k_scale must be None unless the cache is float8_e4m3fn, got a cache of bfloat16"),
    (PAGED, {"v_scale": zeros(2)}, "v_scale must be one float32 value, got shape [2] of float32"),
    (VARLEN, {"q": zeros(5, 8)}, "q must have shape [T, Hq, D], got [5, 8]"),
    (VARLEN, {"seq_lens": ints([5, 13])}, "seq_lens must have shape [B], got [1, 2]"),
    (VARLEN, {"q_starts": ints(0, 2)}, "q_starts must have shape [3] (one more than seq_lens), got [2]"),
    (VARLEN, {"block_table": None}, "k_cache must have shape [2, 4, 8, 16] (a row for each of seq_lens), got [4, 4, 8, 16]"),
    (VARLEN, {"window": 0}, "window must be at least 1, got 0"),
    (VARLEN, {"max_keys": -1}, "max_keys must be at least 0, got -1"),
    (case("swiglu_gemm", (4,), 7, 64), {}, "weight must have an even N (the gate's rows, then up's), got 7"),
    (ROPE, {"q": zeros(2, 10, 5, 16, dtype=BF16)}, "q must have a multiple of k's 4 heads, got 10"),
    (ROPE, {"k": zeros(2, 4, 5, 16)}, "k must be bfloat16, got float32"),
    (ROPE, {"v": zeros(2, 4, 5, 8)}, "v must have shape [2, 4, 5, 16] (that of k), got [2, 4, 5, 8]"),
    (ROPE, {"rotary_dim": 7}, "rotary_dim (by default D) must be even and at most 16, got 7"),
    (ROPE, {"cos": zeros(5, 4)}, "cos must have width 16 (a value per feature) or 8 (a value per pair), got 4"),
    (ROPE, {"cos": zeros(3, 5, 16)}, "cos must have shape [S, W] or [2, S, W], got [3, 5, 16]"),
    (ROPE, {"cos": zeros(6, 16), "sin": zeros(6, 16)}, "cos must have the 5 positions of q, got [6, 16]"),
    (ROPE, {"cos": zeros(5, 16, dtype=FP16)}, "cos must be float32 or bfloat16, got float16"),
    (WRITE, {"cos": zeros(2, 8), "sin": zeros(2, 8)}, "cos must have a row for each of the 3 tokens, got [2, 8]"),
    (WRITE, {"k_weight": zeros(64)}, "k_weight must have shape [16] (the features of a head), got [64]"),
    (WRITE, {"v_cache": lambda a: a["k_cache"]}, "k_cache must not overlap v_cache, but they share memory"),
    (WRITE, {"v": lambda a: a["v_cache"][0, :, :3].transpose(0, 1)}, "v_cache must not overlap v, but they share memory"),
    (WRITE, {"out_dtype": FP8}, f"out_dtype must be {FLOAT_NAMES}, got float8_e4m3fn"),
    (NORM, {"weight": zeros(4, 16)}, "weight must have shape [16] (the features of x), got [4, 16]"),
    (NORM, {"eps": -0.5}, "eps must be at least 0, got -0.5"),
    (SWIGLU, {"x": zeros(4, 15)}, "x must have shape [..., 2H], got [4, 15]"),
    (SWIGLU, {"up": zeros(4, 16)}, "up must have shape [4, 32] (that of x), got [4, 16]"),
    (SWIGLU, {"clamp": None}, "clamp must be given with clamp_counts, got None"),
    (SWIGLU, {"clamp": -1.0}, "clamp must be above 0, got -1"),
    (SWIGLU, {"clamp_counts": zeros(4)}, "clamp_counts must be int64, got float32"),
    (SWIGLU, {"weights": zeros(3)}, "weights must have shape [4] (the rows of x), got [3]"),
    (SWIGLU, {"expert_alignment": 0}, "expert_alignment must be at least 1, got 0"),
    (QUANT, {"group_size": 64}, "group_size must be 32 or 128, got 64"),
    (QUANT, {"packed_ue8m0": True}, "round_scale must be True with packed_ue8m0, got False"),
    (QUANT, {"column_major_scales": True}, "x must be 2-D with column_major_scales, got [2, 4, 32]"),
    (BACKWARD, {"grad": zeros(4, 32)}, "grad must have shape [4, 16] (that of y), got [4, 32]"),
    (QUANT_BACKWARD, {"group_size": 128}, "x must have H a multiple of group_size 128, got 64"),
    (QUANT_BACKWARD, {"x_scales": zeros(4, 2)}, "x_scales must have shape [4, 4] (one for each group of x), got [4, 2]"),
    (case("fp8_quant", (4,), 16), {"x": zeros(4, 16, dtype=FP8)}, f"x must be {FLOAT_NAMES}, got float8_e4m3fn"),
]  # fmt: skip

# Values held in tensors, which only the CPU checks.
BAD_INDICES = [
    (DECODE, {"seq_lens": ints(5, 17)}, "seq_lens must be from 0 to 16, got 17"),
    (DECODE, {"seq_lens": ints(-1, 3)}, "seq_lens must be from 0 to 16, got -1"),
    (DECODE, {"seq_starts": ints(0, -2)}, "seq_starts must be at least 0, got -2"),
    (PAGED, {"block_table": ints([0, 99], [1, 4])}, "block_table must be from 0 to 3, got 4"),
    (PAGED, {"block_table": ints([0], [1])}, "seq_lens must be from 0 to 8, got 13"),
    (VARLEN, {"q_starts": ints(1, 2, 5)}, "q_starts must begin with 0, got 1"),
    (VARLEN, {"q_starts": ints(0, 3, 2)}, "q_starts must not decrease and must be from 0 to 5, got 2"),
    (VARLEN, {"q_starts": ints(0, 2, 6)}, "q_starts must not decrease and must be from 0 to 5, got 6"),
    (VARLEN, {"seq_lens": ints(1, 13)}, "seq_lens must count a row's queries too, got 1 for 2 queries"),
    (VARLEN, {"max_keys": 12}, "seq_lens must be from 0 to 12, got 13"),
    (VARLEN, {"block_table": ints([0, 99], [1, 4])}, "block_table must be from 0 to 3, got 4"),
    (WRITE, {"slots": ints(0, 1, 10)}, "slots must be at most 9, got 10"),
    (WRITE, {"positions": ints(0, 1, 10)}, "positions must be from 0 to 9, got 10"),
    (SWIGLU, {"expert_ends": ints(3, 2)}, "expert_ends must not decrease and must be from 0 to 4, got 2"),
    (SWIGLU, {"expert_ends": ints(5)}, "expert_ends must not decrease and must be from 0 to 4, got 5"),
    (GROUPED, {"group_sizes": ints(2, -1, 2)}, "group_sizes must be from 0 to 4, got -1"),
    (GROUPED, {"group_sizes": ints(2, 1, 2)}, "group_sizes must sum to at most 4, got 5"),
    (DELTA, {"cu_seqlens": ints(0, 3, 6)}, "cu_seqlens must not decrease and must be from 0 to 5, got 6"),
    (WGRAD, {"group_sizes": ints(3, 3)}, "group_sizes must sum to at most 4, got 6"),
]  # fmt: skip


def each_of(calls):
    return pytest.mark.parametrize(("good", "changes", "message"), calls, ids=[message for *_, message in calls])


def assert_refused(good, changes, message):
    arguments = good.make()
    arguments |= {name: value(arguments) if type(value) is type(ints) else value for name, value in changes.items()}
    before = {n: t.clone() for n, t in arguments.items() if isinstance(t, torch.Tensor) and not t.is_meta}
    with pytest.raises(ValueError, match=good.op) as raised:
        getattr(fusedops, good.op)(**arguments)
    assert str(raised.value) == f"{good.op}: {message}"
    assert all(same_bits(arguments[name], tensor) for name, tensor in before.items())


@each_of(BAD_CALLS)
def test_bad_argument(backend, good, changes, message):
    assert_refused(good, changes, message)


@each_of(BAD_INDICES)
def test_bad_index(backend, good, changes, message):
    if is_accelerator(backend):
        pytest.skip("an accelerator clamps instead; see test_accelerators.py")
    assert_refused(good, changes, message)


@pytest.mark.parametrize("change", [{0: zeros(2, 8, dtype=torch.int8)}, {1: None}, {2: 9}, {3: 400}, {4: 640}, {5: 32}])
def test_packed_data_that_does_not_match_its_description_is_never_read(backend, change):
    operands = dict(enumerate(fusedops.preshuffle(torch.randn(24, 64), quant="int8")._operands())) | change
    with pytest.raises(ValueError, match="malformed packed data"):
        torch.ops.fusedops.preshuffle_gemm(None, zeros(4, 64), None, None, *operands.values())


def test_sparse_tensor():
    with pytest.raises(ValueError, match="rms_norm: x must be a dense tensor"):
        fusedops.rms_norm(zeros(2, 4).to_sparse())


def test_tensors_on_two_devices():
    assert_refused(NORM, {"weight": zeros(16, device="meta")}, "weight must be on cpu like x, got meta")


@cases.parametrize(cases.traced_cases(5))
def test_a_tensor_whose_storage_was_freed(backend, case):
    if backend in backends.DEVICES:
        pytest.skip("it would have to be copied there")
    for name in [name for name, value in case.make().items() if isinstance(value, torch.Tensor) and value.numel()]:
        arguments = case.make()
        if name == "v" and arguments.get("repeat") is False:
            continue  # It is returned unread.
        arguments[name] = arguments[name].clone()
        arguments[name].untyped_storage().resize_(0)
        with pytest.raises(ValueError, match=r"bytes of storage, got 0"):
            getattr(fusedops, case.op)(**arguments)


def test_running_out_of_memory_says_so():
    with pytest.raises(RuntimeError, match="out of memory"):
        fusedops.preshuffle_gemm(torch.ones(1, 1).expand(2**25, 1), torch.ones(1, 1).expand(2**25, 1))
