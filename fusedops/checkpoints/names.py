"""The many names that a tensor is saved under, and the one by which it is asked for."""

import re
from collections.abc import Sequence

# Patterns and their replacements, which apply in order. None drops a tensor that cannot change the logits.
Renames = Sequence[tuple[str, str | None]]

_COMMON: Renames = [
    # torch.compile, activation checkpointing and FSDP put their wrapper's attribute anywhere in a name.
    (r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.", ""),
    # DDP, PEFT, TRL, Lightning and multimodal models put theirs first, and a bare decoder has none.
    (r"^((module|base_model|pretrained_model|language_model|model)\.)*", ""),
    (r"\.((original_)?inv_freq|cos_cached|sin_cached)$|^(v_head|visual|mtp)\.", None),
    # Activations and the KV cache stay in float, and so need none of their static scales.
    (r"\.((input|output)_(scale|zero_point)|(q|k|v|kv)_(scale|zero_point))$", None),
    (r"^(?=(embed_tokens|layers|norm)\.)", "model."),
]


def canonical(name: str, renames: Renames) -> str | None:
    for pattern, replacement in (*_COMMON, *renames):
        if replacement is not None:
            name = re.sub(pattern, replacement, name)
        elif re.search(pattern, name):
            return None
    return name
