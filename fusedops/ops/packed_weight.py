"""Saved weights name `fusedops.ops.packed_weight._rebuild` as their loader, so this path must stay importable."""

from fusedops.weights.packed_weight import _rebuild

__all__ = ["_rebuild"]
