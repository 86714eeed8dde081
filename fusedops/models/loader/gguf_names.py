"""Undoes what llama.cpp's converter does to a checkpoint's tensors: it renames and joins them, and moves their rows."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fusedops.checkpoints.gguf.header import Header
from fusedops.checkpoints.gguf.tensors import View
from fusedops.models.loader.gguf_rope import FACTOR_TENSORS

_OUTSIDE_BLOCKS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_MLP = ("gate", "up", "down")
_IN_A_BLOCK = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    "attn_output": "self_attn.o_proj",
    "attn_sinks": "self_attn.sinks",
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in _MLP},
    **{f"ffn_{name}_exps": f"mlp.experts.{{}}.{name}_proj" for name in _MLP},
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
_OF_MODEL_TYPE = {
    "gemma3_text": {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"},
    "gpt_oss": {"ffn_gate_inp": "mlp.router"},
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    "mixtral": {
        "ffn_gate_inp": "block_sparse_moe.gate",
        **{f"ffn_{name}_exps": f"block_sparse_moe.experts.{{}}.w{i}" for name, i in zip(_MLP, (1, 3, 2), strict=True)},
    },
}
_WITHOUT_SUFFIX = ("ssm_dt", "attn_sinks")  # transformers has these as parameters, rather than as layers.
_INTERLEAVED_ROPE = ("llama", "granite", "smollm3")  # These store the features that rotate together side by side.
_ONE_ADDED_TO_NORMS = ("gemma3", "qwen35", "qwen35moe", "qwen3next")
# Activations and the KV cache stay in float, and so need none of their static scales.
_UNUSED_SUFFIXES = (".input_scale", ".k_scale", ".v_scale")
_NAME = re.compile(r"(?:blk\.(\d{1,4})\.)?(.+?)(\.weight|\.bias)?", re.DOTALL)


def views_of(header: Header, fields: dict[str, Any]) -> dict[str, View]:
    """A tensor that has no other name keeps its own, and is then refused as unexpected."""
    file, views = _File(header, fields), dict[str, View]()
    for key in header.tensors:
        for name, view in file.named_views(key):
            if name in views:
                raise ValueError(f"tensor {name} is stored twice")
            views[name] = view
    # A file may have biases on q, k and v alone, where transformers' `attention_bias` asks for the output's too.
    for block in range(fields["num_hidden_layers"]) if fields.get("attention_bias") else ():
        layer = f"model.layers.{block}"
        if f"{layer}.self_attn.o_proj.weight" in views and (norm := views.get(f"{layer}.input_layernorm.weight")):
            views.setdefault(f"{layer}.self_attn.o_proj.bias", norm._replace(convert=torch.zeros_like))
    return views


class _File:
    def __init__(self, header: Header, fields: dict[str, Any]) -> None:
        self._tensors, self._fields = header.tensors, fields
        self._architecture = header.get("general.architecture", str)
        self._block_count = header.get(f"{self._architecture}.block_count", int)
        self._names = _IN_A_BLOCK | _OF_MODEL_TYPE.get(fields["model_type"], {})

    def named_views(self, key: str) -> Iterator[tuple[str, View]]:
        """Yields the tensors of transformers' checkpoint that this stored one holds."""
        is_scale = key.endswith(".scale") and key.removesuffix(".scale") + ".weight" in self._tensors
        if key in FACTOR_TENSORS or key.endswith(_UNUSED_SUFFIXES) or is_scale:
            return
        block, kind, suffix = match.groups("") if (match := _NAME.fullmatch(key)) else ("", "", "")
        if block and self._fields["num_hidden_layers"] <= int(block) < self._block_count:
            return  # This block only predicts further tokens.
        view, names = self._view(key), self._names if block else _OUTSIDE_BLOCKS
        prefix = f"model.layers.{block}." if block else ""
        if block and kind.endswith("_exps") and view.shape[0] == self._expert_count:
            yield from ((prefix + name, part) for name, part in self._experts(view, kind, suffix))
            return
        if suffix == ".weight":
            view = view._replace(scale=self._scales(key, 1)[0])
        for own_kind, part in self._parts(view, kind, int(block)).items() if block else [(kind, view)]:
            if own_kind in names:
                own_suffix = "" if own_kind in _WITHOUT_SUFFIX else suffix
                yield prefix + names[own_kind] + own_suffix, self._restored(part, own_kind)
            else:
                yield f"{key:.200} of the GGUF", view

    def _view(self, key: str) -> View:
        return View(key, self._tensors[key], self._tensors[key].shape)

    @property
    def _expert_count(self) -> int | None:
        return self._fields.get("num_experts", self._fields.get("num_local_experts"))

    def _scales(self, key: str, count: int) -> list[float]:
        """A matrix in FP8 or NVFP4 has a factor in a tensor of its own, and a stack has one for each expert."""
        if (name := key.removesuffix(".weight") + ".scale") not in self._tensors:
            return [1.0] * count
        if self._tensors[name].shape != (count,):
            raise ValueError(f"tensor {name} must have shape [{count}], got {list(self._tensors[name].shape)}")
        return self._view(name).values().tolist()

    def _experts(self, stack: View, kind: str, suffix: str) -> Iterator[tuple[str, View]]:
        kinds = ["ffn_gate_exps", "ffn_up_exps"] if kind == "ffn_gate_up_exps" else [kind]
        if suffix == ".bias":
            yield from self._expert_biases(stack, kind)
        elif kinds[0] not in self._names or len(stack.shape) != 3 or stack.shape[1] % len(kinds):
            yield f"{stack.key:.200} of the GGUF", stack
        else:
            count, rows, inputs = stack.shape
            shape, scales = (rows // len(kinds), inputs), self._scales(stack.key, count)
            for index, (expert, own_kind) in enumerate(itertools.product(range(count), kinds)):
                offset = stack.stored.offset + index * shape[0] * stack.stored.row_bytes
                view = View(stack.key, stack.stored._replace(offset=offset, shape=shape), shape, scale=scales[expert])
                yield self._names[own_kind].format(expert) + suffix, view

    def _expert_biases(self, view: View, kind: str) -> Iterator[tuple[str, View]]:
        """gpt-oss has one tensor in which the gate's biases alternate with up's."""
        gate, up = (self._tensors.get(view.key.replace(kind, f"ffn_{name}_exps")) for name in ("gate", "up"))
        are_paired = gate is not None and up is not None and gate.shape == up.shape
        if kind == "ffn_down_exps":
            yield "mlp.experts.down_proj_bias", view
        elif kind == "ffn_gate_exps" and are_paired:
            ups, shape = self._view(view.key.replace("gate", "up")), (*view.shape[:-1], 2 * view.shape[-1])
            both = view._replace(shape=shape, convert=lambda gates: torch.stack([gates, ups.values()], -1))
            yield "mlp.experts.gate_up_proj_bias", both
        elif kind != "ffn_up_exps" or not are_paired:
            yield f"{view.key:.200} of the GGUF", view

    def _parts(self, view: View, kind: str, block: int) -> dict[str, View]:
        """Takes apart a tensor that holds several projections of one input."""
        fields = self._fields
        is_hybrid = "linear_num_key_heads" in fields
        is_delta_net = is_hybrid and fields["layer_types"][block : block + 1] == ["linear_attention"]
        if kind == "attn_qkv" and not is_delta_net and fields["model_type"] != "phi3":
            # A hybrid's queries each come with a gate.
            heads = [fields["num_attention_heads"] * (1 + is_hybrid), *[fields["num_key_value_heads"]] * 2]
            rows = _split(view, [count * fields["head_dim"] for count in heads])
            return dict(zip(("attn_q", "attn_k", "attn_v"), map(view.with_rows, rows), strict=True))
        if not is_delta_net:
            return {kind: view}
        key_heads, heads = fields["linear_num_key_heads"], fields["linear_num_value_heads"]
        keys, values = key_heads * fields["linear_key_head_dim"], heads * fields["linear_value_head_dim"]
        if kind in ("attn_qkv_gate", "ssm_in"):  # The second is Qwen3-Next's own tensor, grouped by key head.
            *qkv, gate = _split(view, [keys, keys, values, values], key_heads if kind == "ssm_in" else 1)
            return {"attn_qkv": view.with_rows(torch.cat(qkv)), "attn_gate": view.with_rows(gate)}
        if kind in ("ssm_beta_alpha", "ssm_ba"):  # The same holds for these.
            beta, alpha = _split(view, [heads, heads], key_heads if kind == "ssm_ba" else 1)
            return {"ssm_beta": view.with_rows(beta), "ssm_alpha": view.with_rows(alpha)}
        return {kind: view}

    def _restored(self, view: View, kind: str) -> View:
        if self._architecture in _INTERLEAVED_ROPE and kind in ("attn_q", "attn_k"):
            return view.with_rows(_swapped(view.shape[0], 2, self._fields["head_dim"] // 2))
        if kind == "ffn_gate_inp_shexp" and len(view.shape) == 1:
            return view._replace(shape=(1, *view.shape))
        if self._architecture in _ONE_ADDED_TO_NORMS and kind.endswith("_norm") and kind != "ssm_norm":
            return view._replace(convert=lambda weight: weight - 1)
        if kind == "ssm_a":
            view = view._replace(convert=lambda rates: (-rates).log())
        if kind == "ssm_conv1d":
            view = view._replace(shape=(view.shape[0], 1, *view.shape[1:]))
        return self._with_value_heads_grouped(view, kind) if self._architecture.startswith("qwen35") else view

    def _with_value_heads_grouped(self, view: View, kind: str) -> View:
        """The value heads take turns among the key heads, where transformers keeps those of one key head together."""
        key_heads, value_dim = self._fields["linear_num_key_heads"], self._fields["linear_value_head_dim"]
        heads = key_heads, self._fields["linear_num_value_heads"] // key_heads
        if kind in ("attn_qkv", "ssm_conv1d"):
            keys = 2 * key_heads * self._fields["linear_key_head_dim"]
            values = _swapped(view.shape[0] - keys, *heads, value_dim)
            return view if values is None else view.with_rows(torch.cat([torch.arange(keys), keys + values]))
        if kind in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_dt", "ssm_a"):
            return view.with_rows(_swapped(view.shape[0], *heads, value_dim if kind == "attn_gate" else 1))
        return view._replace(columns=_swapped(view.shape[-1], *heads, value_dim)) if kind == "ssm_out" else view


def _split(view: View, widths: list[int], groups: int = 1) -> list[Tensor]:
    """Returns the rows of each part. The rows lie in so many groups, each of which has its share of every part."""
    if view.shape[0] != sum(widths):
        raise ValueError(f"tensor {view.key} must have {sum(widths)} rows, got {view.shape[0]}")
    parts = torch.arange(sum(widths)).view(groups, -1).split([width // groups for width in widths], 1)
    return [part.flatten() for part in parts]


def _swapped(length: int, outer: int, inner: int, width: int = 1) -> Tensor | None:
    """Where items of that width lie, if each `[outer, inner]` of them is stored as `[inner, outer]`.

    None if the length does not allow that. The tensor's shape is then wrong, and is refused when it is claimed.
    """
    if length <= 0 or length % (outer * inner * width):
        return None
    return torch.arange(length).view(-1, inner, outer, width).transpose(1, 2).flatten()
