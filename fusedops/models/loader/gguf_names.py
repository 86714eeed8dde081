"""Undoes what llama.cpp's converter does to a checkpoint's tensors: it renames them, stacks experts and moves rows."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fusedops.checkpoints.gguf.header import Header
from fusedops.checkpoints.gguf.tensors import View
from fusedops.models.loader.gguf_config import ROPE_FACTORS

_OUTSIDE_BLOCKS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_MLP = ("gate", "up", "down")
_IN_A_BLOCK = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    "attn_output": "self_attn.o_proj",
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in _MLP},
    **{f"ffn_{name}_shexp": f"mlp.shared_expert.{name}_proj" for name in _MLP},
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt": "linear_attn.dt_bias",
}
_EXPERTS = {"ffn_gate_up_exps": ("gate", "up"), **{f"ffn_{name}_exps": (name,) for name in _MLP}}
_NAME = re.compile(r"(?:blk\.(\d{1,4})\.)?(\w+)(\.weight|\.bias)?")


def views_of(header: Header, fields: dict[str, Any]) -> dict[str, View]:
    """A tensor that has no other name keeps its own, and is then refused as unexpected."""
    views: dict[str, View] = {}
    blocks = header.metadata[f"{header.metadata['general.architecture']}.block_count"]
    for key, stored in header.tensors.items():
        block, kind, suffix = match.groups("") if (match := _NAME.fullmatch(key)) else ("", "", "")
        view, prefix, names = (
            View(key, stored, stored.shape),
            f"model.layers.{block}." * bool(block),
            _IN_A_BLOCK if block else _OUTSIDE_BLOCKS,
        )
        if key == ROPE_FACTORS or fields["num_hidden_layers"] <= int(block or -1) < blocks:
            continue
        if kind in _EXPERTS and len(stored.shape) == 3 and stored.shape[0] == fields.get("num_experts"):
            named = {f"{prefix}mlp.experts.{name}{suffix}": part for name, part in _experts(view, _EXPERTS[kind])}
        elif kind in names:
            named = {prefix + names[kind] + suffix * (kind != "ssm_dt"): _restored(view, kind, fields)}
        else:
            named = {f"{key:.200} of the GGUF": view}
        if twice := named.keys() & views.keys():
            raise ValueError(f"tensor {min(twice)} is stored twice")
        views |= named
    return views


def _experts(stack: View, projections: tuple[str, ...]) -> Iterator[tuple[str, View]]:
    count, rows, inputs = stack.shape
    if rows % len(projections):
        raise ValueError(f"tensor {stack.key} must have an even number of rows, got {rows}")
    shape = rows // len(projections), inputs
    for index in range(count * len(projections)):
        stored = stack.stored._replace(
            offset=stack.stored.offset + index * shape[0] * stack.stored.row_bytes, shape=shape
        )
        yield (
            f"{index // len(projections)}.{projections[index % len(projections)]}_proj",
            View(stack.key, stored, shape),
        )


def _swapped(length: int, outer: int, inner: int, width: int = 1) -> Tensor | None:
    """Where items of that width lie, if each `[outer, inner]` of them is stored as `[inner, outer]`.

    None if the length does not allow that. The tensor's shape is then wrong, and is refused when it is claimed.
    """
    if length <= 0 or length % (outer * inner * width):
        return None
    return torch.arange(length).view(-1, inner, outer, width).transpose(1, 2).flatten()


def _restored(view: View, kind: str, fields: dict[str, Any]) -> View:
    if fields["model_type"] == "llama" and kind in (
        "attn_q",
        "attn_k",
    ):  # The features that rotate together are adjacent.
        return view._replace(rows=_swapped(view.shape[0], 2, fields["head_dim"] // 2))
    if kind == "ffn_gate_inp_shexp" and len(view.shape) == 1:
        return view._replace(shape=(1, *view.shape))
    if "linear_num_key_heads" not in fields:
        return view
    if kind.endswith("_norm") and kind != "ssm_norm":
        return view._replace(convert=lambda weight: weight - 1)
    return _of_delta_net(view, kind, fields)


def _of_delta_net(view: View, kind: str, fields: dict[str, Any]) -> View:
    """The value heads take turns among the key heads, where transformers keeps those of one key head together."""
    key_heads, value_dim = fields["linear_num_key_heads"], fields["linear_value_head_dim"]
    heads = key_heads, fields["linear_num_value_heads"] // key_heads
    if kind in ("attn_qkv", "ssm_conv1d"):
        keys = 2 * key_heads * fields["linear_key_head_dim"]
        values = _swapped(view.shape[0] - keys, *heads, value_dim)
        shape = view.shape if kind == "attn_qkv" else (view.shape[0], 1, *view.shape[1:])
        return view._replace(
            shape=shape, rows=None if values is None else torch.cat([torch.arange(keys), keys + values])
        )
    if kind in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_dt", "ssm_a"):
        rows = _swapped(view.shape[0], *heads, value_dim if kind == "attn_gate" else 1)
        return view._replace(rows=rows, convert=(lambda rates: (-rates).log()) if kind == "ssm_a" else None)
    return view._replace(columns=_swapped(view.shape[-1], *heads, value_dim)) if kind == "ssm_out" else view
