"""Everything between the QKV projection and attention, as one op."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.checker import Checker
from fusedops.dtypes import FLOAT_DTYPES, FP8, INDEX_DTYPES
from fusedops.ops.autograd import refuse_gradients
from fusedops.ops.fp8 import to_fp8
from fusedops.ops.in_place import is_view_under_compile, mark_written
from fusedops.ops.kv_cache import CacheArguments, scale_argument
from fusedops.ops.norm import normalized
from fusedops.ops.registry import define
from fusedops.ops.rotary import check_rotary, rotated


def qk_norm_rope_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    positions: Tensor | None = None,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    rotary_dim: int | None = None,
    interleaved: bool = False,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Normalises and rotates each head of `q` and `k`, stores `k` and `v` in the cache, and returns `q`.

    Args:
        q: `[T, Hq, D]`.
        k, v: `[T, Hkv, D]`. None of the three is modified.
        cos, sin, rotary_dim, interleaved: as in `rope_repeat`, with tables of shape `[P, W]`.
        k_cache, v_cache: `[pages, Hkv, page_size, D]`, in any float dtype or e4m3fn. A dense cache is one page
            per row.
        slots: `[T]`. Token `t` goes to `slots[t] = page * page_size + offset`; a negative slot is skipped.
        positions: `[T]`, the row of the tables for each token; by default `t`.
        q_weight, k_weight: `[D]`. A head is RMS-normalised, with `eps`, only where its weight is given.
        k_scale, v_scale: what values are divided by on their way into an e4m3fn cache.
        out_dtype: by default that of the cache, or bf16 for e4m3fn.
    """
    k_scale, v_scale = scale_argument(k_scale, k_cache), scale_argument(v_scale, v_cache)
    refuse_gradients(_NAME, q, k, v, cos, sin, k_cache, v_cache, q_weight, k_weight, k_scale, v_scale)
    if out_dtype is None:
        out_dtype = torch.bfloat16 if k_cache.dtype == FP8 else k_cache.dtype
    q_out = torch.empty_like(q, dtype=out_dtype, memory_format=torch.contiguous_format)
    if is_view_under_compile(k_cache) or is_view_under_compile(v_cache):
        raise ValueError(f"{_NAME}: under torch.compile, k_cache and v_cache must be whole tensors, got a view")
    _write(
        q_out, k_cache, v_cache, k_scale, v_scale,
        q, k, v, cos, sin, slots, positions, q_weight, k_weight, eps, rotary_dim, interleaved,
    )  # fmt: skip
    mark_written(k_cache, v_cache)
    return q_out


_NAME = "qk_norm_rope_cache"


class _Tokens(NamedTuple):
    """The arguments that follow the cache in the schema."""

    q: Tensor
    k: Tensor
    v: Tensor
    cos: Tensor
    sin: Tensor
    slots: Tensor
    positions: Tensor | None
    q_weight: Tensor | None
    k_weight: Tensor | None
    eps: float
    rotary_dim: int | None
    interleaved: bool


def _fake(q_out: Tensor, *args: Any) -> None:
    check, cache, new = Checker(_NAME), CacheArguments(*args[:4]), _Tokens(*args[4:])
    check.rank("q", new.q, 3, "[T, Hq, D]")
    dtype = check.dtype("q", new.q.dtype, FLOAT_DTYPES)
    tokens, _, head_dim = new.q.shape
    cache.check(check, head_dim, (*FLOAT_DTYPES, FP8))
    check.tensor("k", new.k, [tokens, cache.k.shape[1], head_dim], "the tokens of q, the heads of the cache", [dtype])
    check.tensor("v", new.v, new.k.shape, "that of k", [dtype])
    check_rotary(check, new.q, new.cos, new.sin, 1, new.rotary_dim)
    if new.positions is None:
        check.that(
            new.cos.shape[-2] >= tokens, "cos must have a row for each of the ", tokens, " tokens, got ", new.cos
        )
    check.tensor("slots", new.slots, [tokens], "the tokens of q", INDEX_DTYPES)
    check.tensor("positions", new.positions, [tokens], "the tokens of q", INDEX_DTYPES)
    check.tensor("q_weight", new.q_weight, [head_dim], "the features of a head", FLOAT_DTYPES)
    check.tensor("k_weight", new.k_weight, [head_dim], "the features of a head", FLOAT_DTYPES)
    check.that(new.eps >= 0, "eps must be at least 0, got ", new.eps)
    check.dtype("out_dtype", q_out.dtype, FLOAT_DTYPES)


def _check_memory(q_out: Tensor, *args: Any) -> None:
    check, cache, new = Checker(_NAME), CacheArguments(*args[:4]), _Tokens(*args[4:])
    for name, stored in (("k_cache", cache.k), ("v_cache", cache.v)):
        check.writable(name, stored)
        for other, tensor in (new._asdict() | {"k_scale": args[2], "v_scale": args[3]}).items():
            if isinstance(tensor, Tensor):
                check.apart(name, stored, other, tensor)
    check.apart("k_cache", cache.k, "v_cache", cache.v)


def _reference(q_out: Tensor, *args: Any) -> None:
    check, cache, new = Checker(_NAME), CacheArguments(*args[:4]), _Tokens(*args[4:])
    pages, _, page_size, _ = cache.k.shape
    table_rows = new.cos.shape[-2]
    check.indices("slots", new.slots, None, pages * page_size - 1)
    check.indices("positions", new.positions, 0, table_rows - 1)

    rows = slice(len(new.q)) if new.positions is None else new.positions.clamp(0, table_rows - 1)
    cos, sin = (table.flatten(0, -2)[rows, None] for table in (new.cos, new.sin))

    def prepared(heads: Tensor, weight: Tensor | None) -> Tensor:
        heads = heads if weight is None else normalized(heads, weight, new.eps)
        return rotated(heads, cos, sin, new.rotary_dim, new.interleaved)

    q_out.copy_(prepared(new.q, new.q_weight))
    written = (new.slots >= 0) & (new.slots.long() < pages * page_size)
    slots = new.slots[written]
    for stored, heads, scale in (
        (cache.k, prepared(new.k, new.k_weight), cache.k_scale),
        (cache.v, new.v.float(), cache.v_scale),
    ):
        heads = heads[written] if scale is None else heads[written] / scale.reshape(())
        stored[slots // page_size, :, slots % page_size] = (
            to_fp8(heads) if stored.dtype == FP8 else heads.to(stored.dtype)
        )


# A writing op cannot also return a tensor under torch.compile, so the wrapper allocates q_out.
_write = define(
    f"{_NAME}(Tensor(a!) q_out, Tensor(b!) k_cache, Tensor(c!) v_cache, Tensor? k_scale, Tensor? v_scale,"
    " Tensor q, Tensor k, Tensor v, Tensor cos, Tensor sin, Tensor slots, Tensor? positions, Tensor? q_weight,"
    " Tensor? k_weight, float eps, SymInt? rotary_dim, bool interleaved) -> ()",
    _fake,
    _reference,
    _check_memory,
)
