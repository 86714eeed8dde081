"""The benchmarks that CI cannot run in full still work, at a tiny size. Their times are not judged."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def run_benchmark(name, *options):
    script = Path(__file__).parents[1] / "benchmarks" / name
    result = subprocess.run([sys.executable, script, *options], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def test_gpu_peers():
    out = run_benchmark("gpu_peers.py", "--device=cpu", "--sizes", "tiny", "tiny-Qwen3.5")
    rows = re.findall(r"^(decode, \w+|prefill, \w+|rms_norm)\b.*x$", out, re.MULTILINE)
    assert rows == ["decode, bf16", "decode, int8", "prefill, bf16", "rms_norm", "decode, bf16"]
    assert len(re.findall(r"^(the loss|attention|8 experts).*x +1x .*|^the delta rule .* 0.7x", out, re.MULTILINE)) == 4
    assert re.search(r"^LLM, 5 sampled requests.* tokens/s$", out, re.MULTILINE)


def test_host():
    assert re.search(r"^batch 2: .* ms a step$", run_benchmark("host.py", "--batches=2", "--rounds=1"), re.MULTILINE)


def test_throughput():
    out = run_benchmark("throughput.py", "--workload=tiny", "--dtypes=bfloat16")
    assert re.findall(r"^\w+[. ](generate\w*),.*x$", out, re.MULTILINE) == ["generate", "generate_batch"]


def test_delta_rule():
    assert re.search(r"^fusedops .*x +[\d.]+x$", run_benchmark("delta_rule.py", "--tokens=200"), re.MULTILINE)


def test_training():
    assert re.search(r"^full: speed .*x$", run_benchmark("training.py", "--tiny", "--only=full"), re.MULTILINE)


def test_serving(babbler):
    out = run_benchmark("serving.py", "--tiny", "--model", babbler)
    assert re.search(r"with a schema .*streaming clients .*after 100 requests: 0 pages held, 0 open", out, re.DOTALL)
    assert re.search(r"^one token: .* in the crowd$", out, re.MULTILINE)


def test_sliding_cache():
    out = run_benchmark("sliding_cache.py", "--tiny", "--tokens=2048", "--layers=6")
    # Five of the six layers hold a window of 512 and a step of 512, which is half of the tokens.
    assert re.search(r"^pages held: .*, 0\.5\dx\n.*^decode: ", out, re.MULTILINE | re.DOTALL)
