"""qk_norm_rope_attention, as the cache write's kernel and then decode attention's."""

from typing import Any

import torch

from fusedops.ops.attention_step import StepArguments

from .cache_write import qk_norm_rope_cache
from .decode_attention import flash_decode_attention


def qk_norm_rope_attention(results: None, *args: Any) -> None:
    step = StepArguments(*args)
    q, caches = torch.empty_like(step.out), (step.k_cache, step.v_cache, None, None)
    qk_norm_rope_cache(
        None, q, *caches, *step.split_heads(), step.cos, step.sin, step.slots, None, step.q_weight, step.k_weight,
        step.eps, None, False,
    )  # fmt: skip
    lse = q.new_empty(q.shape[:2], dtype=torch.float32)
    flash_decode_attention(
        (step.out, lse), q, *caches, step.seq_lens, step.seq_starts(), None, step.block_table, step.scale, step.sinks
    )
