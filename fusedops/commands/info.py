"""`fusedops info` and `fusedops build`."""

import argparse
import os

import torch

from fusedops import __version__, native
from fusedops.ops.registry import OPS, is_strict


def build(args: argparse.Namespace) -> None:
    print(native.load())


def run(args: argparse.Namespace) -> None:
    print(f"fusedops {__version__}, torch {torch.__version__}, {torch.get_num_threads()} threads")
    devices = ["cpu"]
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        devices.append(accelerator.type)
    for device in devices:
        if reason := native.why_no_kernels(device):
            server = "nothing (FUSEDOPS_STRICT is set)" if is_strict() else "plain PyTorch"
            print(f"\n{device}: {server}, because {reason}")
        else:
            server = f"native {native.select_cpu_isa()} kernel"
            chosen = (
                "FUSEDOPS_CPU_ISA names it" if os.environ.get("FUSEDOPS_CPU_ISA") else "it is the best that runs here"
            )
            built = "at install time" if native.installed_library() else "on first use"
            print(f"\n{device}: {native.select_cpu_isa()}, because {chosen}\nlibrary: {native.load()}, built {built}")
        for name in sorted(OPS):
            print(f"  {name:28}{server}")
