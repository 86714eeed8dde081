"""flash_attention, fused_experts and linear_cross_entropy with their gradients, against float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import backends, cases
from support.cases import case
from support.compiling import ops_run_by
from support.inputs import BF16, FP32
from support.training_formulas import check

import fusedops

SMALL = [
    case("flash_attention", 1, 4, 2, 9, 9, 16, FP32, causal=True, mask="random", sinks=True, lengths=[4, 5]),
    case("fused_experts", 7, 3, 2, 16, 8, "plain", FP32, bias=True),
    case("linear_cross_entropy", (2, 5), 30, 16, bias=True, label_smoothing=0.1, softcap=3.0),
    case("linear_cross_entropy", (5,), 30, 16, "packed", reduction="none"),
]


@cases.parametrize(cases.training_cases())
def test_values_and_gradients_match_float64(backend, case):
    check(case)


@pytest.mark.skipif(not backends.DEVICES, reason="needs an accelerator")
@cases.parametrize(cases.training_cases())
def test_the_vendors_own_kernels(case):
    check(case, device=backends.DEVICES[0])


@settings(max_examples=settings().max_examples // 2)
@given(
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 2), st.integers(1, 80), st.integers(1, 110)),
    dim=st.integers(1, 40), causal=st.booleans(), window=st.none() | st.integers(1, 70),
    mask=st.sampled_from([None, "padding", "random"]), threads=st.sampled_from([1, 5]),
)  # fmt: skip
def test_attention_of_any_shape(set_threads, sizes, dim, causal, window, mask, threads):
    batch, group, kv_heads, queries, keys = sizes
    set_threads(threads)
    check(
        case(
            "flash_attention",
            batch,
            group * kv_heads,
            kv_heads,
            queries,
            keys,
            dim,
            FP32,
            mask=mask,
            causal=causal,
            window=window,
        )
    )


@pytest.mark.parametrize("marks", ["cu_seqlens", "mask"])
def test_padding_reaches_no_gradient_of_attention(backend, marks):
    arguments = case("flash_attention", 1, 4, 2, 40, 40, 16, FP32, causal=True, sinks=True).make()
    is_real = torch.arange(40) < 29
    arguments[marks] = torch.tensor([0, 9, 29]) if marks == "cu_seqlens" else (is_real & is_real[:, None])[None, None]

    def results(padding):
        q, k, v, grad = (t.masked_fill(~is_real[:, None], padding) for t in map(arguments.get, "qkvq"))
        leaves = {"q": q, "k": k, "v": v, "sinks": arguments["sinks"].clone()}
        out = fusedops.flash_attention(**arguments | {name: t.requires_grad_() for name, t in leaves.items()})
        return out, *torch.autograd.grad(out, list(leaves.values()), grad)

    torch.testing.assert_close(results(torch.nan), results(0.0))


def test_padding_reaches_no_gradient_of_the_loss(backend):
    arguments = case("linear_cross_entropy", (9,), 30, 16, bias=True, softcap=2.0, label_smoothing=0.1).make()
    arguments["x"][arguments["target"] < 0] = torch.nan
    leaves = [arguments[name].requires_grad_() for name in ("x", "weight", "bias")]
    assert all(
        each.isfinite().all() for each in torch.autograd.grad(fusedops.linear_cross_entropy(**arguments), leaves)
    )


def test_attention_runs_its_kernels_and_keeps_no_scores():
    arguments, saved = case("flash_attention", 1, 2, 1, 300, 300, 8, causal=True).make(), []
    arguments["q"].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        _, ops = ops_run_by(lambda: fusedops.flash_attention(**arguments).sum().backward())
    assert ops == {"flash_attention": 1, "flash_attention_backward": 1}
    assert max(saved) == 2 * 300 * 8


def test_the_loss_holds_one_chunk_of_logits():
    arguments = case("linear_cross_entropy", (3000,), 2000, 8).make()
    arguments["x"].requires_grad_(), arguments["weight"].requires_grad_()
    with torch.profiler.profile(profile_memory=True) as profile:
        fusedops.linear_cross_entropy(**arguments).backward()
    assert max(event.cpu_memory_usage for event in profile.events() if "empty" in event.name) <= 4 * 256 * 2000


def test_the_mean_loss_of_no_tokens_is_as_in_pytorch():
    x = torch.randn(3, 8, requires_grad=True)
    (loss := fusedops.linear_cross_entropy(x, torch.randn(5, 8), torch.full([3], -100))).backward()
    assert loss.isnan()
    assert not x.grad.any()


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_an_undefined_gradient_of_the_loss_counts_as_zero(reduction):
    class DropsItsGradient(torch.autograd.Function):
        forward = staticmethod(lambda _, loss: loss.clone())
        backward = staticmethod(lambda *_: None)

    arguments = case("linear_cross_entropy", (5,), 30, 16, bias=True, reduction=reduction).make()
    leaves = [arguments[name].requires_grad_() for name in ("x", "weight", "bias")]
    DropsItsGradient.apply(fusedops.linear_cross_entropy(**arguments)).sum().backward()
    assert not any(leaf.grad.any() for leaf in leaves)


@settings(max_examples=settings().max_examples // 2)
@given(
    sizes=st.tuples(st.integers(1, 40), st.integers(1, 90), st.integers(1, 40)), bias=st.booleans(),
    label_smoothing=st.sampled_from([0, 0.3]), logit_scale=st.sampled_from([1, 0, 2.5]),
    softcap=st.sampled_from([None, 1.5]), reduction=st.sampled_from(["mean", "sum", "none"]),
)  # fmt: skip
def test_the_loss_with_any_options(sizes, **options):
    check(case("linear_cross_entropy", sizes[:1], *sizes[1:], **options))


@pytest.mark.slow
@cases.parametrize(SMALL)
def test_compiled_with_dynamic_shapes(case):
    torch.compiler.reset()
    check(case, torch.compile(getattr(fusedops, case.op), backend="aot_eager", fullgraph=True, dynamic=True))


@cases.parametrize(SMALL)
def test_torch_func_and_autocast(case):
    arguments, function = case.make(), getattr(fusedops, case.op)
    name, first = next(iter(arguments.items()))

    def loss(given):
        return function(**arguments | {name: given}).sin().sum()

    (expected,) = torch.autograd.grad(loss(leaf := first.clone().requires_grad_()), leaf)
    torch.testing.assert_close(torch.func.vmap(torch.func.grad(loss))(first[None])[0], expected)
    with torch.autocast("cpu", BF16):
        result = function(**arguments | {name: leaf})
    assert result.dtype == (FP32 if case.op == "linear_cross_entropy" else BF16)
    (mixed,) = torch.autograd.grad(result.float().sin().sum(), leaf)
    assert (mixed - expected).norm() < 0.2 * expected.norm()


@cases.parametrize(SMALL[::2])
def test_a_second_derivative_is_refused(case):
    arguments = case.make()
    leaf = next(iter(arguments.values())).requires_grad_()
    (grad,) = torch.autograd.grad(getattr(fusedops, case.op)(**arguments).sum(), leaf, create_graph=True)
    with pytest.raises(RuntimeError, match="gives no gradient for its gradients"):
        grad.sum().backward()


@pytest.mark.parametrize(
    ("index", "changes", "message"),
    [
        (0, {"v": torch.zeros(1, 2, 9, 8)}, r"v must have shape \[1, 2, 9, 16\]"),
        (0, {"mask": torch.zeros(1, 1, 9, 9)}, "mask must be bool"),
        (0, {"mask": torch.ones(1, 4, 9, 9, dtype=torch.bool)}, r"mask must have shape \[1, 1, 9, 9\]"),
        (0, {"cu_seqlens": torch.tensor([0, 10])}, "cu_seqlens must not decrease and must be from 0 to 9"),
        (0, {"window": 0}, "window must be at least 1"),
        (0, {"max_seqlen": 4}, "the lengths in cu_seqlens must be at most 4, got 5"),
        (0, {"max_seqlen": 9, "cu_seqlens": None}, "max_seqlen must be None without cu_seqlens"),
        (1, {"down_bias": torch.zeros(3, 8)}, r"down_bias must have shape \[3, 16\]"),
        (1, {"expert_ids": torch.full((7, 2), 3)}, "expert_ids must be from 0 to 2, got 3"),
        (1, {"gate_up": torch.zeros(3, 8, 16)}, r"gate_up must have shape \[3, 16, 16\]"),
        (2, {"target": torch.full((2, 5), 30)}, "target must be from 0 to 29, got 30"),
        (2, {"target": torch.zeros(2, 5)}, "target must be int32 or int64"),
        (2, {"reduction": "max"}, "reduction must be mean, sum or none"),
        (2, {"bias": torch.zeros(29)}, r"bias must have shape \[30\]"),
        (2, {"label_smoothing": 1.5}, "label_smoothing must be from 0 to 1"),
        (2, {"logit_scale": float("nan")}, "logit_scale must be finite"),
        (2, {"logit_scale": torch.ones((), requires_grad=True)}, "logit_scale must be a number"),
        (2, {"softcap": 0}, "softcap must be finite and above 0"),
    ],
)
def test_bad_arguments(index, changes, message):
    with pytest.raises(ValueError, match=f"{SMALL[index].op}: {message}"):
        getattr(fusedops, SMALL[index].op)(**SMALL[index].make() | changes)
