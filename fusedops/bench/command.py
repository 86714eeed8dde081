"""Runs the sections of the benchmark."""

import argparse
import tempfile
from pathlib import Path

import torch

from fusedops.bench import cases, decode, ops
from fusedops.bench.gpu import Gpu
from fusedops.bench.timing import Machine
from fusedops.checkpoints import hub
from fusedops.models.loader import seeded
from fusedops.models.loader.finding import resolve
from fusedops.models.loading import usable_device

SECTIONS = (*cases.TABLES, "model")


def run(args: argparse.Namespace) -> None:
    sections = args.only or [section for section in SECTIONS if section != "rows"]
    if "model" in sections:
        hub.require_models_extra()
    folder = None if args.model is None else resolve(args.model)
    torch.manual_seed(0)
    device = usable_device(args.device)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"--device must be cpu or cuda, got {args.device}")
    machine = Machine() if device.type == "cpu" else Gpu(device)
    print(f"{machine.describe()}, torch {torch.__version__}")
    limits = machine.time({}, rounds=25)
    peak = f"{machine.arithmetic} peak {limits.flops_per_second / 1e9:.0f} GFLOP/s"
    print(f"read bandwidth {limits.bytes_per_second / 1e9:.1f} GB/s, {peak}")

    for section in sections:
        for title, table in cases.TABLES.get(section, {}).items():
            ops.print_table(title, table, machine, with_compile=not args.no_compile)
    if "model" not in sections:
        return
    if folder is not None:
        decode.print_table(args.model, folder, machine)
        return
    with tempfile.TemporaryDirectory(prefix="fusedops-bench-") as scratch:
        seeded.write_seeded_checkpoint(Path(scratch), seeded.QWEN3_0_6B)
        decode.print_table("Seeded weights of Qwen3-0.6B's shape", Path(scratch), machine)
