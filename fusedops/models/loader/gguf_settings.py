"""Reads the settings that a GGUF keeps under its architecture's name, and refuses those that nothing has read."""

from typing import Any

from fusedops.checkpoints.gguf.header import Array, Header
from fusedops.checkpoints.settings import refuse_switched_on, require
from fusedops.models.families.fields import checked_size

_HARMLESS_KEYS = (
    "vocab_size", "pooling_type",  # The embedding shows the first, and `pooling_of` reads the second.
    # Text has the same position on every axis of multimodal RoPE, and no image features to add to its layers.
    "rope.dimension_sections", "rope.section_order", "deepstack_mapping",
    "rope.scaling.finetuned", "attention.layer_norm_epsilon", "tensor_data_layout",
    # These say nothing without `attention.sliding_window`, which is refused where it is not read.
    "rope.freq_base_swa", "attention.sliding_window_pattern",
)  # fmt: skip
# Any other key is off at 0 or false. Each of these asks for nothing at the value given here.
_NEUTRAL = {
    "attention.rope_pattern": True, "expert_group_count": 1, "expert_group_used_count": 1, "expert_weights_norm": True,
    "expert_weights_scale": 1, "rope.scaling.attn_factor": 1, "rope.scaling.yarn_attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "expert_gating_func": 1,  # This is softmax.
}  # fmt: skip


class Settings:
    def __init__(self, header: Header) -> None:
        self.header, self.architecture = header, header.get("general.architecture", str)
        self._read = set(_HARMLESS_KEYS)

    def __call__(self, key: str, default: Any = ..., kind: Any = int) -> Any:
        """A setting may be stored once for each layer, if they all have the same."""
        self._read.add(key)
        name = f"{self.architecture}.{key}"
        value = _uniform(self.header.metadata.get(name))
        return value if isinstance(value, kind) else self.header.get(name, kind, default)

    def size(self, key: str, field: str) -> int:
        return checked_size(field, self(key))

    def flags(self, key: str, layers: int, default: list[bool]) -> list[bool]:
        """Reads a setting that is true or false for each layer."""
        self._read.add(key)
        given = self.header.get(f"{self.architecture}.{key}", (Array, bool), None)
        if not isinstance(given, Array):
            return default if given is None else [given] * layers
        require(key, given, given.length >= layers, f"an array with an entry for each of {layers} layers")
        return [bool(flag) for flag in given.items()[:layers]]

    def refuse_unread(self) -> None:
        require("attention.causal", False, self("attention.causal", True, bool), "true")
        prefix, asked = f"{self.architecture}.", {}
        for name, value in self.header.metadata.items():
            key = name.removeprefix(prefix)
            # Prism's files hold weights that are rotated by a Hadamard transform, which the activations must undo.
            if name.startswith((prefix, "prism.")) and key not in self._read and _uniform(value) != _NEUTRAL.get(key):
                asked[key] = _uniform(value)
        require("attention.rope_pattern", False, asked.get("attention.rope_pattern", True), "true for every layer")
        refuse_switched_on(self.architecture, asked, ())


def _uniform(value: Any) -> Any:
    """Returns the one value of an array whose entries are all equal, and anything else as it is."""
    if isinstance(value, Array) and len(distinct := set(value.items())) == 1:
        return distinct.pop()
    return value
