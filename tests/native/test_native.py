"""Building, loading and falling back, each in a process of its own."""

import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch

import fusedops
from fusedops import native
from fusedops.native import recipe
from fusedops.native.recording import Recording

CPU = recipe.Recipe("cpu")
NORM = "import torch, fusedops; print(fusedops.rms_norm(torch.full((2,), 3.0), eps=0.0).tolist())"


def start(code, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", code],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def finish(process, status=0):
    out, err = process.communicate(timeout=300)
    assert process.returncode == status, err
    return out, err


@pytest.fixture
def small_build(tmp_path):
    """Code that builds a one-line library by the real path, in a second rather than half a minute."""
    (tmp_path / "source files" / "csrc").mkdir(parents=True)
    (tmp_path / "source files" / "csrc" / "only.cpp").write_text("#include <vector>\nstd::vector<int> numbers(3);\n")
    return (
        "import pathlib; from fusedops import native;"
        f" native.recipe.ROOT = pathlib.Path({str(tmp_path / 'source files')!r}); print(native.load())"
    )


def test_import_builds_nothing_and_loads_no_extra(tmp_path):
    code = (
        "import sys, fusedops; print({'triton', 'transformers', 'huggingface_hub', 'torch._dynamo'} & set(sys.modules))"
    )
    assert finish(start(code, FUSEDOPS_CACHE_DIR=tmp_path / "cache")) == ("set()\n", "")
    assert not (tmp_path / "cache").exists()


@pytest.mark.slow
def test_four_first_uses_at_once_after_a_killed_build(tmp_path, small_build):
    cache = tmp_path / "the cache"
    killed = start(small_build, FUSEDOPS_CACHE_DIR=cache)
    while not list(cache.glob("*/build.ninja")):
        assert killed.poll() is None
        time.sleep(0.005)
    os.killpg(killed.pid, signal.SIGKILL)
    finish(killed, -signal.SIGKILL)
    assert not list(cache.glob("*.so"))

    results = [finish(process) for process in [start(small_build, FUSEDOPS_CACHE_DIR=cache) for _ in range(4)]]
    (library,) = cache.glob("*.so")
    assert [out for out, _ in results] == [f"{library}\n"] * 4
    assert sum("building the CPU kernels" in err for _, err in results) == 1
    assert not [path for path in cache.iterdir() if path.is_dir()]


@pytest.mark.slow
def test_a_source_that_does_not_compile_names_its_log(tmp_path, small_build):
    (tmp_path / "source files" / "csrc" / "only.cpp").write_text("not C++")
    _, err = finish(start(small_build, FUSEDOPS_CACHE_DIR=tmp_path), 1)
    (log,) = tmp_path.glob("*.log")
    assert f"see {log}" in err
    assert "only.cpp" in log.read_text()


def test_the_cache_key_follows_sources_flags_and_compiler(tmp_path, monkeypatch):
    names = [native.build.cached_library(CPU)]
    shutil.copytree(recipe.ROOT / "csrc", tmp_path / "csrc")
    monkeypatch.setattr(recipe, "ROOT", tmp_path)
    assert native.build.cached_library(CPU) == names[0]
    (tmp_path / "csrc" / "cpu" / "simd.h").write_text("")
    names.append(native.build.cached_library(CPU))
    monkeypatch.setattr(recipe, "FLAGS", ("-O1",))
    names.append(native.build.cached_library(CPU))
    monkeypatch.setenv("CXX", "echo another compiler")
    assert len({*names, native.build.cached_library(CPU)}) == 4


def test_without_a_compiler_the_fallback_warns_once_or_raises(tmp_path):
    environment = {"CXX": tmp_path / "absent", "FUSEDOPS_CACHE_DIR": tmp_path}
    code = f"import warnings; warnings.simplefilter('always'); {NORM}; fusedops.swiglu(torch.ones(2))"
    code += "; from fusedops import cli; cli.main(['info'])"
    lenient, strict = start(code, FUSEDOPS_STRICT=0, **environment), start(code, **environment)
    out, err = finish(lenient)
    assert out.startswith("[1.0, 1.0]\n")
    assert "cpu: plain PyTorch, because the C++ compiler" in out
    assert err.count("FallbackWarning: fusedops is falling back") == 1
    assert "absent' does not run" in err
    assert "RuntimeError: rms_norm: FUSEDOPS_STRICT forbids" in finish(strict, 1)[1]


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert "set FUSEDOPS_CACHE_DIR" in finish(start(NORM, FUSEDOPS_CACHE_DIR=tmp_path / "file"), 1)[1]


def test_an_instruction_set_that_cannot_run(monkeypatch):
    monkeypatch.setenv("FUSEDOPS_CPU_ISA", "sse1")
    with pytest.raises(ValueError, match=r"FUSEDOPS_CPU_ISA must be .*portable.*, got 'sse1'"):
        native.select_cpu_isa()


def test_a_recording_replays_on_new_values_and_refuses_what_it_missed():
    native.load()
    x = torch.randn(4, 8)
    recording = Recording(lambda: fusedops.swiglu(fusedops.rms_norm(x)))
    x.normal_()
    recording.replay()
    assert torch.equal(recording.result, fusedops.swiglu(fusedops.rms_norm(x)))
    with pytest.raises(RuntimeError, match="cannot be replayed"):
        Recording(lambda: fusedops.rms_norm(x.T)).replay()


@pytest.mark.parametrize(
    "torch_op", [lambda x: x * 2, torch.Tensor.zero_, lambda x: x.T.reshape(-1), torch.Tensor.half]
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_recording_refuses_a_pytorch_kernel(mode, torch_op):
    x = torch.randn(4, 8)
    with mode(), pytest.raises(RuntimeError, match="a recording cannot hold PyTorch's aten::"):
        Recording(lambda: fusedops.rms_norm(torch_op(fusedops.rms_norm(x))))


def test_a_recording_does_not_replay_on_memory_that_has_moved():
    x = torch.randn(4, 8)
    recording = Recording(lambda: fusedops.rms_norm(x))
    assert recording.replay()
    x.share_memory_()
    assert not recording.replay()


def test_recordings_can_share_their_activations():
    x, y = torch.randn(4, 8), torch.randn(2, 8)
    first = Recording(lambda: fusedops.rms_norm(x))
    second = Recording(lambda: fusedops.rms_norm(y), first)
    assert first.result.data_ptr() == second.result.data_ptr()
    del first
    second.replay()
    assert torch.equal(second.result, fusedops.rms_norm(y))


@pytest.mark.slow
def test_a_cached_library_that_was_cut_short_is_built_again(tmp_path, small_build):
    finish(start(small_build, FUSEDOPS_CACHE_DIR=tmp_path))
    (library,) = tmp_path.glob("*.so")
    os.truncate(library, 5000)
    assert "building the CPU kernels" in finish(start(small_build, FUSEDOPS_CACHE_DIR=tmp_path))[1]


@pytest.mark.slow
def test_a_library_that_builds_but_does_not_load_gives_the_loaders_reason(tmp_path, small_build):
    (tmp_path / "source files" / "csrc" / "only.cpp").write_text("extern int absent; int copy = absent;")
    _, err = finish(start(small_build, FUSEDOPS_CACHE_DIR=tmp_path), 1)
    assert "were built, but do not load" in err
    assert "undefined symbol: absent" in err


def test_the_hosts_flags_change_nothing_in_a_hip_build():
    def settings(flags):
        return {flag.partition("=")[0] if flag[1] == "f" else "-O": flag for flag in flags if flag[1] in "fO"}

    hip = recipe.Recipe("hip")
    assert settings(hip.host_flags() + hip.device_flags()) == settings(hip.device_flags())
