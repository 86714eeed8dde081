"""An input that requires grad gets its gradient, or a clear error."""

import pytest
import torch
from support import cases, inputs
from support.cases import case
from support.inputs import BF16, FP8, FP32
from support.oracles import delta
from support.oracles.bounds import FP32_ERROR, assert_close
from support.oracles.gemm import row_slices
from support.oracles.norm_rope import normalize, rotate

import fusedops
from fusedops.ops import composition, input_grad
from fusedops.weights import layout


def gemm(x, weight, residual=0, bias=None, x_scale=1, out_dtype=None):
    weight = weight.dequantize().double() if isinstance(weight, fusedops.PackedWeight) else weight
    return (x.double() * x_scale) @ weight.T + residual + (0 if bias is None else bias)


def grouped(x, weight, group_sizes, bias=None, group_offset=0, x_scale=1, out_dtype=None):
    weight = weight.dequantize().double() if isinstance(weight, fusedops.PackedWeight) else weight
    x, out = x.double() * x_scale, torch.zeros(len(x), weight.shape[1], dtype=torch.float64)
    for j, rows in enumerate(row_slices(group_sizes)[group_offset:][: len(weight)]):
        out[rows] = x[rows] @ weight[j].T + (0 if bias is None else bias[j])
    return out


def wgrad(x, grad, group_sizes):
    return torch.stack([grad[rows].T @ x[rows] for rows in row_slices(group_sizes)])


def rope(q, k, v, cos, sin, rotary_dim=None, interleaved=False, repeat=True):
    copies = q.shape[1] // k.shape[1] if repeat else 1
    q, k = (rotate(x, cos.unsqueeze(-3), sin.unsqueeze(-3), rotary_dim, interleaved)[0] for x in (q, k))
    return q, k.repeat_interleave(copies, 1), None if v is None else v.repeat_interleave(copies, 1)


def swiglu(x, up=None, weights=None, routed_scale=1, clamp=torch.inf, activation="silu", **_):
    gate, up = x.chunk(2, -1) if up is None else (x, up)
    g, u, functional = gate.clamp(max=clamp), up.clamp(-clamp, clamp), torch.nn.functional
    y = (
        routed_scale
        * {
            "silu": functional.silu(g) * u,
            "gelu_tanh": functional.gelu(g, approximate="tanh") * u,
            "gpt_oss": g * (1.702 * g).sigmoid() * (u + 1),
        }[activation]
    )
    return y if weights is None else y * weights[..., None]


FORMULAS = {
    "preshuffle_gemm": gemm,
    "swiglu_gemm": lambda x, weight, bias=None, **gating: swiglu(gemm(x, weight, bias=bias), **gating),
    "out_proj_residual": gemm,
    "grouped_gemm": grouped,
    "grouped_gemm_wgrad": wgrad,
    "gated_delta_rule": delta.rule,
    "rope_repeat": rope,
    "swiglu": swiglu,
    "add_rms_norm": lambda x, residual, weight: (normalize(x + residual, weight, 1e-6), x + residual),
    "rms_norm": lambda x, weight, residual=0, **_: (
        residual + normalize(x, torch.ones(1) if weight is None else weight, 1e-6)
    ),
}

DIFFERENTIABLE = [
    case("preshuffle_gemm", (2, 3), 20, 40, "plain", FP32, bias=FP32),
    case("preshuffle_gemm", (), 20, 40, "plain", FP32, bias=FP32),
    case("preshuffle_gemm", (5,), 20, 40, "plain", BF16, out_dtype=FP32),
    case("preshuffle_gemm", (5,), 20, 40, "plain", FP32, x_dtype=FP8),
    case("out_proj_residual", (5,), 20, 40, "plain", FP32, bias=BF16, residual=FP32),
    case("out_proj_residual", (5,), 20, 40, "packed", BF16, residual=FP32),
    case("out_proj_residual", (5,), 20, 40, "int4", FP32, residual=FP32),
    case("swiglu_gemm", (2, 3), 20, 40, "plain", FP32, bias=FP32),
    case("swiglu_gemm", (5,), 20, 40, "packed", BF16, bias=BF16, activation="gpt_oss", clamp=7.0),
    case("grouped_gemm", [3, 0, 20], 20, 40, "plain", FP32, spare_rows=2),
    case("grouped_gemm", [2, 1, 3, 0, 20, 4], 24, 40, "plain", BF16, bias=FP32, group_offset=2, served=3),
    case("grouped_gemm", [3, 0, 20], 20, 40, "int8", FP32),
    case("grouped_gemm", [3, 0, 20], 20, 40, "plain", FP32, x_dtype=FP8),
    case("grouped_gemm_wgrad", [3, 0, 20], 20, 40, FP32, spare_rows=2),
    case("gated_delta_rule", [9, 9], 1, 2, 8, 8, FP32, state=True),
    case("rms_norm", (2, 3), 40, FP32, FP32),
    case("rms_norm", (), 40, FP32, FP32, residual=FP32),
    case("rms_norm", (5,), 40, BF16, None, out_dtype=FP32),
    case("rms_norm", (130,), 1030, FP32, FP32),
    case("add_rms_norm", (2, 3), 45, FP32, FP32, residual=FP32),
    case("swiglu", (2, 3), 300, FP32, weights=True, clamp=2.0, counts=True),
    case("swiglu", (5,), 20, BF16, split=True, activation="gelu_tanh", out_dtype=FP32),
    case("rope_repeat", 2, 6, 2, 19, 32, FP32, table=(2,)),
    case("rope_repeat", 2, 6, 2, 5, 21, FP32, rotary_dim=18, interleaved=True, v=False),
    case("rope_repeat", 2, 6, 2, 5, 32, BF16, per_pair=True, interleaved=True),
    case("rope_repeat", 2, 6, 4, 5, 32, FP32, per_pair=True, repeat=False),
]


def float_tensors(arguments):
    return {n: t for n, t in arguments.items() if isinstance(t, torch.Tensor) and t.is_floating_point()}


def leaves_of(arguments):
    tensors = float_tensors(arguments)
    return {n: t.requires_grad_() for n, t in tensors.items() if n not in ("cos", "sin", "x_scale") and t.dtype != FP8}


def as_list(results):
    return [results] if isinstance(results, torch.Tensor) else [r for r in results if r is not None]


def error_of_products(x, op="gemm"):
    """On a 16-bit unit, a GEMM's gradients take rounded operands."""
    is_rounded = ("gemm" in op or "proj" in op) and composition.fastest_dtype(x, x.dtype) != FP32
    return torch.finfo(x.dtype).eps if is_rounded else FP32_ERROR


def check_gradients(case, function):
    arguments = case.make()
    leaves = leaves_of(arguments)
    exact_leaves = {name: leaf.detach().double().requires_grad_() for name, leaf in leaves.items()}
    results = as_list(function(**arguments))
    grads = [torch.randn_like(result) for result in results]
    actual = torch.autograd.grad(results, list(leaves.values()), grads)
    exact_results = as_list(FORMULAS[case.op](**arguments | exact_leaves))
    expected = torch.autograd.grad(exact_results, list(exact_leaves.values()), [grad.double() for grad in grads])
    for leaf, got, wanted in zip(leaves.values(), actual, expected, strict=True):
        assert_close(got, wanted, leaf.dtype, wanted.abs().max() * 2, error_of_products(arguments.get("x"), case.op))


@cases.parametrize(DIFFERENTIABLE)
def test_gradients_match_autograd(backend, case):
    check_gradients(case, getattr(fusedops, case.op))


@pytest.mark.slow
@cases.parametrize(DIFFERENTIABLE)
def test_gradients_when_compiled(case):
    torch.compiler.reset()
    check_gradients(case, torch.compile(getattr(fusedops, case.op), backend="aot_eager", fullgraph=True, dynamic=True))


@cases.parametrize(cases.traced_cases(5))
def test_no_gradient_is_dropped_silently(case):
    for name in float_tensors(case.make()):
        arguments = case.make()
        leaf = arguments[name].requires_grad_()
        with torch.no_grad():
            getattr(fusedops, case.op)(**arguments)
        if case.op in FORMULAS and name in leaves_of(case.make()):
            sum(result.float().sum() for result in as_list(getattr(fusedops, case.op)(**arguments))).backward()
            assert leaf.grad.abs().sum() > 0
        else:
            with pytest.raises(RuntimeError, match=f"{case.op}: gives no gradient"):
                getattr(fusedops, case.op)(**arguments)


def test_second_derivatives_are_refused():
    x = torch.randn(2, 8, requires_grad=True)
    with pytest.raises(RuntimeError, match="swiglu: gives no gradient for its gradients"):
        torch.autograd.grad(fusedops.swiglu(x).sum(), x, create_graph=True)[0].sum().backward()


@pytest.mark.parametrize("kind", [*inputs.WEIGHT_KINDS[1:], "int5", "Q4_K", "Q6_K", "IQ4_NL"])
@pytest.mark.parametrize("dtype", inputs.FLOATS)
@pytest.mark.parametrize("rows", [19, 33])
def test_the_gradient_through_a_packed_weight_never_expands_it_whole(kind, dtype, rows, monkeypatch):
    weight, x = inputs.make_weight(2100, 300, kind, dtype), inputs.randn(rows, 300, dtype=dtype).requires_grad_()
    grad, real = inputs.randn(rows, 2100), weight.dequantize().double()
    monkeypatch.setattr(input_grad, "_BLOCK_ELEMENTS", 1000)
    monkeypatch.delattr(layout.Packed, "unpack")
    fusedops.preshuffle_gemm(x, weight, out_dtype=FP32).backward(grad)
    assert_close(x.grad, grad.double() @ real, dtype, 3 * grad.abs().double() @ real.abs(), error_of_products(x))


@pytest.mark.parametrize("kind", ["plain", "int8"])
@pytest.mark.parametrize("has_bf16_unit", [False, True])
def test_gradients_multiply_on_the_best_unit(set_fast_bf16_gemm, kind, has_bf16_unit):
    set_fast_bf16_gemm(has_bf16_unit)
    for each in (
        case("preshuffle_gemm", (40,), 48, 64, kind, out_dtype=FP32),
        case("grouped_gemm", [40, 33], 48, 64, kind),
    ):
        with torch.profiler.profile(record_shapes=True) as profile:
            check_gradients(each, getattr(fusedops, each.op))
        dtypes = {event.input_dtypes[0] for event in profile.events() if event.name == "aten::mm"} - {"double"}
        assert dtypes == {"c10::BFloat16" if has_bf16_unit else "float"}


def test_that_gradient_for_many_rows_in_blocks_and_differentiated_again(backend, monkeypatch):
    weight, x = inputs.make_weight(45, 33, "packed", FP32), inputs.randn(530, 33).requires_grad_()
    grad, real = inputs.randn(530, 45).requires_grad_(), weight.dequantize()
    monkeypatch.setattr(input_grad, "_BLOCK_ELEMENTS", 500)
    (x_grad,) = torch.autograd.grad(fusedops.preshuffle_gemm(x, weight), x, grad, create_graph=True)
    torch.testing.assert_close(x_grad, grad @ real)
    torch.testing.assert_close(torch.autograd.grad(x_grad, grad, x.detach())[0], x @ real.T)


def test_a_grouped_gradient_differentiated_again():
    arguments = inputs.grouped([3, 0, 4], 20, 40, "packed", FP32)
    x, grad = arguments["x"].requires_grad_(), inputs.randn(7, 20).requires_grad_()
    (x_grad,) = torch.autograd.grad(y := fusedops.grouped_gemm(**arguments), x, grad, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(x_grad, grad, x.detach())[0], y)


@cases.parametrize(DIFFERENTIABLE)
@pytest.mark.filterwarnings("error:.*performance drop")
def test_torch_func_grad_and_vmap(case):
    arguments = case.make()
    arguments.pop("clamp_counts", None)
    leaves = {name: leaf.detach() for name, leaf in leaves_of(arguments).items()}

    def loss(given):
        return sum(result.float().sin().sum() for result in as_list(getattr(fusedops, case.op)(**arguments | given)))

    def by_autograd(given):
        own = {name: tensor.clone().requires_grad_() for name, tensor in given.items()}
        return dict(zip(own, torch.autograd.grad(loss(own), list(own.values())), strict=True))

    arguments = {name: leaves.get(name, value) for name, value in arguments.items()}
    torch.testing.assert_close(torch.func.grad(loss)(leaves), by_autograd(leaves))
    for names in (list(leaves), list(leaves)[:1]):
        samples = [{name: leaves[name] * factor for name in names} for factor in (1, 0.5)]
        batch = {name: torch.stack([sample[name] for sample in samples]) for name in names}
        expected = {name: torch.stack([by_autograd(sample)[name] for sample in samples]) for name in names}
        torch.testing.assert_close(torch.func.vmap(torch.func.grad(loss))(batch), expected, rtol=2e-2, atol=1e-3)
        of_the_sum = torch.func.grad(lambda given: torch.func.vmap(loss)(given).sum())(batch)
        torch.testing.assert_close(of_the_sum, expected, rtol=2e-2, atol=1e-3)


@cases.parametrize(cases.traced_cases(5))
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_forward_mode_raises_rather_than_giving_zeros(case, mode):
    arguments = case.make()
    name, primal = next((name, t) for name, t in float_tensors(arguments).items() if t.dtype != FP8)
    with mode(), pytest.raises(NotImplementedError, match=f"{case.op}: has no forward-mode derivative"):
        torch.func.jvp(lambda x: getattr(fusedops, case.op)(**arguments | {name: x}), (primal,), (primal,))


@pytest.mark.parametrize(
    ("writer", "name"),
    [
        (case("down_proj_writeback", (3,), 8, 8, residual=FP32), "residual"),
        (case("qk_norm_rope_cache", 2, 2, 1, 8), "v_cache"),
    ],
    ids=str,
)
def test_autograd_notices_a_write(writer, name):
    arguments = writer.make()
    loss = (torch.ones((), requires_grad=True) * arguments[name]).sum()
    getattr(fusedops, writer.op)(**arguments)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
