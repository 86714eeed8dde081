"""`make check-device`, as far as a machine without an accelerator can try it."""

import subprocess
import sys

import check_device
import pytest
from check_device import Part


def test_it_goes_on_after_a_failure_and_writes_one_report(tmp_path):
    def python(name, code):
        return Part(name, [sys.executable, "-c", code])

    stages = [
        (1, [python("first", "exit('broken')"), Part("second", ["no-such-tool"])]),
        (0, [python("third", "import time; time.sleep(99)")]),
        (1, [python("fourth", "print('figures')")]),
    ]
    assert not check_device.check(stages, 60, tmp_path / "report.txt")
    report = (tmp_path / "report.txt").read_text()
    assert [line[30:44].strip() for line in report.splitlines()[:4]] == ["FAILED", "FAILED", "OUT OF TIME", "passed"]
    assert all(text in report for text in ("broken", "no-such-tool is not on PATH", "figures"))


@pytest.mark.slow
def test_every_command_of_a_gpus_check_takes_its_arguments():
    for _, parts in check_device.stages_for("cuda"):
        for part in parts:
            command = part.command[part.command.index(sys.executable) :]
            result = subprocess.run([*command, "--help"], cwd=check_device.ROOT, capture_output=True, text=True)
            assert result.returncode == 0, result.stderr
            assert all((check_device.ROOT / word).exists() for word in command if word.startswith("tests/"))
