"""Low-bit checkpoints: compressed-tensors' by its makers' package, and AWQ's and GPTQ's from their formulas.

Each writer quantises a float checkpoint's projections in place, and returns their real values by name.
"""

import torch
from safetensors.torch import load_file

from support.checkpoints import edit_json, edit_tensors


def _projections(folder, skip):
    weights = load_file(folder / "model.safetensors")
    return {n: w.float() for n, w in weights.items() if n.endswith("proj.weight") and not any(s in n for s in skip)}


def _words(fields, bits):
    """Along the last dimension, lowest first."""
    shifts = torch.arange(0, 32, bits)
    return (fields.long().unflatten(-1, (-1, len(shifts))) << shifts).sum(-1)


def _rounded(weight, groups, bits, symmetric):
    """The codes, fp16 scales and zero points, and the real values."""
    top, members = 2**bits - 1, [groups == g for g in range(int(groups.max()) + 1)]
    low = torch.stack([weight[:, m].amin(1) for m in members], 1).clamp_max(0)
    high = torch.stack([weight[:, m].amax(1) for m in members], 1).clamp_min(0)
    if symmetric:
        low, high = -torch.maximum(-low, high), torch.maximum(-low, high)
    scales = ((high - low) / top).half()
    zeros = torch.full_like(low, (top + 1) / 2) if symmetric else (-low / scales).round().clamp(0, top)
    if not symmetric:
        zeros[1::5, 0], zeros[2::7, 0] = 0, top  # The ends of the range, where a version's offset wraps.
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, top)
    return codes, scales, zeros, (codes - zeros[:, groups]) * scales[:, groups].float()


def _store(folder, layers, settings):
    changes = {}
    for name, (tensors, _) in layers.items():
        changes |= {name: None} | {name.removesuffix("weight") + part: t.contiguous() for part, t in tensors.items()}
    edit_tensors(folder, changes)
    edit_json(folder / "config.json", quantization_config=settings)
    return {name: real for name, (_, real) in layers.items()}


def save_as_awq(folder, group_size=64, skip=()):
    def packed(fields):
        return _words(fields.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4).int()

    layers = {}
    for name, weight in _projections(folder, skip).items():
        codes, scales, zeros, real = _rounded(weight, torch.arange(weight.shape[1]) // group_size, 4, False)
        layers[name] = {"qweight": packed(codes), "qzeros": packed(zeros), "scales": scales.T}, real
    settings = {"bits": 4, "group_size": group_size, "zero_point": True, "version": "gemm"}
    return _store(folder, layers, {"quant_method": "awq", **settings, "modules_to_not_convert": list(skip)})


def save_as_gptq(folder, version="gptq", sym=True, desc_act=False, bits=4, group_size=64, skip=(), eight_bit=()):
    """With `desc_act="each"`, even layers that share their input have orders of their own."""
    layers, orders = {}, {}
    for name, weight in _projections(folder, skip).items():
        k, own_bits = weight.shape[1], 8 if any(part in name for part in eight_bit) else bits
        groups = torch.arange(k) // (k if group_size == -1 else group_size)
        if desc_act:
            block, layer, _ = name.rsplit(".", 2)
            shared_input = name if desc_act == "each" or layer in ("o_proj", "down_proj") else block
            groups = groups[orders.setdefault(shared_input, torch.randperm(k))]
        codes, scales, zeros, real = _rounded(weight, groups, own_bits, sym)
        qzeros = _words(zeros.T, own_bits) - (_words(torch.ones_like(zeros.T), own_bits) if version == "gptq" else 0)
        tensors = {"qweight": _words(codes, own_bits).int().T, "qzeros": qzeros.int(), "scales": scales.T}
        layers[name] = tensors | {"g_idx": groups.int(), "bias": torch.zeros(len(weight)).half()}, real
    settings = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": bool(desc_act)}
    return _store(folder, layers, {"quant_method": "gptq", **settings, "checkpoint_format": version})


def save_as_compressed_tensors(folder, scheme, skip=(), **weight_settings):
    """The package works on linear modules, so it gets a tree of those under the checkpoint's names."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams

    tree, weights = torch.nn.Module(), _projections(folder, skip)
    layers = {name.removesuffix(".weight"): torch.nn.Linear(*w.shape[::-1], bias=False) for name, w in weights.items()}
    for name, layer in layers.items():
        parts = name.split(".")
        for depth in range(1, len(parts)):
            if not hasattr(tree.get_submodule(".".join(parts[: depth - 1])), parts[depth - 1]):
                tree.set_submodule(".".join(parts[:depth]), torch.nn.Module())
        tree.set_submodule(name, layer)
        layer.weight.data = weights[f"{name}.weight"]
    preset = preset_name_to_scheme(scheme, ["Linear"])
    preset.weights = preset.weights.model_copy(update=weight_settings)
    apply_quantization_config(tree, QuantizationConfig(config_groups={"group_0": preset}, ignore=["lm_head"]))
    for layer in layers.values():
        down, across = layer.weight_scale.shape if layer.weight_scale.dim() == 2 else (1, 1)
        blocks = layer.weight.data.unflatten(1, (across, -1)).unflatten(0, (down, -1))
        scale, zero_point = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), preset.weights)
        layer.weight_scale.data = scale.view_as(layer.weight_scale).to(layer.weight_scale.dtype)
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.data = zero_point.view_as(layer.weight_zero_point)
        if hasattr(layer, "input_scale"):
            layer.input_scale.data.fill_(0.1)

    compressor = ModelCompressor.from_pretrained_model(tree)
    compressor.compress_model(tree)
    edit_tensors(folder, dict.fromkeys(weights) | {n: t.clone().contiguous() for n, t in tree.state_dict().items()})
    compressor.update_config(folder)
    compressor.decompress_model(tree)
    return {f"{name}.weight": layer.weight.data.float() for name, layer in layers.items()}
