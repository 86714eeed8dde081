"""The linear-attention layers of a patched model: transformers' own forward pass, on our delta rule."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedops.integrations.patching.packed_samples import sample_bounds, sample_of_each_token
from fusedops.ops.delta_rule import gated_delta_rule


def forward(layer: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Packed samples each start from a fresh state. Zeros go between them, as many as the convolution looks back."""
    run, (rows, tokens, width) = _with_our_delta_rule(layer.__class__), hidden_states.shape
    bounds = sample_bounds(kwargs, rows, tokens)
    kwargs |= {"seq_idx": None, "cu_seq_lens_q": None}
    if bounds is None:
        return run(layer, hidden_states, *args, **kwargs)
    if (mask := kwargs.pop("attention_mask", None)) is not None:
        hidden_states = hidden_states * mask[:, :, None].to(hidden_states.dtype)
    gap, count, device = layer.conv_kernel_size - 1, len(bounds) - 1, hidden_states.device
    places = torch.arange(tokens, device=device) + gap * sample_of_each_token(bounds)
    spaced = hidden_states.new_zeros(1, tokens + gap * (count - 1), width).index_copy(1, places, hidden_states)
    kwargs["cu_seq_lens_q"] = bounds + gap * torch.arange(count + 1, device=device).clamp_max(count - 1)
    return run(layer, spaced, *args, **kwargs)[:, places]


@functools.cache
def _with_our_delta_rule(kind: Any) -> Callable[..., Any]:
    """A copy of the layer's own `forward`, which finds the rule among its module's globals. Changing those would change
    every other model too."""
    original = inspect.unwrap(kind.forward)
    rules = dict.fromkeys(("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"), _delta_rule)
    copy = types.FunctionType(original.__code__, original.__globals__ | rules, None, original.__defaults__)
    copy.__kwdefaults__ = original.__kwdefaults__
    return copy


def _delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any) -> Any:
    """With packed samples, a cache keeps the last one's state, as it does the last one's inputs to the convolution."""
    names = ("initial_state", "output_final_state", "use_qk_l2norm_in_kernel", "cu_seqlens")
    out, state = gated_delta_rule(q, k, v, g, beta, **{name: options[name] for name in names if name in options})
    return out, state if state is None else state[-len(q) :]
