"""The delta rule's Triton kernels, on a GPU or in Triton's interpreter.

They round the keys, the state and the updates to 16 bits for the tensor cores, so their bounds are on whole tensors.
"""

import importlib.util
import math

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import cases
from support.inputs import BF16, FP16, FP32, randn
from support.oracles import delta as oracle
from support.oracles.delta import rule_inputs

import fusedops
from fusedops import gpu as tables
from fusedops.ops.delta_net import Recurrence, delta_net

pytestmark = pytest.mark.vendor("cuda")  # AMD's emulator runs under a build of torch that has no Triton.

NORMALIZED = {"use_qk_l2norm_in_kernel": True}
DIFFERENTIABLE = ("q", "k", "v", "g", "beta", "initial_state")


@pytest.fixture
def chunks(training_gpu):
    """Gives the names of the tables whose Triton entry has run."""
    assert importlib.util.find_spec("triton"), "a GPU's build of torch comes with Triton"
    before, names = tables.launches.copy(), ("gated_delta_rule", "gated_delta_rule_backward", "delta_net")
    with tables.forced(names[0], "chunks"), tables.forced(names[1], "chunks"), tables.forced(names[2], "chunks"):
        yield lambda: {table for table, entry in tables.launches - before if entry == "chunks"}


def assert_near(actual, expected, error, floor=1e-7):
    """The whole tensor is within `error` of its size, and no element is off by more than a few times that."""
    assert actual.shape == expected.shape
    apart, size = actual.detach().cpu().double() - expected.detach(), expected.detach().square().mean().sqrt() + floor
    if expected.numel():
        assert apart.square().mean().sqrt() <= error * size
        assert (apart.abs() <= 6 * error * (expected.abs() + size)).all()


def check(arguments, device, roundings=1.5):
    """The error is so many of the dtype's steps, or for fp16 those of TF32, which truncates."""
    error = roundings * (torch.finfo(BF16).eps if arguments["v"].dtype == BF16 else 2 * torch.finfo(FP16).eps)
    moved = {name: value.to(device) for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    ours = {name: moved[name].requires_grad_() for name in DIFFERENTIABLE if name in arguments}
    exact = {name: arguments[name].double().requires_grad_() for name in ours}
    results = [result for result in fusedops.gated_delta_rule(**arguments | moved) if result is not None]
    expected = oracle.rule(**arguments | exact)[: len(results)]
    assert [result.dtype for result in results] == [arguments["v"].dtype, FP32][: len(results)]
    weights = [randn(*result.shape, dtype=result.dtype) for result in results]
    grads = torch.autograd.grad(results, list(ours.values()), [weight.to(device) for weight in weights])
    loss = sum((result * weight).sum() for result, weight in zip(expected, weights, strict=True))
    exact_grads = torch.autograd.grad(loss + 0 * exact["g"][:0].sum(), list(exact.values()), materialize_grads=True)
    for actual, wanted in zip(results, expected, strict=True):
        assert_near(actual, wanted, error)
    # In a short sequence, g's gradient is mostly one sum over the whole state, whose terms may happen to cancel.
    state_terms = 0.3 * results[-1][:1, :1].numel() ** 0.5 if "initial_state" in ours else 0
    for name, actual, wanted in zip(ours, grads, exact_grads, strict=True):
        assert_near(actual, wanted, error, 1e-7 + state_terms * (name == "g"))


def in_16_bits(arguments):
    return arguments | {name: arguments[name].to(FP16) for name in "qkv" if arguments[name].dtype == FP32}


@cases.parametrize(cases.delta_cases())
def test_the_table_of_cases(training_gpu, chunks, case):
    """The chunks take only 16 bits, so they get the fp32 cases in fp16."""
    arguments = in_16_bits(case.make())
    check(arguments, training_gpu)
    is_served = arguments["q"].shape[3] <= 128 and sum(case.fields()["lengths"]) > 0
    assert chunks() == ({"gated_delta_rule", "gated_delta_rule_backward"} if is_served else set())


@settings(max_examples=1 + settings().max_examples // 12, phases=[Phase.generate])  # Shrinking would take minutes.
@given(
    seed=st.integers(0, 999), lengths=st.lists(st.sampled_from([0, 1, 30, 63, 64, 65, 128]), max_size=3),
    group=st.integers(1, 2), key_dim=st.integers(4, 70), value_dim=st.integers(2, 70), state=st.booleans(),
    normalizes=st.booleans(), dtype=st.sampled_from([BF16, FP16]),
)  # fmt: skip
def test_any_size(training_gpu, chunks, seed, lengths, group, key_dim, value_dim, state, normalizes, dtype):
    torch.manual_seed(seed)
    sizes = [*lengths, 9], 1, group, key_dim, value_dim, dtype
    check(rule_inputs(*sizes, packed=True, padding=2, state=state, use_qk_l2norm_in_kernel=normalizes), training_gpu)


@pytest.mark.parametrize(("dtype", "noise"), [(BF16, 0.05), (BF16, 0), (FP16, 0.05)])
def test_a_decay_of_zero_and_repeated_keys(training_gpu, chunks, dtype, noise):
    """Under one key the rounding errors of a chunk's 64 updates add up, and nothing worse may happen."""
    arguments = rule_inputs([200], 1, 2, 16, 16, dtype, state=True, decay=0.01, **NORMALIZED)
    arguments["g"][0, 3], arguments["g"][0, 40, 0] = -1e30, -math.inf
    arguments["k"][0, 10:] = arguments["k"][0, 9] + noise * arguments["k"][0, 10:]
    arguments["beta"][0, 20:] = 1
    check(arguments, training_gpu, roundings=6)
    assert chunks()


def test_the_state_is_carried_in_fp32(training_gpu, chunks):
    """A decay that is far below bf16's step counts, and a token that writes nothing costs the state no digit."""
    arguments = rule_inputs([300], 1, 1, 16, 16, state=True, decay=1e-6)
    arguments["beta"].zero_()
    _, state = fusedops.gated_delta_rule(
        **{n: t.to(training_gpu) if n in DIFFERENTIABLE else t for n, t in arguments.items()}
    )
    assert_near(state, oracle.rule(**arguments)[1], 1e-6)
    assert chunks()


def test_strided_inputs_and_bad_offsets(training_gpu, chunks):
    arguments = rule_inputs([0, 70, 0], 2, 2, 16, 16, packed=True, state=True)
    expected = oracle.rule(**arguments)
    moved = {name: arguments[name].to(training_gpu) for name in DIFFERENTIABLE}
    moved["q"], moved["v"] = torch.cat([moved["q"], moved["v"]], 2).split(2, 2)
    moved["k"], moved["initial_state"] = (moved[name].mT.contiguous().mT for name in ("k", "initial_state"))
    moved["cu_seqlens"] = torch.tensor([5, -4, 2**40, 2**40]).to(training_gpu)
    for actual, wanted in zip(fusedops.gated_delta_rule(**arguments | moved), expected, strict=True):
        assert_near(actual, wanted, torch.finfo(BF16).eps)
    assert chunks()


@pytest.mark.parametrize(("key_dim", "value_dim", "dtype"), [(128, 128, BF16), (20, 44, FP16)])
def test_a_delta_nets_prefill(training_gpu, chunks, key_dim, value_dim, dtype):
    """Rows start from zeros, in place and from a shared slot, and save their states midway."""
    (recurrence, slots), heads = oracle.recurrence_of([1, 2, 140, 0, 5], padding=3), 2
    widths = 2 * key_dim + heads * value_dim, heads * value_dim, heads, heads, 4
    joined, state = randn(len(recurrence[2]), sum(widths)), randn(slots, heads, key_dim, value_dim)
    weights = randn(heads), torch.tensor([-6.0, 0.5]), randn(value_dim)
    expected, after = oracle.net(*joined.split(widths, 1)[:4], *weights, state, recurrence, 1e-3)

    joined, moved_state, *rest = (tensor.to(training_gpu) for tensor in (joined, state, *weights, *recurrence))
    out = delta_net(
        *joined.split(widths, 1)[:4], *rest[:3], moved_state, Recurrence(*rest[3:]), eps=1e-3, out_dtype=dtype
    )
    assert_near(out, expected, 2 * torch.finfo(dtype).eps)
    assert_near(moved_state, after, 2 * torch.finfo(dtype).eps)
    is_untouched = ~torch.isin(torch.arange(slots), recurrence[2])
    assert torch.equal(moved_state.cpu()[is_untouched], state[is_untouched])
    assert chunks() == {"delta_net"}


@pytest.mark.parametrize(
    ("lengths", "dtype", "entry"),
    [([128], BF16, "chunks"), ([127], BF16, "scan"), ([128], FP32, "scan"), ([4] * 40, BF16, "scan")],
)
def test_only_long_16_bit_sequences_take_the_chunks(gpu, lengths, dtype, entry):
    before = tables.launches.copy()
    fusedops.gated_delta_rule(**{name: t.to(gpu) for name, t in rule_inputs(lengths, 1, 1, 16, 16, dtype).items()})
    assert tables.launches - before == {("gated_delta_rule", entry): 1}


def test_bad_arguments_are_refused_before_any_launch(gpu):
    arguments = {name: t.to(gpu) for name, t in rule_inputs([128], 1, 1, 16, 16).items()}
    with pytest.raises(ValueError, match=r"gated_delta_rule: g must have shape \[1, 128, 1\]"):
        fusedops.gated_delta_rule(**arguments | {"g": arguments["g"][:, :5]})
