"""`fusedops.patch`, which converts a transformers model in place."""

from fusedops.integrations.patching.convert import patch

__all__ = ["patch"]
