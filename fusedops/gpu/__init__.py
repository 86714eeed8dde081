"""For each op that has a choice of GPU kernels, the table that makes it. Start at table.py."""

from fusedops.gpu.table import TABLES, Entry, Table, forced, launches

__all__ = ["TABLES", "Entry", "Table", "forced", "launches"]
