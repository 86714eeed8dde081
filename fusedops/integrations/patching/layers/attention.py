"""Attention layers: transformers' own forward pass, with our RoPE and our attention function.

The config still names transformers' function, since masks, trainers and `generate_batch` go by that name. Ours wraps
it, and hands it every call that our kernels cannot serve as well. Each takes `[B, H, S, D]` and gives `[B, S, H, D]`.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fusedops.integrations.patching import speed
from fusedops.integrations.patching.layers import rope
from fusedops.integrations.patching.layers.mask_structure import structure_of
from fusedops.integrations.patching.layers.packed_samples import Samples, is_continuous_batch, samples_in
from fusedops.integrations.patching.overriding import Override, globals_named_by, override, stock_class, with_globals
from fusedops.integrations.patching.probing import Finding
from fusedops.ops import autocast
from fusedops.ops.attention import MAX_HEAD_DIM, flash_decode_attention
from fusedops.ops.flash_attention import beats_sdpa, flash_attention
from fusedops.ops.varlen_attention import flash_varlen_attention

_INTERFACE, _ROPE = "ALL_ATTENTION_FUNCTIONS", "apply_rotary_pos_emb"
_Result = tuple[Tensor, Tensor | None]


class Attention(Override):
    @classmethod
    def members_for(cls, stock: Any) -> dict[str, Any]:
        used = globals_named_by(stock.forward)
        replacements: dict[str, Any] = {_INTERFACE: _Interface(used[_INTERFACE])} if _INTERFACE in used else {}
        if _ROPE in used:
            replacements[_ROPE] = functools.partial(rope.apply_rope, used[_ROPE])
        return {"forward": with_globals(stock.forward, replacements)}


class _Interface:
    """Stands in for transformers' table of attention functions."""

    def __init__(self, table: Any) -> None:
        self.table = table

    def get_interface(self, name: str, default: Callable[..., _Result]) -> Callable[..., _Result]:
        return _around(name, self.table.get_interface(name, default))

    def __getitem__(self, name: str) -> Callable[..., _Result]:
        return _around(name, self.table[name])

    def __contains__(self, name: str) -> bool:
        return name in self.table

    def __getattr__(self, name: str) -> Any:
        return getattr(self.table, name)


def _around(name: str | None, stock: Callable[..., _Result]) -> Callable[..., _Result]:
    """Any other function, such as FlashAttention's, has masks of its own kind, and reads the samples' bounds itself."""
    return functools.partial(_attend, stock, name == "sdpa") if name in ("sdpa", "eager", None) else stock


def _attend(
    stock: Callable[..., _Result], is_sdpa: bool, module: Any, query: Tensor, key: Tensor, value: Tensor,
    attention_mask: Any = None, *more: Any, **options: Any,
) -> _Result:  # fmt: skip
    mask, is_causal = attention_mask, _is_causal(module, options)
    samples = samples_in(options, len(query), query.shape[-2])
    may_be_ours = not more and (is_sdpa or _has_sinks_only(module, options))
    if may_be_ours and is_causal and query.is_cuda and (is_sdpa or mask is not None):
        q, k, v = _autocast(query, key, value)
        if (result := _attend_by_structure(q, k, v, mask, samples, options)) is not None:
            return result, None
    if samples is not None and (is_causal or query.shape[2] == key.shape[2]):
        if mask is None:  # A static cache's later keys are still empty.
            key, value = key[:, :, : query.shape[2]], value[:, :, : query.shape[2]]
        mask = samples.narrow(mask, is_causal and is_sdpa).to(query.device)
        mask = mask if is_sdpa or mask.dtype != torch.bool else _additive(mask, query.dtype)
    if may_be_ours:
        q, k, v = _autocast(query, key, value)
        if _is_plain(q, k, v, options):
            serve = _attend_to_requests if is_continuous_batch(options) else _attend_with_kernels
            if (result := serve(q, k, v, mask, is_sdpa, is_causal, options)) is not None:
                return result, None
    return stock(module, query, key, value, mask, *more, **options)


def _attend_by_structure(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, samples: Samples | None, options: dict[str, Any]
) -> Tensor | None:
    """For causal attention on a GPU. Gives None where PyTorch's attention must serve, or is as fast."""
    sinks, window, tokens = options.get("s_aux"), options.get("sliding_window"), q.shape[2]
    if not _is_plain(q, k, v, options) or k.shape[2] != tokens or is_continuous_batch(options):
        return None
    if mask is None:
        is_known = samples is not None
    else:
        is_known = isinstance(mask, Tensor) and mask.shape[1:] == (1, tokens, tokens) and mask.device == q.device
    if not is_known or (samples is not None and samples.is_first.device != q.device):
        return None
    if not speed.beats_masked_attention(q, window, is_packed=samples is not None, has_sinks=sinks is not None):
        return None
    structure = structure_of(mask, samples, window)
    if structure is None or (structure.mask is not None and q.shape[3] == MAX_HEAD_DIM):
        return None
    return structure.attend(q, k, v, scale=options.get("scaling"), sinks=sinks)


def _attend_with_kernels(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_sdpa: bool, is_causal: bool, options: dict[str, Any]
) -> Tensor | None:
    """Gives None where PyTorch's attention must serve, or is as fast."""
    scale, sinks, queries = options.get("scaling"), options.get("s_aux"), q.shape[2]
    trains = speed.records_gradients(q, k, v, *[] if sinks is None else [sinks])
    if not is_sdpa and mask is not None:
        mask = _boolean(mask) if q.is_cpu and not torch.compiler.is_compiling() else mask
    if mask is not None and not (mask.dtype == torch.bool and mask.shape[1::2] == (1, k.shape[2])):
        return None
    if queries == 1 and not trains and k.stride(3) == v.stride(3) == 1 and (q.is_cpu or q.is_cuda):
        rows = None if mask is None else mask[:, 0, 0].expand(len(q), -1)
        sinks = None if sinks is None else sinks.float()
        return flash_decode_attention(q[:, :, 0], k, v, mask=rows, scale=scale, sinks=sinks)[:, None]
    causal = is_sdpa and is_causal and queries > 1 and mask is None
    if not (beats_sdpa(q, is_causal, trains) if is_sdpa else q.is_cpu) or (causal and k.shape[2] < queries):
        return None
    if causal:  # A static cache's later keys are still empty.
        k, v = k[:, :, :queries], v[:, :, :queries]
    return flash_attention(q, k, v, causal=causal, mask=mask, scale=scale, sinks=sinks).transpose(1, 2).contiguous()


def _attend_to_requests(
    q: Tensor, k: Tensor, v: Tensor, _: Tensor | None, is_sdpa: bool, is_causal: bool, options: dict[str, Any]
) -> Tensor | None:
    """The requests lie end to end in one row. Each key counts as a page of its own, so that nothing is copied."""
    key_starts = options["cu_seq_lens_k"]
    if not (is_sdpa and isinstance(key_starts, Tensor) and (q.is_cpu or q.is_cuda)):
        return None
    most_keys = int(key_starts.diff().max())
    return flash_varlen_attention(
        q[0].transpose(0, 1),
        k[0].transpose(0, 1)[:, :, None],
        v[0].transpose(0, 1)[:, :, None],
        options["cu_seq_lens_q"],
        key_starts.diff(),
        block_table=key_starts[:-1, None] + torch.arange(most_keys, device=q.device),
        window=options.get("sliding_window"),
        scale=options.get("scaling"),
        max_keys=most_keys,
    )[None]


def _autocast(*tensors: Tensor) -> list[Tensor]:
    dtype = autocast.dtype_for(tensors[0])
    return [tensor if dtype is None else autocast.cast(tensor, dtype) for tensor in tensors]


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, torch.finfo(dtype).min)


def _boolean(mask: Tensor) -> Tensor:
    """Leaves as it is an additive mask that does more than hide keys."""
    visible = mask == 0
    return visible if mask.is_floating_point() and (visible | (mask <= torch.finfo(mask.dtype).min)).all() else mask


def _is_causal(module: torch.nn.Module, options: dict[str, Any]) -> bool:
    given = options.get("is_causal")
    return bool(getattr(module, "is_causal", True) if given is None else given)


def _has_sinks_only(module: Any, options: dict[str, Any]) -> bool:
    """Whether attention is eager because SDPA has no sinks, and not because the caller wants its weights."""
    wants_weights = options.get("output_attentions") or getattr(module.config, "output_attentions", False)
    return options.get("s_aux") is not None and not wants_weights


def _is_plain(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> bool:
    if options.get("dropout") or options.get("softcap") is not None or options.get("position_bias") is not None:
        return False
    if not (speed.are_plain(q, k, v) and q.dim() == 4 and q.dtype == k.dtype == v.dtype):
        return False
    return k.shape == v.shape and len(q) == len(k) and 0 < q.shape[3] <= MAX_HEAD_DIM


def convert(module: Any) -> Iterator[Finding]:
    used = globals_named_by(stock_class(module).forward)
    if _INTERFACE in used or _ROPE in used:
        override(module, Attention)
    if _ROPE in used:
        yield Finding("RoPE", "rope_repeat", functools.partial(rope.why_left, used[_ROPE]))
    if _INTERFACE in used:
        yield Finding("attention", "flash_attention", _why_left)
    elif type(module).__name__.endswith("Attention") and any(hasattr(each, "weight") for each in module.children()):
        yield Finding("attention", "flash_attention", "it does not go through transformers' attention interface")


def _why_left(module: Any) -> str | None:
    constants = inspect.unwrap(type(module).forward).__code__.co_consts
    keywords = {word for each in constants for word in (each if isinstance(each, tuple) else [each])}
    name = getattr(getattr(module, "config", None), "_attn_implementation", None)
    if "position_bias" in keywords:
        return "it adds a position bias"
    if getattr(module, "v_head_dim", None) != getattr(module, "qk_head_dim", getattr(module, "v_head_dim", None)):
        return "its keys and values differ in width"
    if name == "eager" and "s_aux" in keywords:
        return speed.why_slower(lambda like: like.is_cpu or speed.has_flash_kernel(like, has_sinks=True), module)
    if name != "sdpa":
        return f"it is set to {name!r}, and only 'sdpa' is replaced"
    if module.training and any(getattr(module, each, 0) for each in ("attention_dropout", "attn_pdrop")):
        return "it has dropout"
    is_causal = _is_causal(module, {})
    reason = speed.why_slower(lambda like: beats_sdpa(like, is_causal, module.training), module)
    if reason and is_causal and speed.has_flash_kernel(speed.example_input(module), has_sinks=False):
        return "SDPA is as fast on a GPU; ours takes only long rows that have packed samples or a sliding window"
    return reason
