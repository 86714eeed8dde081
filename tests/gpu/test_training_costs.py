"""What training's routes cost on the pretend device: memory, bytes moved, and the calls into the vendor's libraries."""

import collections

import pytest
import torch
from support.cases import case
from support.inputs import BF16
from support.training_formulas import check

import fusedops
from fusedops import gpu as tables

from . import emulator, pretend, stand_ins
from .pretend import activity

pytestmark = pytest.mark.vendor("cuda")


def train(each, device):
    """Returns the peak bytes of the forward and of the backward pass, inputs included."""
    arguments = {name: value.to(device) if hasattr(value, "to") else value for name, value in each.make().items()}
    leaves = [t.requires_grad_() for t in arguments.values() if isinstance(t, torch.Tensor) and t.is_floating_point()]
    activity.peak_bytes = 0
    out = getattr(fusedops, each.op)(**arguments)
    forward, activity.peak_bytes = activity.peak_bytes, 0
    torch.autograd.grad(out, leaves, torch.ones_like(out))
    return forward, activity.peak_bytes


def calls():
    return collections.Counter(call.name for call in stand_ins.calls)


@pytest.mark.parametrize(
    "options",
    [
        {"causal": True},
        {"causal": True, "packed": True},
        {"causal": True, "window": 64},
        {"causal": True, "sinks": True},
        {"mask": "padding"},
        {"causal": True, "mask": "padding"},
        {"window": 64, "sinks": True, "packed": True, "mask": "padding"},
    ],
    ids=str,
)
def test_attentions_memory_is_linear_in_the_tokens(training_gpu, options):
    options = dict(options)
    is_packed = options.pop("packed", False)

    def peaks(tokens):
        lengths = [tokens // 4] * 4 if is_packed else None
        return train(case("flash_attention", 1, 4, 1, tokens, tokens, 16, lengths=lengths, **options), training_gpu)

    growths = [large / small for small, large in zip(peaks(128), peaks(512), strict=True)]
    assert max(growths) <= 5


def test_packed_attention_copies_no_keys_and_never_waits(training_gpu):
    arguments = case("flash_attention", 1, 8, 2, 256, 256, 64, causal=True, lengths=[100, 156]).make()
    arguments = {name: value.to(training_gpu) if hasattr(value, "to") else value for name, value in arguments.items()}
    q, k, v = (arguments[name] for name in "qkv")
    waits, activity.peak_bytes = activity.waits, 0
    fusedops.flash_attention(**arguments)
    assert activity.peak_bytes - (2 * q.nbytes + k.nbytes + v.nbytes) < k.nbytes / 2
    assert (activity.waits, calls()) == (waits, {"_flash_attention_forward": 1})


def test_amds_attention_needs_no_layout_of_the_log_sum_exp(training_gpu):
    with pretend.machine("MI355X"):
        check(
            case("flash_attention", 1, 4, 2, 40, 40, 16, causal=True, window=9, lengths=[25, 12]), device=training_gpu
        )
    assert calls() == {"_flash_attention_forward": 3, "_flash_attention_backward": 1}


@pytest.mark.parametrize(
    "options", [{}, {"bias": True, "label_smoothing": 0.1, "logit_scale": 2.0, "softcap": 30.0}], ids=str
)
def test_the_loss_is_three_gemms_and_a_kernel_that_moves_ten_bytes_a_logit(training_gpu, options):
    """The bias is not counted, since every row reads the same one from L2."""
    from . import triton_interpreter

    tokens, vocab = 4, 20_000
    train(case("linear_cross_entropy", (tokens,), vocab, 8, "plain", BF16, ignore_index=vocab, **options), training_gpu)
    (launch,) = triton_interpreter.launches
    # One of the tokens is ignored, and only its gradient is written. Each other also reads its target's logit.
    assert launch.moved["products"] + launch.moved["grads"] == (tokens - 1) * (10 * vocab + 4) + 2 * vocab
    assert calls() == {"mm": 3}


@pytest.mark.parametrize("bias", [False, True])
def test_experts_take_the_vendors_grouped_gemm_and_keep_no_fp32_rows(training_gpu, backend, launches, bias):
    tokens, top_k, hidden = 128, 4, 256
    before = tables.launches.copy()
    with emulator.without_running(backend):
        peaks = train(case("fused_experts", tokens, 4, top_k, hidden, 16, "plain", BF16, bias=bias), training_gpu)
    assert calls()["_grouped_mm"] >= 4
    assert (tables.launches - before)["grouped_gemm_wgrad", "vendor"] == 2
    # Three bf16 rows for each route are alive at once, and one more in fp32 would make that 10 bytes.
    assert max(peaks) < 8 * tokens * top_k * hidden
