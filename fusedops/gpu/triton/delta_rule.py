"""Launches the delta rule's kernels, for `gated_delta_rule`, its gradient and a delta net's prefill.

Each launcher takes the arguments of its op, and returns that op's results.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.gpu.triton import delta_backward, delta_forward
from fusedops.gpu.triton.chunks import CHUNK
from fusedops.sizes import ceil_div

_CHUNK: int = CHUNK.value
_STATE_COLUMNS = 32  # Narrow blocks of the state give more SMs a part in the kernels that go through a sequence.


def _block(size: int, most: int = 256) -> int:
    """A tile's side is a power of two, and a matmul needs at least 16."""
    return min(max(1 << (size - 1).bit_length(), 16), most)


def _rows(x: Tensor) -> Tensor:
    """Returns `[T, ...]` in which each token's elements are dense. A slice of a joined projection is not copied."""
    return x if x[:1].is_contiguous() else x.contiguous()


class _Layout(NamedTuple):
    """Where the sequences lie, and the sizes of their heads."""

    starts: Tensor
    tokens: int
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int

    @property
    def sequences(self) -> int:
        return len(self.starts) - 1

    @property
    def chunks(self) -> int:
        return self.tokens // _CHUNK + self.sequences

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        """Adds those of the layout's fields that the kernel names."""
        known = {"starts": self.starts, "sequences": self.sequences, "tokens": self.tokens}
        known |= {"KEY_HEADS": self.key_heads, "HEADS": self.heads, "K": self.key_dim, "V": self.value_dim}
        kernel[grid](*args, **{name: known[name] for name in kernel.arg_names if name in known}, **options)

    def launch_on_state_columns(self, kernel: Any, count: int, *args: Any, **options: Any) -> None:
        width = _block(self.value_dim, _STATE_COLUMNS)
        grid = count, self.heads, ceil_div(self.value_dim, width)
        self.launch(kernel, grid, *args, BLOCK_K=_block(self.key_dim), BLOCK_V=width, **options)

    def empty(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return self.starts.new_empty(shape, dtype=dtype)

    def per_token(self, dtype: torch.dtype, width: int) -> Tensor:
        return self.empty(dtype, self.tokens, self.heads, width)

    def per_chunk(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return self.empty(dtype, self.chunks, self.heads, *shape)

    def per_sequence(self, *, is_wanted: bool) -> Tensor:
        """Returns a state for each sequence, or else the empty tensor that an op returns in their place."""
        shape = (self.sequences, self.heads, self.key_dim, self.value_dim) if is_wanted else (0,)
        return self.empty(torch.float32, *shape)


class _Solved(NamedTuple):
    """What `prepare_keys` and `solve_chunks` store."""

    queries: Tensor
    keys: Tensor
    log_decays: Tensor
    betas: Tensor
    inverses: Tensor
    scores: Tensor


def _solve(
    layout: _Layout, q: Tensor, k: Tensor, g: Tensor, beta: Tensor, scale: float, normalizes: bool, dtype: torch.dtype,
    a_log: Tensor | None = None, dt_bias: Tensor | None = None,
) -> _Solved:  # fmt: skip
    queries, keys = q, k
    if normalizes or not all(x.is_contiguous() and x.dtype == dtype for x in (q, k)):
        queries, keys = layout.empty(dtype, *q.shape), layout.empty(dtype, *k.shape)
        layout.launch(
            delta_forward.prepare_keys, (layout.chunks, layout.key_heads), q, k, q.stride(0), k.stride(0), queries,
            keys, BLOCK_K=_block(layout.key_dim), NORMALIZES=normalizes,
        )  # fmt: skip
    gates = layout.per_chunk(torch.float32, _CHUNK), layout.per_chunk(torch.float32, _CHUNK)
    solved = _Solved(queries, keys, *gates, layout.per_token(torch.float32, _CHUNK), layout.per_token(dtype, _CHUNK))
    layout.launch(
        delta_forward.solve_chunks, (layout.chunks, layout.heads), queries, keys, g, beta, g.stride(0), beta.stride(0),
        a_log, dt_bias, *solved[2:], scale, BLOCK_K=_block(layout.key_dim, 64), num_stages=1,
    )  # fmt: skip
    return solved


def _carry(
    layout: _Layout, solved: _Solved, v: Tensor, states_dtype: torch.dtype, initial: Tensor | None,
    reads: Tensor | None = None, final: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Returns the state at the start of each chunk, and each token's update."""
    states = layout.per_chunk(states_dtype, layout.key_dim, layout.value_dim)
    updates = layout.per_token(solved.keys.dtype, layout.value_dim)
    slots, stride = (0, 0) if initial is None else (len(initial), initial.stride(0))
    layout.launch_on_state_columns(
        delta_forward.carry_state, layout.sequences, solved.keys, v, v.stride(0), solved.log_decays, solved.betas,
        solved.inverses, initial, stride, reads, slots, states, updates, final, num_stages=2,
    )  # fmt: skip
    return states, updates


def _write_outputs(
    layout: _Layout, solved: _Solved, states: Tensor, updates: Tensor, out: Tensor, scale: float,
    z: Tensor | None = None, norm_weight: Tensor | None = None, eps: float = 0.0,
) -> None:  # fmt: skip
    width = _block(layout.value_dim, 128 if z is None else 256)
    layout.launch(
        delta_forward.write_outputs, (layout.chunks, layout.heads, ceil_div(layout.value_dim, width)), solved.queries,
        solved.log_decays, solved.scores, states, updates, out, scale, z, 0 if z is None else z.stride(0), norm_weight,
        eps, BLOCK_K=_block(layout.key_dim, 32), BLOCK_V=width, num_warps=4 if z is None else 8, num_stages=2,
    )  # fmt: skip


def _end_to_end(inputs: Sequence[Tensor], cu_seqlens: Tensor | None) -> tuple[_Layout, list[Tensor]]:
    """Takes q, k, v, g and beta as `[B, T, ...]`, and returns them as `[B T, ...]`."""
    (batch, length, key_heads, key_dim), (heads, value_dim) = inputs[0].shape, inputs[2].shape[2:]
    if cu_seqlens is None:
        cu_seqlens = torch.arange(0, (batch + 1) * length, length, dtype=torch.int32, device=inputs[0].device)
    layout = _Layout(cu_seqlens.contiguous(), batch * length, key_heads, heads, key_dim, value_dim)
    return layout, [_rows(x.flatten(0, 1)) for x in inputs]


def _result_like(x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """No chunk has the tokens past the last sequence, and their results are zeros."""
    return x.new_empty(x.shape) if cu_seqlens is None else x.new_zeros(x.shape)


def forward(*args: Any) -> tuple[Tensor, Tensor]:
    *inputs, initial, cu_seqlens, scale, normalizes, wants_final_state = args
    layout, (q, k, v, g, beta) = _end_to_end(inputs, cu_seqlens)
    scale = layout.key_dim**-0.5 if scale is None else scale
    solved = _solve(layout, q, k, g, beta, scale, normalizes, v.dtype)
    initial = None if initial is None else initial.contiguous()
    out, final = _result_like(inputs[2], cu_seqlens), layout.per_sequence(is_wanted=wants_final_state)
    states, updates = _carry(layout, solved, v, v.dtype, initial, final=final if wants_final_state else None)
    _write_outputs(layout, solved, states, updates, out, scale)
    return out, final


def backward(*args: Any) -> tuple[Tensor, ...]:
    *inputs, initial, cu_seqlens, scale, normalizes, out_grad, final_grad = args
    layout, (q, k, v, g, beta) = _end_to_end(inputs, cu_seqlens)
    scale = layout.key_dim**-0.5 if scale is None else scale
    solved = _solve(layout, q, k, g, beta, scale, normalizes, v.dtype)
    states, updates = _carry(layout, solved, v, v.dtype, None if initial is None else initial.contiguous())
    q_grad, k_grad, v_grad, g_grad, beta_grad = (_result_like(x, cu_seqlens) for x in inputs)
    initial_grad = layout.per_sequence(is_wanted=initial is not None)

    out_grad, state_grads, error_grads = out_grad.to(v.dtype).contiguous(), *map(torch.empty_like, (states, updates))
    layout.launch_on_state_columns(
        delta_backward.carry_state_grad, layout.sequences, *solved, out_grad,
        None if final_grad is None else final_grad.contiguous(), state_grads, error_grads, v_grad,
        None if initial is None else initial_grad, scale, num_stages=2,
    )  # fmt: skip

    grid = layout.chunks, layout.heads
    blocks = {"BLOCK_K": _block(layout.key_dim, 32), "BLOCK_V": _block(layout.value_dim, 32)}
    pair_grads = [torch.empty_like(x) for x in (solved.scores, solved.scores, solved.log_decays, solved.betas)]
    layout.launch(
        delta_backward.differentiate_pairs, grid, solved.keys, v, v.stride(0), solved.log_decays, solved.betas,
        solved.scores, updates, out_grad, error_grads, *pair_grads, scale, **blocks, num_stages=2,
    )  # fmt: skip
    by_head = [layout.per_token(torch.float32, layout.key_dim) for _ in range(2)]
    layout.launch(
        delta_backward.differentiate_keys, grid, solved.queries, solved.keys, g, g.stride(0), solved.log_decays,
        solved.betas, states, state_grads, updates, out_grad, error_grads, *pair_grads, *by_head, g_grad, beta_grad,
        scale, **blocks, num_warps=8, num_stages=2,
    )  # fmt: skip
    for x, grads, x_grad in zip((q, k), by_head, (q_grad, k_grad), strict=True):
        layout.launch(
            delta_backward.finish_key_grad, (layout.chunks, layout.key_heads), x, x.stride(0), grads, x_grad,
            BLOCK_K=_block(layout.key_dim), NORMALIZES=normalizes, num_warps=8, num_stages=1,
        )  # fmt: skip
    return q_grad, k_grad, v_grad, g_grad, beta_grad, initial_grad


def prefill(pool: Tensor, *args: Any) -> Tensor:
    """The op `delta_net`. Its fp32 queries and keys are rounded to the result's dtype, once they are normalised."""
    *tensors, eps, dtype = args
    (qkv, z, a, b), (_, heads, key_dim, value_dim) = map(_rows, tensors[:4]), pool.shape
    a_log, dt_bias, norm_weight, q_starts, reads, writes = (x.contiguous() for x in tensors[4:])
    key_heads, scale = (qkv.shape[1] - heads * value_dim) // (2 * key_dim), key_dim**-0.5
    layout = _Layout(q_starts, len(qkv), key_heads, heads, key_dim, value_dim)
    q, k, v = qkv.split([key_heads * key_dim, key_heads * key_dim, heads * value_dim], 1)
    solved = _solve(layout, q, k, a, b, scale, True, dtype, a_log, dt_bias)
    states, updates = _carry(layout, solved, v, torch.float32, pool, reads)
    out = z.new_zeros(z.shape, dtype=dtype)
    _write_outputs(layout, solved, states, updates, out, scale, z, norm_weight, eps)
    layout.launch_on_state_columns(
        delta_forward.save_states, layout.chunks, solved.keys, solved.log_decays, states, updates, writes, pool,
        pool.stride(0), len(pool), num_stages=1,
    )  # fmt: skip
    return out
