"""The gated delta rule: linear attention whose state decays, and is corrected towards each new value."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.checker import Checker
from fusedops.dtypes import FLOAT_DTYPES, INDEX_DTYPES
from fusedops.gpu import delta_rule as gpu_tables
from fusedops.ops import delta_formula as formula
from fusedops.ops.autograd import with_gradient, without_second_derivative
from fusedops.ops.composition import define_with_table
from fusedops.ops.registry import define

MAX_DELTA_DIM = 256


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """For each token and head: `S = exp(g) S;  S += k (beta (v - Sᵀk))ᵀ;  o = scale Sᵀq`.

    The shapes and defaults are flash-linear-attention's. All six tensors get gradients.

    Args:
        q, k: `[B, T, H, K]`, with `K` up to 256.
        v: `[B, T, HV, V]`, with `V` up to 256. Its head `h` uses head `h // (HV / H)` of `q` and `k`.
        g, beta: `[B, T, HV]`: the logarithm of the decay, which may be -inf, and the strength of the update.
        scale: by default `K ** -0.5`.
        initial_state: `[N, HV, K, V]`, for the `N` sequences; by default zeros.
        use_qk_l2norm_in_kernel: first divide each head of `q` and `k` by `sqrt(sum(x ** 2) + 1e-6)`.
        cu_seqlens: `[N + 1]`, rising from 0, where `B` is 1 and the sequences lie end to end. Later tokens give zeros.

    Returns:
        `o` with the shape and dtype of `v`, and the fp32 final state or None.
    """
    if initial_state is not None and initial_state.dtype in FLOAT_DTYPES:
        initial_state = initial_state.float()
    out, final_state = (_forward_on_gpu if q.is_cuda else _forward)(
        q, k, v, g, beta, initial_state, cu_seqlens, scale, use_qk_l2norm_in_kernel, output_final_state
    )
    return out, final_state if output_final_state else None


class DeltaArguments(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    initial_state: Tensor | None
    cu_seqlens: Tensor | None
    scale: float | None
    normalizes: bool

    @property
    def state_shape(self) -> tuple[int, ...]:
        count = self.q.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1
        return count, self.v.shape[2], self.q.shape[3], self.v.shape[3]

    @property
    def output_scale(self) -> float:
        return self.q.shape[3] ** -0.5 if self.scale is None else self.scale

    def check(self, check: Checker) -> None:
        q, v = self.q, self.v
        check.rank("q", q, 4, "[B, T, H, K]")
        check.rank("v", v, 4, "[B, T, HV, V]")
        check.dtype("q", q.dtype, FLOAT_DTYPES)
        (batch, length, key_heads, key_dim), (heads, value_dim) = q.shape, v.shape[2:]
        check.that(1 <= key_dim <= MAX_DELTA_DIM, "q must have K from 1 to ", MAX_DELTA_DIM, ", got ", key_dim)
        check.that(1 <= value_dim <= MAX_DELTA_DIM, "v must have V from 1 to ", MAX_DELTA_DIM, ", got ", value_dim)
        divides = key_heads > 0 and heads > 0 and heads % key_heads == 0
        check.that(divides, "v must have a positive multiple of the ", key_heads, " heads of q, got ", heads)
        check.tensor("k", self.k, q.shape, "that of q", FLOAT_DTYPES)
        check.tensor("v", v, [batch, length, heads, value_dim], "the batch size and tokens of q", FLOAT_DTYPES)
        for name in ("g", "beta"):
            check.tensor(name, getattr(self, name), [batch, length, heads], "one for each head of v", FLOAT_DTYPES)
        if self.cu_seqlens is not None:
            check.rank("cu_seqlens", self.cu_seqlens, 1, "[N + 1]")
            check.dtype("cu_seqlens", self.cu_seqlens.dtype, INDEX_DTYPES)
            check.that(self.cu_seqlens.shape[0] > 0, "cu_seqlens must have shape [N + 1], got [0]")
            check.that(batch == 1, "q must have a batch size of 1 with cu_seqlens, got ", batch)
        why = "a [K, V] for each sequence and head of v"
        check.tensor("initial_state", self.initial_state, self.state_shape, why, [torch.float32])

    def tokens(self) -> formula.Tokens:
        """In fp32, with the sequences end to end, and q and k as the recurrence takes them."""
        q, k, v, g, beta = (tensor.flatten(0, 1) for tensor in self[:5])
        return formula.prepared(q, k, v, g, beta, self.normalizes)

    def sequences(self, check: Checker) -> list[range]:
        batch, length = self.q.shape[:2]
        if self.cu_seqlens is None:
            return [range(row * length, (row + 1) * length) for row in range(batch)]
        check.starts("cu_seqlens", self.cu_seqlens, length)
        return formula.token_ranges(self.cu_seqlens, length)

    def first_states(self) -> Tensor:
        return (
            self.q.new_zeros(self.state_shape, dtype=torch.float32)
            if self.initial_state is None
            else self.initial_state
        )


def _fake(*args: Any) -> tuple[Tensor, Tensor]:
    given, wants_final_state = DeltaArguments(*args[:-1]), args[-1]
    given.check(Checker("gated_delta_rule"))
    final_state = given.q.new_empty(given.state_shape if wants_final_state else (0,), dtype=torch.float32)
    return given.v.new_empty(given.v.shape), final_state


def _reference(*args: Any) -> tuple[Tensor, Tensor]:
    given, (out, final_state) = DeltaArguments(*args[:-1]), _fake(*args)
    tokens, outputs = given.tokens(), out.zero_().flatten(0, 1)
    for row, (own, state) in enumerate(
        zip(given.sequences(Checker("gated_delta_rule")), given.first_states(), strict=True)
    ):
        for token in own:
            state = formula.step(state, tokens, token)
            outputs[token] = given.output_scale * formula.recall(state, tokens.q[token])
        if args[-1]:
            final_state[row] = state
    return out, final_state


def _backward_fake(*args: Any) -> tuple[Tensor, ...]:
    check, given, (out_grad, final_grad) = Checker("gated_delta_rule_backward"), DeltaArguments(*args[:-2]), args[-2:]
    given.check(check)
    check.tensor("out_grad", out_grad, given.v.shape, "that of v", FLOAT_DTYPES)
    check.tensor("final_grad", final_grad, given.state_shape, "that of the state", [torch.float32])
    initial_grad = given.q.new_empty((0,) if given.initial_state is None else given.state_shape, dtype=torch.float32)
    return *(tensor.new_empty(tensor.shape) for tensor in given[:5]), initial_grad


def _backward_reference(*args: Any) -> tuple[Tensor, ...]:
    given, (out_grad, final_grad), results = DeltaArguments(*args[:-2]), args[-2:], _backward_fake(*args)
    tokens, out_grads = given.tokens(), out_grad.flatten(0, 1).float() * given.output_scale
    grads = formula.Tokens(*map(torch.zeros_like, tokens))
    sequences = given.sequences(Checker("gated_delta_rule_backward"))
    for row, (own, state) in enumerate(zip(sequences, given.first_states(), strict=True)):
        state_grad = torch.zeros_like(state) if final_grad is None else final_grad[row]
        state_grad = formula.backward(state, state_grad, tokens, out_grads, own, grads)
        if given.initial_state is not None:
            results[5][row] = state_grad
    formula.store_gradients(results[:5], grads, given.q, given.k, given.normalizes)
    return results


_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? initial_state, Tensor? cu_seqlens, float? scale,"
    " bool normalizes"
)
_FORWARD = f"gated_delta_rule({_ARGUMENTS}, bool wants_final_state) -> (Tensor, Tensor)"
_BACKWARD = (
    f"gated_delta_rule_backward({_ARGUMENTS}, Tensor out_grad, Tensor? final_grad) -> ({', '.join(['Tensor'] * 6)})"
)
_forward = define(_FORWARD, _fake, _reference)
_backward_op = define(_BACKWARD, _backward_fake, _backward_reference)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    """Only the inputs. The backward pass finds one state for each chunk again, and frees them when it is done."""
    ctx.save_for_backward(*inputs[:7])
    ctx.scale, ctx.normalizes, ctx.has_final_state = inputs[7:]


def _backward(ctx: Any, out_grad: Tensor, final_grad: Tensor) -> tuple[Tensor | None, ...]:
    given = DeltaArguments._make((*ctx.saved_tensors, ctx.scale, ctx.normalizes))
    op = _backward_on_gpu if out_grad.is_cuda else _backward_op
    *grads, initial_grad = op(*given, out_grad, final_grad if ctx.has_final_state else None)
    return *grads, None if given.initial_state is None else initial_grad, None, None, None, None


_forward = with_gradient(_forward, _backward, _save)
_backward_op = without_second_derivative(_backward_op, of="gated_delta_rule")
_forward_on_gpu = with_gradient(define_with_table(_FORWARD, gpu_tables.forward), _backward, _save)
_backward_on_gpu = without_second_derivative(define_with_table(_BACKWARD, gpu_tables.backward), of="gated_delta_rule")
