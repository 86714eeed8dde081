"""The routes that attention, the experts and the loss take on a GPU, with their gradients, against float64."""

import math

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import cases
from support.cases import case
from support.inputs import BF16, FP16, FP32, randn
from support.training_formulas import check

import fusedops
from fusedops import gpu as tables

ATTENTION, LOSS = "flash_attention", "linear_cross_entropy"


@pytest.fixture
def ran(training_gpu):
    """Gives the entries of a table that have run."""
    before = tables.launches.copy()
    return lambda name: {entry for table, entry in tables.launches - before if table == name}


def on(device, arguments):
    return {name: value.to(device) if hasattr(value, "to") else value for name, value in arguments.items()}


@cases.parametrize(cases.training_cases())
def test_the_table_of_cases(training_gpu, case):
    check(case, device=training_gpu)


PACKED = [
    case(ATTENTION, 1, 4, 2, 70, 70, 16, BF16, causal=True, lengths=[30, 0, 1, 33]),
    case(ATTENTION, 1, 2, 1, 40, 40, 21, FP16, window=7, lengths=[25, 15], max_seqlen=25, scale=0.4),
    case(ATTENTION, 2, 4, 2, 33, 33, 8, FP16, causal=True, window=9),
    case(ATTENTION, 3, 4, 1, 20, 20, 16, BF16, causal=True, mask="padding"),
    case(ATTENTION, 3, 2, 2, 20, 20, 13, FP16, window=4, mask="padding", scale=2**-8),
    case(ATTENTION, 1, 4, 2, 50, 50, 256, BF16, causal=True, window=50),
]
ONLY_ON_NVIDIA = [
    case(ATTENTION, 1, 4, 2, 50, 50, 16, BF16, causal=True, window=20, sinks=True, lengths=[15, 30]),
    case(ATTENTION, 3, 4, 2, 9, 30, 24, FP16, causal=True, sinks=True, mask="padding"),
    case(ATTENTION, 2, 4, 2, 1, 30, 8, BF16, sinks=True),
    case(ATTENTION, 1, 2, 2, 12, 30, 8, BF16, window=15),
]


@cases.parametrize([*PACKED, *ONLY_ON_NVIDIA])
def test_attention_takes_the_vendors_flash_kernel(training_gpu, ran, case):
    check(case, device=training_gpu)
    assert (
        ran(ATTENTION)
        == ran(f"{ATTENTION}_backward")
        == ({"flash"} if case in PACKED or not torch.version.hip else set())
    )


@cases.parametrize([PACKED[0], ONLY_ON_NVIDIA[0]])
@pytest.mark.parametrize("table", [ATTENTION, f"{ATTENTION}_backward"])
def test_either_direction_of_attention_can_do_without_that_kernel(training_gpu, table, case):
    with tables.forced(table, "reference"):
        check(case, device=training_gpu)


@settings(max_examples=settings().max_examples // 3, phases=[Phase.generate])
@given(
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 2), st.integers(1, 30), st.integers(1, 40)),
    dim=st.integers(1, 20), causal=st.booleans(), window=st.none() | st.integers(1, 40), sinks=st.booleans(),
    mask=st.sampled_from([None, "padding", "random"]),
)  # fmt: skip
def test_attention_of_any_shape(training_gpu, sizes, dim, causal, window, sinks, mask):
    batch, group, kv_heads, queries, keys = sizes
    options = {"causal": causal, "window": window, "sinks": sinks, "mask": mask}
    check(case(ATTENTION, batch, group * kv_heads, kv_heads, queries, keys, dim, FP16, **options), device=training_gpu)


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_padding_past_the_last_sequence_reaches_no_gradient(training_gpu, dtype):
    arguments = case(ATTENTION, 1, 4, 2, 30, 30, 16, dtype, causal=True, sinks=True, lengths=[9, 12]).make()
    arguments["grad"] = randn(1, 4, 30, 16, dtype=dtype)

    def results(padding):
        for name in ("q", "k", "v", "grad"):
            arguments[name][:, :, 21:] = padding
        moved = on(training_gpu, arguments)
        grad, leaves = moved.pop("grad"), [moved[name].requires_grad_() for name in ("q", "k", "v", "sinks")]
        out = fusedops.flash_attention(**moved)
        return [each.cpu() for each in (out, *torch.autograd.grad(out, leaves, grad))]

    with_nan = results(math.nan)
    torch.testing.assert_close(with_nan, results(0))
    assert not any(each[:, :, 21:].any() for each in with_nan[:4])


def test_bad_offsets_do_not_reach_the_vendors_kernel(training_gpu):
    def with_bad_offsets(cu_seqlens, **arguments):
        return fusedops.flash_attention(**arguments, cu_seqlens=torch.tensor([3, -4, 9, 2, 2**40]).to(training_gpu))

    check(case(ATTENTION, 1, 2, 1, 20, 20, 8, lengths=[0, 9, 0, 11]), with_bad_offsets, training_gpu)


@cases.parametrize(
    [
        case("fused_experts", 130, 3, 2, 32, 16, "plain", BF16),
        case("fused_experts", 100, 2, 2, 24, 8, "plain", BF16, bias=True, activation="gpt_oss"),
        case("fused_experts", 20, 9, 2, 24, 8, "plain", FP16, bias=True),
    ]
)
def test_experts(training_gpu, case):
    check(case, device=training_gpu)


def test_the_gradient_of_a_grouped_weight_with_empty_and_bad_groups(training_gpu, ran):
    x, grad, sizes = randn(300, 25, dtype=BF16), randn(300, 16, dtype=BF16), torch.tensor([131, -7, 1, 2**40])
    actual = fusedops.grouped_gemm_wgrad(x.to(training_gpu)[:, 1:], grad.to(training_gpu), sizes.to(training_gpu))
    parts = zip(grad.split([131, 0, 1, 168]), x[:, 1:].split([131, 0, 1, 168]), strict=True)
    torch.testing.assert_close(actual.cpu(), torch.stack([a.float().T @ b.float() for a, b in parts]).to(BF16))
    has_library = not torch.version.hip and torch.cuda.get_device_properties().major in (9, 10)
    assert ran("grouped_gemm_wgrad") == {"vendor" if has_library else "general"}


# AMD's emulator runs under a build of torch that has no Triton.
@pytest.mark.vendor("cuda")
@cases.parametrize(
    [
        case(LOSS, (5,), 20_003, 8, "plain", BF16, bias=True, label_smoothing=0.1, softcap=30.0, logit_scale=2.0),
        case(LOSS, (5,), 5000, 8, "plain", BF16, bias=True, round_logits=True),
        case(LOSS, (5,), 70, 32, "int8", BF16, round_logits=True, reduction="none"),
        case(LOSS, (5,), 8192, 8, "plain", FP16, reduction="none"),
        case(LOSS, (5,), 40, 8, "plain", FP32, softcap=1e6),
        case(LOSS, (5,), 40, 8, "plain", FP32, logit_scale=0.0),
        case(LOSS, (5,), 1, 8, "plain", FP32, label_smoothing=0.5),
    ]
)
def test_the_loss_takes_its_triton_kernel(training_gpu, ran, case):
    check(case, device=training_gpu)
    assert ran(LOSS) == {"triton"}


@pytest.mark.vendor("cuda")
def test_the_loss_in_two_chunks_with_nan_in_its_ignored_tokens_and_banned_classes(training_gpu, ran):
    arguments = case(LOSS, (2100,), 24, 8, "plain", BF16, bias=True, reduction="sum").make()
    is_counted = torch.arange(2100) % 150 == 0
    arguments["target"] = torch.randint(8, 24, [2100]).where(is_counted, -100)
    arguments["bias"][:8], arguments["x"][~is_counted] = -math.inf, math.nan

    def results(device):
        moved = on(device, arguments)
        leaves = [moved.pop(name).detach().requires_grad_() for name in ("x", "weight", "bias")]
        loss = fusedops.linear_cross_entropy(*leaves[:2], bias=leaves[2], **moved)
        return [each.cpu() for each in (loss, *torch.autograd.grad(loss, leaves))]

    torch.testing.assert_close(results(training_gpu), results("cpu"), rtol=0.02, atol=0.02)
    assert ran(LOSS) == {"triton"}
