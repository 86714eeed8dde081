"""The attention function of a patched model."""

from typing import Any

import torch
from torch import Tensor

from fusedops.integrations.patching.packed_samples import sample_bounds, within_samples
from fusedops.ops import autocast
from fusedops.ops.attention import flash_decode_attention
from fusedops.ops.varlen_attention import flash_varlen_attention

# With "flash" in the name, `generate_batch` accepts it, and gives it the requests' bounds instead of a dense mask.
ATTENTION_NAME = "fusedops_flash"


def register_attention() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(ATTENTION_NAME, _attention)
    AttentionMaskInterface.register(ATTENTION_NAME, AttentionMaskInterface()["sdpa"])


def _attention(
    module: torch.nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Takes `[B, H, S, D]` and returns `[B, S, H, D]`. Where the mask is None, attention is causal from key 0."""
    from transformers import AttentionInterface

    trains = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    is_causal = options.get("is_causal") in (None, True)
    needs_sdpa = trains or options.get("dropout") or not is_causal
    if (dtype := autocast.dtype_for(q)) is not None:
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    if not needs_sdpa and mask is None and options.get("cu_seq_lens_k") is not None and len(q) == 1:
        return _attend_to_packed_requests(q[0], k[0], v[0], options)[None], None
    if (bounds := sample_bounds(options, len(q), q.shape[2])) is not None:
        mask = within_samples(mask, bounds, is_causal)
    if needs_sdpa:
        return AttentionInterface()["sdpa"](module, q, k, v, mask, **options)
    scale = options.get("scaling")
    if q.shape[2] == 1 and (mask is None or (mask.dtype == torch.bool and mask.shape[1] == 1)):
        rows = None if mask is None else mask[:, 0, 0].expand(len(q), -1)
        return flash_decode_attention(q[:, :, 0], k, v, mask=rows, scale=scale)[:, None], None
    if mask is None:
        batch, _, tokens, _ = q.shape
        starts, queries = torch.arange(batch + 1, device=q.device) * tokens, q.transpose(1, 2).flatten(0, 1)
        attended = flash_varlen_attention(
            queries, k, v, starts, starts.diff(), scale=scale, max_keys=tokens, max_queries=tokens, cached_keys=0
        )
        return attended.unflatten(0, (batch, tokens)), None
    return AttentionInterface()["sdpa"](module, q, k, v, mask, **options)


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
