"""Decoders for Qwen, Llama, Gemma, gpt-oss and more, assembled from the fused ops. Needs the `models` extra."""

from fusedops.models.cache import KVCache
from fusedops.models.loader.finding import default_checkpoint
from fusedops.models.loading import load
from fusedops.models.model import Model

__all__ = ["KVCache", "Model", "default_checkpoint", "load"]
