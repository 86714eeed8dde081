"""The families of models that load, by transformers' `model_type`."""

from fusedops.models.families import llama, qwen3, qwen3_5

FAMILIES = qwen3.FAMILIES | qwen3_5.FAMILIES | llama.FAMILIES
