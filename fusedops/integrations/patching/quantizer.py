"""`FusedOpsConfig`, with which `from_pretrained` packs each weight as it is read, and then patches the model."""

import ctypes
import mmap
import sys
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from fusedops.checker import Checker
from fusedops.integrations.patching.convert import patch
from fusedops.integrations.patching.frozen.plan import Plan
from fusedops.integrations.patching.shared_weight import Storage, packed_early
from fusedops.weights.formats import check_quant

_METHOD = "fusedops"
_MADV_PAGEOUT = 21  # Linux's number. It never loses data, whatever backs the pages.


@register_quantization_config(_METHOD)
class FusedOpsConfig(QuantizationConfigMixin):
    """For `from_pretrained(quantization_config=...)`, which then gives what `patch` would with `frozen=True`."""

    def __init__(self, quant: str | None = None, *, fused_loss: bool = False, quant_method: str = _METHOD) -> None:
        check = Checker("FusedOpsConfig")
        check_quant(check, quant)
        check.that(quant_method == _METHOD, f"quant_method must be {_METHOD!r}, got {quant_method!r}")
        self.quant, self.fused_loss = quant, fused_loss
        self.quant_method: Any = quant_method


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    quantization_config: Any

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        places = set(device_map.values()) if isinstance(device_map, dict) else set()
        is_one_device = len(places) <= 1 and "disk" not in places
        Checker("FusedOpsConfig").that(is_one_device, f"device_map must name one device, got {device_map}")

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        # The plan depends on the ties, which transformers makes only after loading.
        for target, source in model.all_tied_weights_keys.items():
            module, _, attribute = target.rpartition(".")
            setattr(model.get_submodule(module), attribute, model.get_parameter_or_buffer(source))
        self.packing = _Packing(Plan(model, self.quantization_config.quant), model.all_tied_weights_keys)

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self.packing.storages

    def get_quantize_ops(self) -> ConversionOps:
        return self.packing

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        """The result saves as a float model, and so must not claim to be a quantised one."""
        conversions = model._weight_conversions  # `save_pretrained` reverses them, to give the checkpoint's names.
        self.remove_quantization_config(model)
        model._weight_conversions = conversions
        for conversion in conversions:
            conversion.quantization_operation = None
        for module in model.modules():
            vars(getattr(module, "config", module)).pop("_is_quantized", None)
        self.packing.restore_unplanned(model, Plan(model, self.quantization_config.quant))
        return patch(model, self.quantization_config.quant, frozen=True, fused_loss=self.quantization_config.fused_loss)

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True


class _Packing(ConversionOps):
    """Packs a weight, and gives the loader a parameter that stands for it."""

    def __init__(self, plan: Plan, ties: dict[str, str]) -> None:
        self.storages = plan.weights
        self.tied_to: dict[str, list[str]] = defaultdict(list)
        for target, source in ties.items():
            self.tied_to[source].append(target)
            self.tied_to[target].append(source)

    def convert(self, input_dict: dict[str, Any], *_: Any, model: Any = None, **__: Any) -> dict[str, Any]:
        return {
            name: self._stand_in(model, name, value[0] if isinstance(value, list) else value)
            if name in self.storages
            else value
            for name, value in input_dict.items()
        }

    def _stand_in(self, model: Any, name: str, weight: Tensor) -> torch.nn.Parameter:
        Checker("FusedOpsConfig").shape(name, weight, model.get_parameter(name).shape, "that of the layer")
        packed = self.storages[name].pack(weight)
        _release_pages(weight)
        # transformers ties two weights of a checkpoint only if they are equal, so their stand-ins must tell it so.
        earlier = (packed_early.get(model.get_parameter(other)) for other in self.tied_to.get(name, ()))
        differs = any(other is not None and not _are_equal(other, packed) for other in earlier)
        stand_in = torch.nn.Parameter(weight.new_full((), differs).expand(weight.shape), requires_grad=False)
        packed_early[stand_in] = packed
        return stand_in

    def restore_unplanned(self, model: Any, plan: Plan) -> None:
        """A checkpoint can undo a tie that its config has, and `patch` may then leave a weight that was packed."""
        planned = plan.weights
        for name, parameter in model.named_parameters():
            if parameter in packed_early and planned.get(name) != self.storages[name]:
                storage: Storage = self.storages[name]
                parameter.data = storage.from_rows(packed_early.pop(parameter).dequantize()).to(parameter.dtype)


def _are_equal(first: Any, second: Any) -> bool:
    pairs = zip(first.buffers(), second.buffers(), strict=True)
    return all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in pairs)


def _release_pages(weight: Tensor) -> None:
    """The loader maps the whole file, and every page that was read would count as ours until it ends."""
    if sys.platform == "linux" and weight.is_cpu:
        start = weight.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(weight.nbytes), _MADV_PAGEOUT)
