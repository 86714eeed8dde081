"""Converts a transformers model in place, by swapping its leaf modules and its attention function.

It overrides no `forward` of a layer, since their signatures change between versions of transformers.
"""

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor

from fusedops import nn
from fusedops.checker import FLOAT_DTYPES, Checker
from fusedops.models.checkpoints.hub import require_models_extra
from fusedops.ops.attention import MAX_HEAD_DIM, flash_decode_attention
from fusedops.ops.swiglu import swiglu
from fusedops.ops.varlen_attention import flash_varlen_attention
from fusedops.weights.formats import check_quant

Patched = TypeVar("Patched", bound=torch.nn.Module)

_ATTENTION_NAME = "fusedops"
_CLASS_PREFIXES = {"qwen3": "Qwen3", "qwen2": "Qwen2", "llama": "Llama"}


def patch(hf_model: Patched, *, quant: str | None = None) -> Patched:
    """Makes a transformers Qwen3, Qwen2 or Llama model run on the fused ops, for inference, and returns it.

    Its weights are packed in place of the originals. `state_dict` and `save_pretrained` still give the original
    names and values, or with `quant` the dequantised ones. Anything unsupported raises before the model is changed.

    Args:
        quant: `"fp8"`, `"int8"`, `"int4"`, `"uint4"` or `"mxfp4"` for every projection. The embedding and the head then
            go to int8.
    """
    require_models_extra()
    model: Any = hf_model
    check = Checker("patch")
    check_quant(check, quant)
    mlps = [m for m in model.modules() if isinstance(m, _MLP)] if isinstance(model, torch.nn.Module) else []
    if mlps:
        held = mlps[0].down_proj.weight.quant
        check.that(held == quant, f"the model is already patched with quant={held!r}")
        return hf_model
    _check_supported(check, model, quant)

    _use_own_config_and_attention(model)
    model.requires_grad_(False).eval()
    _swap_embedding_and_head(model, quant and "int8")
    for layer in model.base_model.layers:
        attention = layer.self_attn
        for name in ("q_proj", "k_proj", "v_proj", "o_proj"):
            setattr(attention, name, _Linear.replacing(getattr(attention, name), quant))
        layer.mlp = _MLP(layer.mlp, quant)
    for name, module in list(model.named_modules()):
        if type(module).__name__.endswith("RMSNorm"):
            model.set_submodule(name, _fused_norm(module))
    return hf_model.eval()


def _check_supported(check: Checker, model: Any, quant: str | None) -> None:
    config = getattr(model, "config", None)
    prefix = _CLASS_PREFIXES.get(getattr(config, "model_type", ""))
    if config is None or prefix is None or type(model).__name__ not in (f"{prefix}ForCausalLM", f"{prefix}Model"):
        check.fail("the model must be transformers' Qwen3, Qwen2 or Llama, got ", type(model).__name__)
    check.that(config.hidden_act in ("silu", "swish"), "hidden_act must be silu, got ", config.hidden_act)
    head_dim = model.base_model.layers[0].self_attn.head_dim
    check.that(head_dim <= MAX_HEAD_DIM, "head_dim must be at most ", MAX_HEAD_DIM, ", got ", head_dim)

    for name, module in model.named_modules():
        kind, leaf = type(module), name.rpartition(".")[2]
        if leaf.endswith("_proj") or leaf in ("lm_head", "embed_tokens"):
            expected = "Embedding" if leaf == "embed_tokens" else "Linear"
        elif leaf.endswith("norm") or leaf == "mlp":
            expected = prefix + ("MLP" if leaf == "mlp" else "RMSNorm")
        else:
            continue
        stock = kind.__name__ == expected and kind.__module__.startswith(("torch.nn.", "transformers."))
        check.that(stock, f"{name} must be a plain {expected}, got {kind.__module__}.{kind.__name__}")
        hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
        check.that(not hooked, name, " has a hook or a replaced forward, which would be lost")

    first = next(model.parameters())
    for name, parameter in model.named_parameters():
        check.that(
            type(parameter) is torch.nn.Parameter and not parameter.is_meta,
            name,
            " must be a plain tensor, not offloaded",
        )
        check.dtype(
            name, parameter.dtype, [first.dtype] if parameter is not first and parameter.dim() == 2 else FLOAT_DTYPES
        )
        if quant is not None:
            finite = all(bound.isfinite() for bound in parameter.detach().aminmax())
            check.that(finite, name, " must be finite to be quantised")


def _use_own_config_and_attention(model: Any) -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_ATTENTION_NAME, _attention)
    AttentionMaskInterface.register(_ATTENTION_NAME, AttentionMaskInterface()["sdpa"])
    shared, own = model.config, copy.deepcopy(model.config)  # Other instances may hold the same object.
    for module in model.modules():
        if getattr(module, "config", None) is shared:
            module.config = own
    model.set_attn_implementation(_ATTENTION_NAME)


def _attention(
    module: torch.nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Takes `[B, H, S, D]` and returns `[B, S, H, D]`. Where the mask is None, attention is causal from key 0."""
    from transformers import AttentionInterface

    scale = options.get("scaling")
    ordinary = not (q.requires_grad or options.get("dropout")) and options.get("is_causal") in (None, True)
    if ordinary and q.shape[2] == 1 and (mask is None or (mask.dtype == torch.bool and mask.shape[1] == 1)):
        rows = None if mask is None else mask[:, 0, 0].expand(len(q), -1)
        return flash_decode_attention(q[:, :, 0], k, v, mask=rows, scale=scale)[:, None], None
    if ordinary and mask is None:
        batch, _, tokens, _ = q.shape
        starts, queries = torch.arange(batch + 1, device=q.device) * tokens, q.transpose(1, 2).flatten(0, 1)
        attended = flash_varlen_attention(queries, k, v, starts, starts.diff(), scale=scale, max_keys=tokens)
        return attended.unflatten(0, (batch, tokens)), None
    return AttentionInterface()["sdpa"](module, q, k, v, mask, **options)


class _Linear(nn.Linear):
    """Saves what the layer that it replaces would: one float `weight`."""

    _float: Tensor  # Empty. It follows dtype casts, which a quantised weight does not.

    @classmethod
    def replacing(cls, layer: Any, quant: str | None) -> Any:
        packed = cls._from_tensors(layer.weight, getattr(layer, "bias", None), quant, 32)
        packed.register_buffer("_float", layer.weight.new_empty(0), persistent=False)
        return packed

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        real = self.weight.dequantize() if self.weight.quant else self.weight.unpack()[0]
        destination[prefix + "weight"] = real.to(self._float.dtype)
        torch.nn.Module._save_to_state_dict(self, destination, prefix, keep_vars)


class _Embedding(_Linear):
    def forward(self, ids: Tensor) -> Tensor:  # type: ignore[override]
        return self.weight.rows(ids).to(self._float.dtype)


class _TiedHead(torch.nn.Module):
    """Multiplies by the embedding's weight, and so stays tied through loads and casts."""

    def __init__(self, embedding: _Embedding) -> None:
        super().__init__()
        self._embedding = (embedding,)  # The tuple keeps it from becoming a submodule.

    @property
    def weight(self) -> Any:
        return self._embedding[0].weight

    def forward(self, x: Tensor) -> Tensor:
        return nn.Linear.forward(self._embedding[0], x)


def _save_tied_head(model: Any, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    state[prefix + "lm_head.weight"] = state[prefix + "model.embed_tokens.weight"]


def _load_tied_head(model: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if (head := state.pop(prefix + "lm_head.weight", None)) is not None:
        state[prefix + "model.embed_tokens.weight"] = head


def _swap_embedding_and_head(model: Any, quant: str | None) -> None:
    tied = hasattr(model, "lm_head") and model.lm_head.weight is model.get_input_embeddings().weight
    model.base_model.embed_tokens = _Embedding.replacing(model.base_model.embed_tokens, quant)
    if tied:
        model.lm_head = _TiedHead(model.base_model.embed_tokens)
        model.register_state_dict_post_hook(_save_tied_head)
        model.register_load_state_dict_pre_hook(_load_tied_head)
    elif hasattr(model, "lm_head"):
        model.lm_head = _Linear.replacing(model.lm_head, quant)


class _MLP(torch.nn.Module):
    def __init__(self, mlp: Any, quant: str | None) -> None:
        super().__init__()
        self.gate_proj = _Linear.replacing(mlp.gate_proj, quant)
        self.up_proj = _Linear.replacing(mlp.up_proj, quant)
        self.down_proj = _Linear.replacing(mlp.down_proj, quant)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(swiglu(self.gate_proj(x), up=self.up_proj(x)))


def _fused_norm(norm: Any) -> nn.RMSNorm:
    fused = nn.RMSNorm(0, norm.variance_epsilon)
    # A copy, since the original may be all that keeps the whole checkpoint file mapped.
    fused.weight = torch.nn.Parameter(norm.weight.detach().clone(), requires_grad=False)
    return fused
