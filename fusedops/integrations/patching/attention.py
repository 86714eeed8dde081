"""The attention functions of a patched model. Each takes `[B, H, S, D]` and returns `[B, S, H, D]`."""

from typing import Any

import torch
from torch import Tensor

from fusedops.dtypes import FLOAT_DTYPES
from fusedops.integrations.patching.packed_samples import sample_bounds, within_samples
from fusedops.ops import autocast
from fusedops.ops.attention import MAX_HEAD_DIM, flash_decode_attention
from fusedops.ops.flash_attention import beats_sdpa, flash_attention
from fusedops.ops.varlen_attention import flash_varlen_attention


def swap(user: str, model: Any, *, keeps_samples_apart: bool) -> None:
    """Names one of the two functions in the config of the module `user`."""
    from transformers import AttentionInterface, AttentionMaskInterface

    # With "flash" in the name, `generate_batch` accepts it, and gives it the requests' bounds instead of a dense mask.
    # But a model whose code is not known may take such a name as a reason to prepare its inputs in another way.
    name, function = ("fusedops_flash", _within_samples) if keeps_samples_apart else ("fusedops", _like_sdpa)
    AttentionInterface.register(name, function)
    AttentionMaskInterface.register(name, AttentionMaskInterface()["sdpa"])
    # The public setters would rename every config inside this one, or look for the name on the hub.
    model.get_submodule(user).config._attn_implementation_internal = name


def _like_sdpa(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Gives what transformers' SDPA function does, and hands it every call that our kernels cannot serve as well."""
    from transformers import AttentionInterface

    (q, k, v), mask, scale = _autocast(query, key, value), attention_mask, options.get("scaling")
    trains, queries = _trains(q, k, v), q.shape[2]
    if _is_plain(q, k, v, mask, options):
        if queries == 1 and not trains and k.stride(3) == v.stride(3) == 1:
            rows = None if mask is None else mask[:, 0, 0].expand(len(q), -1)
            return flash_decode_attention(q[:, :, 0], k, v, mask=rows, scale=scale)[:, None], None
        causal = queries > 1 and mask is None and _is_causal(module, options)
        if beats_sdpa(q, _is_causal(module, options), trains) and (k.shape[2] >= queries or not causal):
            if causal:  # A static cache's later keys are still empty.
                k, v = k[:, :, :queries], v[:, :, :queries]
            return flash_attention(q, k, v, causal=causal, mask=mask, scale=scale).transpose(1, 2).contiguous(), None
    return AttentionInterface()["sdpa"](module, q, k, v, mask, **options)


def _within_samples(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Keeps apart the requests or the samples that lie end to end in one row."""
    (q, k, v), mask, is_causal = _autocast(query, key, value), attention_mask, _is_causal(module, options)
    is_inference = not (_trains(q, k, v) or options.get("dropout"))
    if is_inference and is_causal and mask is None and options.get("cu_seq_lens_k") is not None and len(q) == 1:
        return _attend_to_packed_requests(q[0], k[0], v[0], options)[None], None
    if (bounds := sample_bounds(options, len(q), q.shape[2])) is not None:
        mask = within_samples(mask, bounds, is_causal)
    return _like_sdpa(module, q, k, v, mask, **options)


def _autocast(*tensors: Tensor) -> list[Tensor]:
    dtype = autocast.dtype_for(tensors[0])
    return [tensor if dtype is None else tensor.to(dtype) for tensor in tensors]


def _trains(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _is_causal(module: torch.nn.Module, options: dict[str, Any]) -> bool:
    given = options.get("is_causal")
    return bool(getattr(module, "is_causal", True) if given is None else given)


def _is_plain(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: dict[str, Any]) -> bool:
    if options.get("dropout") or options.get("softcap") is not None or options.get("position_bias") is not None:
        return False
    if not (q.dim() == 4 and k.shape == v.shape and len(q) == len(k) and 0 < q.shape[3] <= MAX_HEAD_DIM):
        return False
    shares_mask = mask is None or (
        mask.dtype == torch.bool and mask.dim() == 4 and mask.shape[1] == 1 and mask.shape[3] == k.shape[2]
    )
    return shares_mask and q.dtype in FLOAT_DTYPES and q.dtype == k.dtype == v.dtype


def _attend_to_packed_requests(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
    """The requests lie end to end in `[H, T, D]`. Each key counts as a page of its own, so that nothing is copied."""
    key_starts = options["cu_seq_lens_k"]
    most_keys = int(options.get("max_length_k") or key_starts.diff().max())
    return flash_varlen_attention(
        q.transpose(0, 1),
        k.transpose(0, 1)[:, :, None],
        v.transpose(0, 1)[:, :, None],
        options["cu_seq_lens_q"],
        key_starts.diff(),
        block_table=key_starts[:-1, None] + torch.arange(most_keys, device=q.device),
        window=options.get("sliding_window"),
        scale=options.get("scaling"),
        max_keys=most_keys,
    )
