"""Linear-attention layers: transformers' own forward pass, on our delta rule."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fusedops.integrations.patching import speed
from fusedops.integrations.patching.layers.packed_samples import samples_in
from fusedops.integrations.patching.overriding import Override, globals_named_by, override, stock_class, with_globals
from fusedops.integrations.patching.probing import Finding
from fusedops.ops.delta_rule import MAX_DELTA_DIM, gated_delta_rule

_RULES = ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")


class DeltaNet(Override):
    _run: Callable[..., Tensor]

    @classmethod
    def members_for(cls, stock: Any) -> dict[str, Any]:
        used = globals_named_by(stock.forward)
        rules = {name: functools.partial(_delta_rule, used[name]) for name in _RULES if name in used}
        return {"_run": with_globals(stock.forward, rules)}

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Each packed sample starts from a fresh state, after as many zeros as the convolution looks back."""
        (rows, tokens, width), device = hidden_states.shape, hidden_states.device
        samples = samples_in(kwargs, rows, tokens)
        kwargs = {name: value for name, value in kwargs.items() if name not in ("seq_idx", "cu_seq_lens_q")}
        if samples is None:
            return self._run(hidden_states, *args, **kwargs)
        if (mask := kwargs.pop("attention_mask", None)) is not None:
            hidden_states = hidden_states * mask[:, :, None].to(hidden_states.dtype)
        if rows > 1:  # The rows become one, whose state would not fit the cache.
            kwargs = {name: value for name, value in kwargs.items() if name not in ("cache", "cache_params")}
        bounds, gap = samples.bounds().to(device), self._look_back()
        count = len(bounds) - 1
        places = torch.arange(rows * tokens, device=device) + gap * torch.repeat_interleave(bounds.diff())
        spaced = hidden_states.new_zeros(1, rows * tokens + gap * (count - 1), width)
        spaced = spaced.index_copy(1, places, hidden_states.reshape(1, -1, width))
        kwargs["cu_seq_lens_q"] = bounds + gap * torch.arange(count + 1, device=device).clamp_max(count - 1)
        return self._run(spaced, *args, **kwargs).index_select(1, places).view(rows, tokens, -1)

    def _look_back(self) -> int:
        convolutions = (module for module in self.modules() if isinstance(module, torch.nn.Conv1d))
        return max(((each.kernel_size[0] - 1) * each.dilation[0] for each in convolutions), default=0)


def _delta_rule(
    stock: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> Any:
    """With packed samples, a cache keeps the last one's state, as it does the last one's inputs to the convolution."""
    fits = speed.are_plain(q, k, v, g, beta) and g.dim() == 3 and max(q.shape[3], v.shape[3]) <= MAX_DELTA_DIM
    # transformers' own rule ignores the samples' bounds.
    needs_ours = options.get("cu_seqlens") is not None and not speed.has_flash_linear_attention(q)
    if not fits or not (needs_ours or speed.beats_stock_delta_rule(q)):
        return stock(q, k, v, g=g, beta=beta, **options)
    names = ("initial_state", "output_final_state", "use_qk_l2norm_in_kernel", "cu_seqlens")
    out, state = gated_delta_rule(q, k, v, g, beta, **{name: options[name] for name in names if name in options})
    return out, state if state is None else state[-len(q) :]


def convert(module: Any) -> Iterator[Finding]:
    if _RULES[0] in globals_named_by(stock_class(module).forward):
        override(module, DeltaNet)
        why_left = functools.partial(speed.why_slower, speed.beats_stock_delta_rule)
        yield Finding("linear attention", "gated_delta_rule", why_left)
