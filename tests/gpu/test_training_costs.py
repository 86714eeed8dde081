"""What training's routes cost on the pretend device: memory, bytes moved, and the calls into the vendor's libraries."""

import collections

import pytest
import torch
from support.cases import case
from support.inputs import BF16
from support.training_formulas import check
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._subclasses import FakeTensorMode

import fusedops
from fusedops import gpu as tables
from fusedops.compile.fuse import fuse
from fusedops.ops.composition import COMPOSED_OPS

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
    ("options", "size"),
    [({}, 4), ({"bias": True, "label_smoothing": 0.1, "softcap": 30.0}, 4), ({"round_logits": True}, 2)],
    ids=str,
)
def test_the_loss_is_three_gemms_and_a_kernel_that_moves_at_most_ten_bytes_a_logit(training_gpu, options, size):
    """The bias is not counted, since every row reads the same one from L2."""
    from . import triton_interpreter

    tokens, vocab = 4, 20_000
    train(case("linear_cross_entropy", (tokens,), vocab, 8, "plain", BF16, ignore_index=vocab, **options), training_gpu)
    (launch,) = triton_interpreter.launches
    # One of the tokens is ignored, and only its gradient is written. Each other also reads its target's logit.
    assert (
        launch.moved["products"] + launch.moved["grads"] == (tokens - 1) * ((2 * size + 2) * vocab + size) + 2 * vocab
    )
    assert calls() == {"mm": 3}


@pytest.mark.parametrize("bias", [False, True])
def test_experts_are_six_of_the_vendors_grouped_gemms_and_keep_no_fp32_rows(training_gpu, backend, launches, bias):
    tokens, top_k, hidden = 128, 4, 256
    before = tables.launches.copy()
    with emulator.without_running(backend):
        peaks = train(case("fused_experts", tokens, 4, top_k, hidden, 16, "plain", BF16, bias=bias), training_gpu)
    assert calls()["_grouped_mm"] == 6
    assert not [launch for launch in launches() if "Gemm" in launch.family or "Wgrad" in launch.family]
    assert (tables.launches - before)["grouped_gemm_wgrad", "vendor"] == 2
    # Three bf16 rows for each route are alive at once, and one more in fp32 would make that 10 bytes.
    assert max(peaks) < 8 * tokens * top_k * hidden


@pytest.mark.parametrize(("rows", "fuses"), [(16, True), (2048, False)])
def test_the_backend_leaves_many_rows_of_elementwise_work_to_inductor(training_gpu, rows, fuses):
    def block(x, residual, weight, target):
        x = torch.nn.functional.rms_norm(x + residual, [1024])
        return torch.nn.functional.cross_entropy(torch.nn.functional.linear(x * x.sum(), weight), target)

    outcomes = []
    with FakeTensorMode():
        tensors = [torch.empty(count, 1024, dtype=BF16, device=training_gpu) for count in (rows, rows, 512)]
        torch.compiler.reset()
        traced = torch.compile(
            block, backend=lambda module, _: outcomes.extend(fuse(module)) or module.forward, fullgraph=True
        )
        traced(*tensors, torch.empty(rows, dtype=torch.int64, device=training_gpu))
    fused = {outcome.detail for outcome in outcomes if outcome.fused}
    assert fused == {"linear_cross_entropy"} | ({"add_rms_norm"} if fuses else set()), outcomes


def test_the_routes_can_be_traced_whole(training_gpu):
    def step(q, k, g, experts, ids, cu_seqlens):
        x = fusedops.flash_attention(q, k, k, causal=True, cu_seqlens=cu_seqlens, max_seqlen=30).transpose(1, 2)
        x = fusedops.gated_delta_rule(x, x, x, g, g)[0].flatten(2)[0]
        return fusedops.fused_experts(x, experts, experts[..., :32], ids, g[0])

    graphs = []

    def keep(module, _):
        graphs.append(module)
        return make_boxed_func(module.forward)

    with FakeTensorMode():
        shapes = (1, 4, 40, 16), (1, 2, 40, 16), (1, 40, 4), (3, 64, 64)
        leaves = [torch.empty(shape, dtype=BF16, device=training_gpu, requires_grad=True) for shape in shapes]
        indices = (torch.empty(shape, dtype=torch.int32, device=training_gpu) for shape in ((40, 4), (3,)))
        torch.compiler.reset()
        torch.compile(step, backend=aot_autograd(fw_compiler=keep), fullgraph=True)(*leaves, *indices).sum().backward()
    called = {node.target._opname for graph in graphs for node in graph.graph.nodes if node.target in COMPOSED_OPS}
    assert called == {
        "flash_attention", "flash_attention_backward", "gated_delta_rule", "gated_delta_rule_backward", "spread_tokens",
        "sum_routes", "grouped_gemm_wgrad",
    }  # fmt: skip
