"""The tables of `gated_delta_rule`, of its gradient and of a delta net's prefill. Each takes its op's arguments."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from fusedops.gpu import triton
from fusedops.gpu.table import Entry, Table, always

# The chunks round to 16 bits for the tensor cores, so fp32 stays with the scan.
_DTYPES = (torch.bfloat16, torch.float16)
_MOST_KEY_DIM = 128  # Wider tiles of keys do not fit AMD's shared memory.
# The scan takes about a microsecond a token, and the chunks take four launches. Each sequence also costs a whole chunk,
# however short it is.
_LEAST_TOKENS, _LEAST_MEAN_LENGTH = 128, 8


def _is_long(tokens: int, sequences: int) -> bool:
    return tokens >= max(_LEAST_TOKENS, _LEAST_MEAN_LENGTH * sequences)


def has_chunks(dtype: torch.dtype, key_dim: int) -> bool:
    """A compiler can trace this."""
    return dtype in _DTYPES and key_dim <= _MOST_KEY_DIM and triton.IS_INSTALLED


def _accepts_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *args: Any) -> bool:
    cu_seqlens = args[1]
    has_tokens = q.numel() > 0 and (cu_seqlens is None or len(cu_seqlens) > 1)
    fits = q.dtype == k.dtype == v.dtype and has_chunks(v.dtype, q.shape[3])
    return has_tokens and fits and triton.is_available()


def _rule_pays(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *args: Any) -> bool:
    cu_seqlens = args[1]
    return _is_long(q.shape[0] * q.shape[1], len(q) if cu_seqlens is None else len(cu_seqlens) - 1)


def _accepts_net(state: Tensor, qkv: Tensor, *args: Any) -> bool:
    *_, q_starts, reads, _, _, out_dtype = args
    has_tokens = q_starts is not None and len(qkv) > 0 and len(reads) > 0
    fits = state.is_contiguous() and has_chunks(out_dtype, state.shape[2])
    return has_tokens and fits and triton.is_available()


def _net_pays(state: Tensor, qkv: Tensor, *args: Any) -> bool:
    *_, reads, _, _, _ = args
    return _is_long(len(qkv), len(reads))


def _in_chunks(launcher: str, *args: Any) -> Any:
    with torch.cuda.device(args[0].device):
        return getattr(importlib.import_module("fusedops.gpu.triton.delta_rule"), launcher)(*args)


def _table(op: str, launcher: str, accepts: Any, pays: Any) -> Table:
    return Table(
        op,
        Entry("chunks", accepts, functools.partial(_in_chunks, launcher), pays),
        Entry("scan", always, lambda *args: getattr(torch.ops.fusedops, op)(*args)),
    )


forward = _table("gated_delta_rule", "forward", _accepts_rule, _rule_pays)
backward = _table("gated_delta_rule_backward", "backward", _accepts_rule, _rule_pays)
prefill = _table("delta_net", "prefill", _accepts_net, _net_pays)
