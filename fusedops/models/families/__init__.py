"""The families of models that load, by transformers' `model_type`."""

from fusedops.models.families import llama, qwen3

FAMILIES = qwen3.FAMILIES | llama.FAMILIES
