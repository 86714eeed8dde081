"""`fusedops info` and `fusedops build`."""

import argparse
import os

import torch

from fusedops import __version__, gpu, native
from fusedops.checker import is_strict
from fusedops.native import first_use
from fusedops.ops.registry import CPU_OPS, OPS

_COMPOSED = ("fused_experts", "linear_cross_entropy")  # On every device.


def _device_types() -> list[str]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return ["cpu"] if accelerator is None else ["cpu", accelerator.type]


def build(args: argparse.Namespace) -> None:
    for device in [args.device] if args.device else _device_types():
        if device in ("cpu", "cuda"):  # Triton compiles Ascend's as they are launched.
            print(native.load(device))


def _origin(device: str) -> tuple[str, str]:
    """What the device's kernels are called, and why they serve it."""
    if device == "npu":
        return "Triton-Ascend", "torch_npu is installed"
    built = "at install time" if native.installed_library(device) else "on first use"
    library = f"\nlibrary: {native.load(device)}, built {built}"
    if device == "cuda":
        return native.gpu.backend().upper(), f"torch is built for it{library}"
    chosen = "FUSEDOPS_CPU_ISA names it" if os.environ.get("FUSEDOPS_CPU_ISA") else "it is the best that runs here"
    return native.select_cpu_isa(), chosen + library


def run(args: argparse.Namespace) -> None:
    print(f"fusedops {__version__}, torch {torch.__version__}, {torch.get_num_threads()} threads")
    for device in _device_types():
        if reason := native.why_no_kernels(device):
            name = server = "nothing (FUSEDOPS_STRICT is set)" if is_strict() else "plain PyTorch"
        else:
            name, reason = _origin(device)
            server = f"native {name} kernel"
        print(f"\n{device}: {name}, because {reason}")
        is_on_ascend = device == "npu" and server.startswith("native")
        for op in sorted([*OPS, *CPU_OPS, *_COMPOSED]):
            if op in CPU_OPS and device != "cpu":
                print(f"  {op:28}the vendor's, through PyTorch")
            elif op in _COMPOSED or (is_on_ascend and native.ascend.is_composition(op)):
                print(f"  {op:28}a composition of other ops")
            else:
                print(f"  {op:28}{server}")
        if device == "cuda" and server.startswith("native"):
            _print_tables()


def _print_tables() -> None:
    """This runs any part of the first-use check that has not run yet."""
    print("\nWhere a GPU has a choice, the first of these that suits the arguments runs:")
    for name, table in sorted(gpu.TABLES.items()):
        print(f"  {name:28}{', '.join(entry if table.may_run(entry) else f'({entry})' for entry in table.entries)}")
    verdicts = [first_use.verdict(suite) for suite in sorted({table.suite for table in gpu.TABLES.values()})]
    if None in verdicts:
        print("Nothing has been checked or timed on this GPU, because FUSEDOPS_GPU_CHECK is 0.")
        return
    print("Those in brackets are not for this GPU, or have failed their check on it.")
    if isinstance(reason := first_use.hopper_library(), str):
        print(f"There is no Hopper GEMM, because {reason}.")
    for verdict in filter(None, verdicts):
        for job in verdict.passed:
            print(f"  passed: {job}")
        for job, fault in verdict.faults.items():
            print(f"  FAILED: {job}: {fault}")
        for contest, ranking in verdict.rankings.items():
            print(f"  fastest first, on {contest}: {', '.join(ranking)}")
