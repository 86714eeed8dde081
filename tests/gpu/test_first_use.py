"""The check on first use, in processes of their own on the pretend GPU, with faults planted in its kernels."""

import json
import os
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
import torch

from fusedops import gpu as tables
from fusedops.gpu_check import jobs
from fusedops.native import first_use
from fusedops.native.first_use import LIBRARY, Verdict

from . import emulator

pytestmark = pytest.mark.vendor("cuda")
HERE = Path(__file__).parent
SUITES = {table.suite for table in tables.TABLES.values()}
ENTRIES = [
    f"{table.name}/{entry}"
    for table in tables.TABLES.values()
    for entry in list(table.entries)[:-1]
    if table.suite == LIBRARY
]
KERNELS = [first_use.GENERAL, first_use.LEAN, first_use.LEAN_PLANES, first_use.LEAN_CACHE_WRITE]
TIMINGS = ["timing of the GEMMs", "timing of attention"]


class User:
    """Each has a GPU of another name, and so verdicts of its own."""

    def __init__(self):
        self.name = f"H100 {uuid.uuid4()}"
        with emulator.machine("cuda"):
            self.paths = {suite: first_use.path_of(suite, self.name) for suite in SUITES}
        self.path = self.paths[LIBRARY]
        for suite in SUITES - {LIBRARY}:
            Verdict(is_complete=True).write(self.paths[suite])

    def has_checked_all_but(self, job):
        """The Hopper GEMM has been timed as fastest, so it would serve if it passed."""
        ranking = {f"{self.name}, 4 bits, 64 rows by 64 x 128": ["hopper", "general"]}
        Verdict([each for each in (*KERNELS, *ENTRIES, *TIMINGS) if each != job], rankings=ranking).write(self.path)

    def run(self, faulty="", hangs=False, seconds="", strict=""):
        environment = os.environ | {
            "PRETEND_GPU": json.dumps([self.name, faulty, hangs]),
            "PYTHONPATH": os.pathsep.join(map(str, [HERE / "first_use", HERE.parent, *sys.path])),
            "FUSEDOPS_GPU_CHECK": seconds,
            "FUSEDOPS_STRICT": strict,
        }
        command = [sys.executable, HERE / "first_use" / "user.py"]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(result.stderr)
        report = json.loads(result.stdout)
        assert max(report[kind]["error"] for kind in ("int4", "int5")) < 0.01
        return report | {"has_checked": "checking the library kernels" in result.stderr}


@pytest.fixture
def user():
    yield (user := User())
    for path in user.paths.values():
        for file in path.parent.glob(f"{path.stem}.*"):
            file.unlink()


def test_the_whole_check_finds_the_one_fault_and_keeps_the_fastest_entries(user):
    report = user.run("LeanPlanesGemm", seconds="600")
    verdict = Verdict.read(user.path)
    assert list(verdict.faults) == [first_use.LEAN_PLANES], user.path.with_suffix(".log").read_text()
    assert {*verdict.passed, *verdict.faults} == {*KERNELS, *ENTRIES, *TIMINGS}
    assert report["int4"]["kernels"] == ["StageInputs", "HopperGemm"]
    assert report["int5"]["kernels"] == ["StreamingGemm"]
    assert verdict.rankings[f"{user.name}, attention over one prompt"] == ["cudnn", "flash"]
    assert "FAILED: lean planes: ArithmeticError: result 0 is wrong by" in report["info"]
    assert "4 bits, 64 rows by 64 x 128: hopper, " in report["info"]


@pytest.mark.parametrize(("hangs", "symptom"), [(False, "is wrong by"), (True, "no answer in 2 s")])
def test_a_faulty_entry_is_left_out_with_one_warning(user, hangs, symptom):
    user.has_checked_all_but("gemm/hopper")
    report = user.run("HopperGemm", hangs, seconds="2" if hangs else "")
    (warning,) = report["warnings"]
    assert all(part in warning for part in ("gemm/hopper", symptom, f"send us {user.path.with_suffix('')}"))
    assert (report["has_checked"], report["int4"]["kernels"]) == (True, ["TiledGemm"])
    assert report["int5"]["kernels"] == ["LeanPlanesGemm"]
    assert "(hopper), vendor_fp8" in report["info"]


def test_a_cached_fault_is_an_error_if_strict(user):
    Verdict(faults={"gemm/hopper": "it hung"}, is_complete=True).write(user.path)
    with pytest.raises(
        RuntimeError, match=r"BuildError: these failed their check on this GPU: gemm/hopper \(it hung\)"
    ) as error:
        user.run(strict="1")
    assert "checking" not in str(error.value)


def test_without_sound_general_kernels_the_ops_run_as_pytorch(user):
    Verdict(faults={first_use.GENERAL: "it hung"}, is_complete=True).write(user.path)
    code = "from fusedops import native; print(native.why_no_kernels('cuda'))"
    environment = os.environ | {
        "PRETEND_GPU": json.dumps([user.name, "", False]),
        "PYTHONPATH": os.pathsep.join(map(str, [HERE / "first_use", HERE.parent, *sys.path])),
        "FUSEDOPS_GPU_CHECK": "",
        "FUSEDOPS_STRICT": "",
    }
    printed = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True).stdout
    assert printed == "the CUDA kernels failed their check on this GPU: it hung\n"


@pytest.mark.parametrize("suite", sorted(SUITES - {LIBRARY}))
def test_the_training_ops_pass_their_trials(training_gpu, tmp_path, suite):
    jobs.run(suite, tmp_path / "verdict.json", torch.device(training_gpu, 0))
    own = [table for table in tables.TABLES.values() if table.suite == suite]
    entries = [f"{table.name}/{entry}" for table in own for entry in list(table.entries)[:-1]]
    assert Verdict.read(tmp_path / "verdict.json") == Verdict(entries, is_complete=True)


def test_every_table_has_trials():
    assert set(jobs.TRIALS) == set(tables.TABLES)


@pytest.mark.parametrize("setting", ["yes", "-1", "nan"])
def test_a_bad_time_limit_is_refused(monkeypatch, setting):
    monkeypatch.setenv("FUSEDOPS_GPU_CHECK", setting)
    with pytest.raises(ValueError, match="must be a number of seconds"):
        first_use.verdict(LIBRARY)
