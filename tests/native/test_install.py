"""Both ways to build, from a package that is installed outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support.checkpoints import SMOLLM2

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


@pytest.fixture
def source(tmp_path):
    """A copy, so that the build leaves nothing in the checkout."""
    return shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout, result.stderr


def pip(*arguments):
    run(sys.executable, "-m", "pip", *arguments, "--no-deps", "--no-cache-dir")


def run_installed(site, *arguments, **environment):
    # ninja is not on this PATH, as when a virtual environment is used without being activated.
    environment |= {"PYTHONPATH": str(site), "FUSEDOPS_CACHE_DIR": str(site.parent / "cache"), "PATH": os.defpath}
    return run(sys.executable, *arguments, cwd=site.parent, env=os.environ | environment)


def generate(site, **environment):
    arguments = ("generate", "--model", SMOLLM2, "--prompt", "What is the capital of France?")
    return run_installed(site, site / "bin" / "fusedops", *arguments, **environment)


def test_a_wheel_built_with_torch_needs_no_compiler(source, tmp_path):
    pip("wheel", "--no-build-isolation", "--wheel-dir", tmp_path, source)
    (wheel,) = tmp_path.glob("fusedops-*-abi3-*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"fusedops"}
    sources = (
        "csrc/cpu/isa/simd.h",
        "kernels_cuda/kernels.cu",
        "kernels_hip/kernels.hip",
        "kernels_ascend/__init__.py",
    )
    assert {f"fusedops/{source}" for source in sources} <= set(names)
    pip("install", "--target", tmp_path / "site", wheel)
    assert "Paris" in generate(tmp_path / "site", CXX="absent")[0]
    assert not (tmp_path / "cache").exists()


def test_a_git_install_builds_on_first_use_even_inside_a_trace(source, tmp_path):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for arguments in (("init",), ("add", "."), (*identity, "commit", "--no-gpg-sign", "-m", "test")):
        run("git", *arguments, cwd=source)
    site = tmp_path / "site"
    pip("install", "--target", site, f"git+{source.as_uri()}")
    shutil.rmtree(source)
    assert not list(site.rglob("*.so"))

    code = (
        "import torch, fusedops; print(fusedops.native.recipe.ROOT);"
        " print(torch.compile(fusedops.rms_norm, backend='aot_eager', fullgraph=True)(torch.full((2,), 3.0), eps=0.0))"
    )
    out, err = run_installed(site, "-c", code)
    assert out == f"{site / 'fusedops'}\ntensor([1., 1.])\n"
    assert "building the CPU kernels" in err
    assert "Warning" not in err
    out, err = generate(site)
    assert "Paris" in out
    assert "building" not in err
