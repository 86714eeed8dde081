"""The tensors that a config implies, under transformers' own names, and the other names that they are saved under."""

import re
from collections.abc import Iterator

from fusedops.models.config import Config

EMBEDDING, HEAD, FINAL_NORM = "model.embed_tokens", "lm_head", "model.norm.weight"

Shapes = Iterator[tuple[str, tuple[int, ...]]]

# Applied in order. A replacement of None drops a tensor, since it cannot change the logits.
_RENAMES: list[tuple[str, str | None]] = [
    # torch.compile, activation checkpointing and FSDP put their wrapper's attribute anywhere in a name.
    (r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.", ""),
    # DDP, PEFT, TRL, Lightning and multimodal models put theirs first, and a bare decoder has none.
    (r"^((module|base_model|pretrained_model|language_model|model)\.)*", ""),
    (r"\.((original_)?inv_freq|cos_cached|sin_cached)$|^(v_head|visual|mtp)\.", None),
    # Activations and the KV cache stay in float, and so need none of their static scales.
    (r"\.((input|output)_(scale|zero_point)|(q|k|v|kv)_(scale|zero_point))$", None),
    (r"^(?=(embed_tokens|layers|norm)\.)", "model."),
]


def canonical(name: str) -> str | None:
    for pattern, replacement in _RENAMES:
        if replacement is not None:
            name = re.sub(pattern, replacement, name)
        elif re.search(pattern, name):
            return None
    return name


def tensor_shapes(config: Config, *, stacked_experts: bool = False) -> Shapes:
    """Every tensor of an untied, unquantised checkpoint."""
    yield f"{EMBEDDING}.weight", (config.vocab, config.hidden)
    for index, (is_sparse, is_recurrent) in enumerate(zip(config.sparse, config.recurrent, strict=True)):
        mlp = _experts(config, stacked_experts) if is_sparse else _mlp(config, "mlp", config.intermediate)
        for part in (_delta_net(config) if is_recurrent else _attention(config), mlp, _norms(config)):
            yield from ((f"model.layers.{index}.{name}", shape) for name, shape in part)
    yield FINAL_NORM, (config.hidden,)
    yield f"{HEAD}.weight", (config.vocab, config.hidden)


def _linear(config: Config, name: str, outputs: int, inputs: int) -> Shapes:
    yield f"{name}.weight", (outputs, inputs)
    if name.endswith(config.biased):
        yield f"{name}.bias", (outputs,)


def _norms(config: Config) -> Shapes:
    for name in ("input_layernorm", "post_attention_layernorm"):
        yield f"{name}.weight", (config.hidden,)


def _attention(config: Config) -> Shapes:
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    for part, outputs in (("q", queries * (1 + config.gated_attention)), ("k", keys), ("v", keys)):
        yield from _linear(config, f"self_attn.{part}_proj", outputs, config.hidden)
    yield from _linear(config, "self_attn.o_proj", config.hidden, queries)
    for part in "qk" if config.qk_norm else "":
        yield f"self_attn.{part}_norm.weight", (config.head_dim,)


def _delta_net(config: Config) -> Shapes:
    sizes = config.delta
    outputs = {"qkv": sizes.channels, "z": sizes.values, "b": sizes.heads, "a": sizes.heads}
    if config.delta_by_key_head:
        outputs = {"qkvz": sizes.channels + sizes.values, "ba": 2 * sizes.heads}
    for part, count in outputs.items():
        yield f"linear_attn.in_proj_{part}.weight", (count, config.hidden)
    yield "linear_attn.conv1d.weight", (sizes.channels, 1, sizes.taps)
    yield "linear_attn.A_log", (sizes.heads,)
    yield "linear_attn.dt_bias", (sizes.heads,)
    yield "linear_attn.norm.weight", (sizes.value_dim,)
    yield "linear_attn.out_proj.weight", (config.hidden, sizes.values)


def _mlp(config: Config, prefix: str, width: int) -> Shapes:
    for part in ("gate", "up"):
        yield from _linear(config, f"{prefix}.{part}_proj", width, config.hidden)
    yield from _linear(config, f"{prefix}.down_proj", config.hidden, width)


def _experts(config: Config, stacked: bool) -> Shapes:
    width = config.expert_intermediate
    yield "mlp.gate.weight", (config.experts, config.hidden)
    if config.shared_intermediate:
        yield "mlp.shared_expert_gate.weight", (1, config.hidden)
        yield from _mlp(config, "mlp.shared_expert", config.shared_intermediate)
    if stacked:
        yield "mlp.experts.gate_up_proj", (config.experts, 2 * width, config.hidden)
        yield "mlp.experts.down_proj", (config.experts, config.hidden, width)
    for expert in () if stacked else range(config.experts):
        yield from _mlp(config, f"mlp.experts.{expert}", width)
