"""Checks an accelerator in under ten minutes, with no network: the build, the tests, memcheck and the benchmark.

Every part runs even if an earlier one failed, and all that they print goes into one report.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).parents[1]
ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
    "PYTHONUNBUFFERED": "1",
    "HF_HUB_OFFLINE": "1",
    "EXAMPLES": "15",
}


class Part(NamedTuple):
    name: str
    command: list[str]
    environment: dict[str, str] | None = None


class Outcome(NamedTuple):
    name: str
    verdict: str
    seconds: float
    output: str


def run(part, deadline):
    start = time.monotonic()
    try:
        process = subprocess.Popen(
            part.command, cwd=ROOT, env=ENVIRONMENT | (part.environment or {}), stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT, text=True, errors="replace", start_new_session=True,
        )  # fmt: skip
    except FileNotFoundError:
        return Outcome(part.name, "FAILED", 0, f"{part.command[0]} is not on PATH\n")
    try:
        output = process.communicate(timeout=max(deadline - start, 1))[0]
        verdict = "FAILED" if process.returncode else "passed"
    except BaseException as error:
        os.killpg(process.pid, signal.SIGKILL)  # With its workers and compilers.
        if not isinstance(error, subprocess.TimeoutExpired):
            raise
        output, verdict = process.communicate()[0], "OUT OF TIME"
    return Outcome(part.name, verdict, time.monotonic() - start, output)


def stages_for(device):
    """The parts of a stage run side by side. Each stage comes with the share of the time by which it must end."""
    python, pytest = [sys.executable, "-m"], [sys.executable, "-m", "pytest", "--tb=short", "-k", device]
    builds = [Part(f"{name} build", [*python, "fusedops", "build", f"--device={name}"]) for name in ("cpu", "cuda")]
    workers = f"--numprocesses={min(os.cpu_count(), 8)}"
    checks = [
        Part("tests", [*pytest, workers, "tests/models", "tests/engine", "tests/ops", "tests/compile"]),
        Part("tests of streams and graphs", [*python, "pytest", "--tb=short", "tests/native/test_devices.py"]),
    ]
    if device == "npu":
        return [(0.2, builds[:1]), (1, checks)]
    if not torch.version.hip:
        # With PyTorch's cache, a stray access would land inside one of its large blocks and go unseen.
        memcheck = ["compute-sanitizer", "--error-exitcode=1", "--target-processes=all", *pytest]
        files = [f"tests/ops/test_{name}.py" for name in ("cases", "sample_tokens", "routing")]
        checks.append(Part("memcheck", [*memcheck, workers, *files], {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}))
    peers = Part("benchmark", [sys.executable, "benchmarks/gpu_peers.py", "--no-ops", "--no-tuning"])
    return [(0.35, builds), (0.65, checks), (1, [peers])]


def check(stages, seconds, report):
    """Returns whether every part passed. The report is rewritten after each stage, so an interrupt keeps the rest."""
    start, outcomes = time.monotonic(), []
    for share, parts in stages:
        with ThreadPoolExecutor() as pool:
            outcomes += pool.map(run, parts, [start + share * seconds] * len(parts))
        summary = "".join(f"{each.name:30}{each.verdict:14}{each.seconds:5.0f} s\n" for each in outcomes)
        report.parent.mkdir(parents=True, exist_ok=True)
        report.write_text(summary + "".join(f"\n==== {each.name} ====\n{each.output}" for each in outcomes))
    print(f"{summary}\nThe report is in {report}")
    return all(each.verdict == "passed" for each in outcomes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=9.5, help="a part that outlasts its share is stopped")
    parser.add_argument("--report", type=Path, default=ROOT / "build" / "device-report.txt")
    args = parser.parse_args()
    if not (device := torch.accelerator.current_accelerator(check_available=True)):
        sys.exit(
            f"the torch of {sys.executable} sees no accelerator; choose another with `make check-device PYTHON=...`"
        )
    info = Part("machine", [sys.executable, "-m", "fusedops", "info"])
    *earlier, (share, last) = stages_for(device.type)
    sys.exit(not check([*earlier, (share - 0.02, last), (1, [info])], 60 * args.minutes, args.report))


if __name__ == "__main__":
    main()
