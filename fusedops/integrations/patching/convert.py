"""Converts a transformers model in place, by swapping its leaf modules and its attention function.

It writes no `forward` of its own for a layer, since their signatures change between versions of transformers.
"""

import copy
import functools
from typing import Any, TypeVar

import torch

from fusedops.checker import Checker
from fusedops.checkpoints.hub import require_models_extra
from fusedops.dtypes import FLOAT_DTYPES
from fusedops.integrations.patching import attention, delta_net, modules
from fusedops.ops.attention import MAX_HEAD_DIM
from fusedops.weights.formats import check_quant

Patched = TypeVar("Patched", bound=torch.nn.Module)

# The modules here are known to compute the same as those of these model types. That `load` takes a family says nothing
# about that: Gemma's embedding, for one, has a scale that ours lacks.
_MODEL_TYPES = ("qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "qwen2", "llama", "mistral")
# The projections that are packed together. A delta net's decay and beta stay in float, since they are small.
_JOINED = (("q_proj", "k_proj", "v_proj"), ("o_proj",), ("in_proj_qkv", "in_proj_z"), ("in_proj_qkvz",), ("out_proj",))


def patch(hf_model: Patched, *, quant: str | None = None) -> Patched:
    """Makes a transformers model of the Qwen, Llama or Mistral families run on the fused ops, and returns it.

    Its weights are packed in place of the originals, and frozen; PEFT can train adapters over them. `state_dict` and
    `save_pretrained` still give the original names and values, or with `quant` the dequantised ones. Anything
    unsupported raises before the model is changed.

    Args:
        quant: `"fp8"`, `"int8"`, `"int4"`, `"uint4"` or `"mxfp4"` for every projection. The embedding and the head then
            go to int8.
    """
    require_models_extra()
    model: Any = hf_model
    check = Checker("patch")
    check_quant(check, quant)
    decoder = _decoder_of(check, model)
    if isinstance(decoder.embed_tokens, modules.Embedding):
        held = next(m.weight.quant for m in decoder.layers.modules() if isinstance(m, modules.Linear))
        check.that(held == quant, f"the model is already patched with quant={held!r}")
        return hf_model
    _check_supported(check, model, decoder, quant)

    _use_own_config_and_attention(model, decoder)
    _swap_embedding_and_head(model, decoder, quant and "int8")
    for name in [name for name, _ in decoder.named_modules()]:
        _swap(decoder, name, quant)
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # Any one of them may keep the whole checkpoint file mapped.
    model.num_parameters = functools.partial(_num_parameters, model)
    return hf_model.requires_grad_(False).eval()


def _decoder_of(check: Checker, model: Any) -> Any:
    """The stack of text layers, under whatever head."""
    for module in model.modules() if type(model).__module__.startswith("transformers.models.") else ():
        if getattr(getattr(module, "config", None), "model_type", None) in _MODEL_TYPES and hasattr(module, "layers"):
            return module
    check.fail(f"the model must be transformers' own, of type {', '.join(_MODEL_TYPES)}, got ", type(model).__name__)


def _check_supported(check: Checker, model: Any, decoder: Any, quant: str | None) -> None:
    activation = decoder.config.hidden_act
    check.that(activation in ("silu", "swish"), "hidden_act must be silu, got ", activation)
    head_dim = max((layer.self_attn.head_dim for layer in decoder.layers if hasattr(layer, "self_attn")), default=0)
    check.that(head_dim <= MAX_HEAD_DIM, "head_dim must be at most ", MAX_HEAD_DIM, ", got ", head_dim)

    swapped = {*decoder.modules(), getattr(model, "lm_head", None)}
    for name, module in model.named_modules():
        if module not in swapped or not (expected := _expected_classes(name.rpartition(".")[2])):
            continue
        kind = type(module)
        is_stock = kind.__name__.endswith(expected) and kind.__module__.startswith(
            ("torch.nn.modules", "transformers.models")
        )
        check.that(is_stock, f"{name} must be a plain {expected[0]}, got {kind.__module__}.{kind.__name__}")
        is_hooked = modules.has_hooks(module) or "forward" in vars(module)
        check.that(not is_hooked, name, " has a hook or a replaced forward, which would be lost")

    dtype = decoder.embed_tokens.weight.dtype
    check.dtype("embed_tokens.weight", dtype, FLOAT_DTYPES)
    for name, parameter in model.named_parameters():
        is_plain = type(parameter) is torch.nn.Parameter and not parameter.is_meta
        check.that(is_plain, name, " must be a plain tensor, not offloaded")
        check.dtype(name, parameter.dtype, [dtype] if "proj" in name and parameter.dim() > 1 else FLOAT_DTYPES)
        if quant is not None:
            is_finite = all(bound.isfinite() for bound in parameter.detach().aminmax())
            check.that(is_finite, name, " must be finite to be quantised")


def _expected_classes(attribute: str) -> tuple[str, ...]:
    """How the name of such a module's class must end."""
    if "_proj" in attribute or attribute == "lm_head":
        return ("Linear",)
    if attribute.endswith("norm"):
        return "RMSNorm", "RMSNormGated"
    others = {"embed_tokens": ("Embedding",), "mlp": ("MLP", "SparseMoeBlock"), "shared_expert": ("MLP",)}
    return (others | {"experts": ("Experts",), "linear_attn": ("GatedDeltaNet",)}).get(attribute, ())


def _use_own_config_and_attention(model: Any, decoder: Any) -> None:
    copies: dict[int, Any] = {}  # Other instances may hold the same config objects.
    for module in model.modules():
        if hasattr(module, "config"):
            module.config = copy.deepcopy(module.config, copies)
    attention.register_attention()
    # `set_attn_implementation` would look for a name with "flash" in it on the hub.
    decoder.config._attn_implementation = attention.ATTENTION_NAME


def _swap_embedding_and_head(model: Any, decoder: Any, quant: str | None) -> None:
    is_tied = hasattr(model, "lm_head") and model.lm_head.weight is decoder.embed_tokens.weight
    decoder.embed_tokens = modules.Embedding(decoder.embed_tokens, quant)
    if is_tied:
        model.lm_head = modules.TiedHead(decoder.embed_tokens.weight, None)
    elif hasattr(model, "lm_head"):
        modules.join_linears(model, ("lm_head",), quant)
    model.tie_weights = _keep_ties


def _swap(decoder: Any, name: str, quant: str | None) -> None:
    try:
        module = decoder.get_submodule(name)
    except AttributeError:  # It went with its parent.
        return
    kind = type(module).__name__
    if kind.endswith("RMSNorm"):
        decoder.set_submodule(name, modules.RMSNorm(module))
    elif kind.endswith(("MLP", "Experts")):
        decoder.set_submodule(name, (modules.MLP if kind.endswith("MLP") else modules.Experts)(module, quant))
    elif kind.endswith(("Attention", "GatedDeltaNet")):
        for names in _JOINED:
            if hasattr(module, names[0]):
                modules.join_linears(module, names, quant)
    if kind.endswith("GatedDeltaNet"):
        module.forward = functools.partial(delta_net.forward, module)


def _keep_ties(*_: Any, **__: Any) -> None:
    """Nothing can untie a patched model's head, and transformers would look for a parameter to tie."""


def _num_parameters(model: Any, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
    """Counts the packed weights too, although they are no longer parameters."""
    parts = {
        part for module in model.modules() if isinstance(module, modules.Packed) for part in module.parts().values()
    }
    if exclude_embeddings:
        parts -= {module.weight for module in model.modules() if isinstance(module, modules.Embedding)}
    packed = 0 if only_trainable else sum(part.shape.numel() for part in parts)
    return packed + type(model).num_parameters(model, only_trainable, exclude_embeddings)
