"""One decoder for Qwen3, Qwen3-MoE, Qwen2 and Llama, assembled from the fused ops. Needs the `models` extra."""

from fusedops.models.cache import KVCache
from fusedops.models.checkpoints.default import default_checkpoint
from fusedops.models.loading import load
from fusedops.models.model import Model

__all__ = ["KVCache", "Model", "default_checkpoint", "load"]
