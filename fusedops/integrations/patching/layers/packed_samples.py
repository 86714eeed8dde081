"""Keeps apart the samples that a trainer packs end to end, in one row or in several.

A hook on the stack of layers reads the collator's markers once, and hands the layers a `Samples` among their keywords.
"""

import dis
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fusedops.integrations.patching.overriding import stock_class

_KEYWORD = "packed_samples"


class Samples(NamedTuple):
    is_first: Tensor  # [rows, tokens], true where a sample begins.

    def bounds(self) -> Tensor:
        """Where each sample begins in the flattened rows, and then where the last ends. This waits for the device."""
        return pad(self.is_first.flatten(), (0, 1), value=True).nonzero()[:, 0]

    def positions(self) -> Tensor:
        places = torch.arange(self.is_first.shape[1], device=self.is_first.device)
        return places - (places * self.is_first).cummax(1).values

    def narrow(self, mask: Tensor | None, is_causal: bool) -> Tensor:
        """Hides other samples in a boolean or an additive mask. Keys past the tokens, as in a static cache, stay."""
        ids = self.is_first.cumsum(1)
        allowed = (ids[:, :, None] == ids[:, None])[:, None]
        if mask is None:
            return allowed.tril() if is_causal else allowed
        allowed = pad(allowed.to(mask.device), (0, mask.shape[-1] - ids.shape[1]), value=True)
        return mask & allowed if mask.dtype == torch.bool else torch.where(allowed, mask, torch.finfo(mask.dtype).min)


def samples_in(options: dict[str, Any], rows: int, tokens: int) -> Samples | None:
    """Those of a layer's keywords, unless the layer works on something else than the text."""
    samples = options.pop(_KEYWORD, None)
    return samples if samples is not None and samples.is_first.shape == (rows, tokens) else None


def watch(model: Any, layers: list[str], holds_a_stack: bool) -> None:
    """`layers` names the modules that mix tokens, but for those of a transformers model within this one."""
    prefixes = {".".join(name.split(".")[:depth]) for name in layers for depth in range(1, name.count(".") + 2)}
    on_the_way = [model, *map(model.get_submodule, prefixes)]
    passes = all(_passes_keywords(each) for each in on_the_way if not isinstance(each, torch.nn.ModuleList))
    takes_positions = "position_ids" in inspect.signature(stock_class(model).forward).parameters
    if layers and passes:
        hook = _hand_on_samples
    elif (layers or holds_a_stack) and not passes and takes_positions:
        hook = _restart_positions
    else:
        return
    if hook not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(hook, with_kwargs=True)


def _passes_keywords(module: torch.nn.Module) -> bool:
    """Whether `forward` uses its `**kwargs` for anything but the loss."""
    forward = inspect.unwrap(stock_class(module).forward)
    name = inspect.getfullargspec(forward).varkw
    # Newer Pythons load two variables in one instruction.
    loaded = (step.argval for step in dis.get_instructions(forward) if step.opname.startswith("LOAD_"))
    uses = sum(name in (each if isinstance(each, tuple) else (each,)) for each in loaded)
    return name is not None and uses > ("loss_function" in forward.__code__.co_names)


def _hand_on_samples(stack: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    samples = _find_samples(args, kwargs)
    return None if samples is None else (args, kwargs | {_KEYWORD: samples})


def _restart_positions(stack: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For a family that drops its keywords on the way to attention.

    transformers masks the samples itself where the positions start again, if it has no padding mask and no cache.
    """
    if (samples := _find_samples(args, kwargs)) is None:
        return None
    mask = kwargs.get("attention_mask")
    is_padded_at_the_end = mask is None or (mask.dim() == 2 and not (mask.int().diff() > 0).any())
    if _cache_in(kwargs) is not None or not is_padded_at_the_end or len(args) > 1:
        raise ValueError(
            f"{type(stack).__name__} keeps packed samples apart only with no cache and no padding on the left"
        )
    return args, kwargs | {"position_ids": samples.positions(), "attention_mask": None, "use_cache": False}


def _find_samples(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Samples | None:
    """Gives None where each row is one sample. A compiled graph cannot ask that, nor check the markers."""
    inputs = args[0] if args and args[0] is not None else kwargs.get("input_ids")
    inputs = kwargs.get("inputs_embeds") if inputs is None else inputs
    if inputs is None or inputs.dim() < 2 or inputs.shape[1] == 1 or is_continuous_batch(kwargs):
        return None
    (rows, tokens), is_eager = inputs.shape[:2], not torch.compiler.is_compiling()
    bounds, ids, positions = (kwargs.get(name) for name in ("cu_seq_lens_q", "seq_idx", "position_ids"))
    if bounds is not None:
        # They count through the flattened rows, and may hold empty samples. Tokens past their end are one more.
        if is_eager and ((bounds[0] != 0) | (bounds[-1] > rows * tokens) | (bounds.diff() < 0).any()):
            raise ValueError(f"cu_seq_lens_q must rise from 0 to at most {rows} rows x {tokens} tokens, got {bounds}")
        places = torch.arange(rows * tokens, device=bounds.device).view(rows, tokens)
        ids = torch.searchsorted(bounds.long().contiguous(), places, right=True)
    elif ids is not None:
        if ids.shape != (rows, tokens):
            raise ValueError(f"seq_idx must have shape [{rows}, {tokens}], got {list(ids.shape)}")
    elif is_eager and _may_mark_samples(positions, kwargs) and not inputs.is_meta:
        ids = (positions == 0).cumsum(1).expand(rows, -1)  # type: ignore[union-attr]
    else:
        return None
    is_first = pad(ids.diff() != 0, (1, 0), value=True).to(inputs.device)
    if is_eager and not is_first[:, 1:].any():
        return None
    if is_eager and (cache := _cache_in(kwargs)) is not None and cache.get_seq_length() > 0:
        if bounds is None and kwargs.get("seq_idx") is None:
            return None
        raise ValueError("packed samples cannot follow tokens that are in a cache, such as a trained prefix")
    return Samples(is_first)


def _may_mark_samples(positions: Tensor | None, kwargs: dict[str, Any]) -> bool:
    """As in transformers, positions that start again mark samples only where no mask is given."""
    return positions is not None and positions.dim() == 2 and kwargs.get("attention_mask") is None


def _cache_in(kwargs: dict[str, Any]) -> Any:
    return kwargs.get("past_key_values") if kwargs.get("cache") is None else kwargs["cache"]


def is_continuous_batch(options: dict[str, Any]) -> bool:
    """`generate_batch` lays its requests end to end as well, but masks them itself."""
    return "write_index" in options
