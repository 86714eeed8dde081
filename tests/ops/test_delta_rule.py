"""The gradients of the gated delta rule, and the private ops around it. Its own values are in the table of cases."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import backends
from support.inputs import BF16, FLOATS, FP16, FP32, randn
from support.oracles import delta as oracle
from support.oracles import verify
from support.oracles.bounds import same_bits
from support.oracles.delta import assert_near, check_conv, check_gate, check_net, rule_inputs

import fusedops

NORMALIZED = {"use_qk_l2norm_in_kernel": True}


def check_gradients(arguments):
    names = [name for name in ("q", "k", "v", "g", "beta", "initial_state") if name in arguments]
    ours, exact = (
        {name: cast(arguments[name]).requires_grad_() for name in names} for cast in (torch.clone, torch.Tensor.double)
    )
    results = [result for result in fusedops.gated_delta_rule(**arguments | ours) if result is not None]
    weights = [randn(*result.shape, dtype=result.dtype) for result in results]
    grads = torch.autograd.grad(results, list(ours.values()), weights)
    loss = sum(
        (result * weight).sum() for result, weight in zip(oracle.rule(**arguments | exact), weights, strict=False)
    )
    expected = torch.autograd.grad(loss + 0 * exact["g"][:0].sum(), list(exact.values()), materialize_grads=True)
    for name, grad, wanted in zip(names, grads, expected, strict=True):
        assert_near(grad, wanted, arguments[name].dtype, 5e-5)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        (([77, 77], 2, 4, 24, 40, FP32), {"state": True, "scale": 0.7}),
        (([70, 0, 1, 33], 1, 2, 20, 9, FP32), {"state": True, "packed": True, "padding": 3, **NORMALIZED}),
        (([45], 1, 1, 128, 128, BF16), NORMALIZED),
        (([35], 1, 1, 256, 256, FP32), {"state": True, "decay": 1e-3}),
        (([100], 2, 2, 16, 16, FP32), {"state": True, "decay": 30, **NORMALIZED}),
        (([1, 1], 1, 3, 3, 1, FP16), {"state": True}),
        (([0], 1, 1, 8, 8, FP32), {"state": True}),
    ],
    ids=str,
)
def test_gradients_match_float64(backend, sizes, options):
    if backend == "ascend" and sizes[3] > 64:
        pytest.skip(
            "larger tiles of the same kernels take a minute to build, and ascend/test_compiler.py compiles them"
        )
    check_gradients(rule_inputs(*sizes, **options))


@settings(max_examples=settings().max_examples // 3)
@given(
    seed=st.integers(0, 999), lengths=st.lists(st.integers(0, 70), min_size=1, max_size=3), key_heads=st.integers(1, 2),
    group=st.integers(1, 3), key_dim=st.integers(2, 32), value_dim=st.integers(2, 40), state=st.booleans(),
    normalizes=st.booleans(),
)  # fmt: skip
def test_gradients_at_any_size(backend, seed, lengths, key_heads, group, key_dim, value_dim, state, normalizes):
    torch.manual_seed(seed)
    sizes = [*lengths, 4], key_heads, key_heads * group, key_dim, value_dim, FP32
    check_gradients(rule_inputs(*sizes, packed=True, state=state, use_qk_l2norm_in_kernel=normalizes))


def test_a_decay_of_zero_and_repeated_keys(backend):
    """A huge g must not swamp the small ones after it, and equal keys make the chunk's system as coupled as it can
    be."""
    arguments = rule_inputs([70], 1, 2, 16, 16, FP32, state=True, decay=0.01, **NORMALIZED)
    arguments["g"][0, 3], arguments["g"][0, 40, 0] = -1e30, -math.inf
    arguments["k"][0, 10:] = arguments["k"][0, 9] + 0.05 * arguments["k"][0, 10:]
    arguments["beta"][0, 20:] = 1
    verify("gated_delta_rule", arguments)
    check_gradients(arguments)


def test_only_the_inputs_are_kept_for_the_backward_pass():
    arguments, saved = rule_inputs([300], 1, 1, 16, 16, FP32), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()) or t, lambda t: t):
        fusedops.gated_delta_rule(**{name: tensor.requires_grad_() for name, tensor in arguments.items()})
    assert sorted(saved) == sorted(tensor.data_ptr() for tensor in arguments.values())


def test_the_thread_count_changes_no_bit(isa, set_threads):
    arguments, results = rule_inputs([75], 1, 1, 40, 128, state=True), []
    for threads in (1, 5):
        set_threads(threads)
        results.append(fusedops.gated_delta_rule(**arguments))
    assert all(map(same_bits, *results))


def test_bad_offsets_are_clamped(backend):
    if not backends.is_accelerator(backend):
        pytest.skip("for accelerators")
    arguments = rule_inputs([0, 9, 0], 1, 1, 8, 8, packed=True, state=True)
    bad = torch.tensor([0, -4, 2**31 - 1, 2**31 - 1], dtype=torch.int32)
    verify("gated_delta_rule", arguments, lambda **good: fusedops.gated_delta_rule(**good | {"cu_seqlens": bad}))


STEPS = [([1, 1, 1, 1], True, 2), ([1, 2, 70, 0, 5, 3], False, 3)]


@pytest.mark.parametrize(("channels", "taps"), [(600, 4), (21, 1), (9, 6)])
@pytest.mark.parametrize(("lengths", "decodes", "padding"), STEPS, ids=["decode", "prefill"])
def test_causal_conv(backend, lengths, decodes, padding, channels, taps):
    check_conv(lengths, decodes, padding, channels, taps)


@pytest.mark.parametrize(("key_dim", "value_dim", "dtype"), [(128, 128, BF16), (20, 44, FP32)])
@pytest.mark.parametrize(("lengths", "decodes", "padding"), STEPS, ids=["decode", "prefill"])
def test_delta_net(backend, lengths, decodes, padding, key_dim, value_dim, dtype):
    check_net(lengths, decodes, padding, key_dim, value_dim, dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("width", "gates"), [(1200, 1200), (1200, 1), (13, 13)])
def test_sigmoid_gate(backend, width, gates, dtype):
    check_gate(3, width, gates, dtype)
