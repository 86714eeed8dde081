"""Every kernel through the vendor's compiler, with the project's flags, and what is in its machine code."""

import os
import re
import sys

import pytest
import torch
from torch.utils import cpp_extension

from fusedops.native import recipe

from .toolchains import cuda_home, find, run

MATRIX_KERNELS = ("StreamingGemm", "TiledGemm", "MatrixWgrad", "MatrixAttention", "LeanGemm")
ROW_KERNELS = (
    "RmsNorm",
    "RopeRepeat",
    "CacheWrite",
    "Swiglu",
    "SwigluBackward",
    "Fp8Quant",
    "PlaceRoutes",
    "Combine",
    "SampleTokens",
    "QuantizeRows",
)
LEAN_ROW_KERNELS = (
    "LeanAttention",
    "LeanConvStep",
    "LeanDeltaStep",
    "LeanSigmoidGate",
    "LeanRmsNorm",
    "LeanRopeRepeat",
    "LeanSwiglu",
)
STRIDED = "Weights)1"  # The GEMMs that gather their weights.


def check_instructions(kernels, matrix, wide_load):
    """`kernels` maps mangled names to code."""
    names = run("c++filt", *kernels).splitlines()
    for family in (*MATRIX_KERNELS, *ROW_KERNELS, *LEAN_ROW_KERNELS):
        members = {
            name: code
            for name, code in zip(names, kernels.values(), strict=True)
            if re.search(rf"enter(_lean)?<[\w:]*:{family}\b", name)
        }
        assert members, family
        for name, code in members.items():
            assert family not in MATRIX_KERNELS or re.search(matrix, code), name
            assert STRIDED in name or re.search(wide_load, code), name


def lean_kernels(kernels):
    """By readable name."""
    names = run("c++filt", *kernels).replace("fusedops::gpu::", "").splitlines()
    lean = {name: code for name, code in zip(names, kernels.values(), strict=True) if "enter_lean<" in name}
    assert len(lean) > 50
    return lean


def most_instructions(name):
    if "LeanGemm" in name:
        return 1000 if "Weights)0" in name else 1800
    limits = {"LeanAttention": 3000, "LeanDeltaStep": 1200, "LeanSwiglu": 700, "LeanRmsNorm": 400}
    return next((limit for family, limit in limits.items() if family in name), 600)


def check_lean_sass(kernels, overlaps):
    for name, code in lean_kernels(kernels).items():
        instructions = [line for line in re.findall(r"/\*[0-9a-f]{4,}\*/ +(.*?) *;", code) if line != "NOP"]
        assert 100 < len(instructions) < most_instructions(name), name
        # PREEXIT lets the next kernel start, and ACQBULK waits. A read-only load could be moved above the wait.
        assert ("PREEXIT" in code, "ACQBULK" in code) == (overlaps, overlaps), name
        assert not re.search(r"LDG\S*\.CONSTANT", code), name
        if overlaps:
            early = code[: code.index("ACQBULK")]
            assert not re.search(r"\b(STG|ATOMG|REDG?)\b", early), name
            assert re.search("Lean(Attention|Gemm|ConvStep|DeltaStep)", name) or "LDG" not in early, name


def check_no_64_bit_division(kernels, division):
    """Some general kernel has one, which shows that the pattern would find it."""
    assert any(re.search(division, code) for code in kernels.values())
    assert [name for name, code in lean_kernels(kernels).items() if re.search(division, code)] == []


def nvcc(*arguments):
    cuda = recipe.Recipe("cuda")
    flags = (*cpp_extension.COMMON_NVCC_FLAGS, *cuda.device_flags(), *recipe.include_flags(), "-Werror=all-warnings")
    return run(find("nvcc"), *flags, recipe.ROOT / cuda.device_source(), *arguments)


LOAD = """
import torch
from fusedops import native
from fusedops.ops.registry import OPS

print(native.load("cuda"))
for name in [*(f"fusedops::{name}" for name in OPS), "fusedops_vendor::quantize_rows"]:
    assert torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA"), name
"""


def built_as_on_first_use(architecture, folder):
    """The whole library, which is compiled, linked and loaded against a CUDA build of torch."""
    assert torch.version.cuda, "this needs a CUDA build of torch, which `make check-cuda` installs"
    environment = {
        "TORCH_CUDA_ARCH_LIST": architecture,
        "CUDA_HOME": str(cuda_home(folder)),
        "NVCC_APPEND_FLAGS": f"--keep --keep-dir={folder} -Werror=all-warnings",
        "FUSEDOPS_CACHE_DIR": str(folder),
    }
    return run(sys.executable, "-c", LOAD, env=os.environ | environment).splitlines()[-1]


@pytest.mark.vendor("cuda")
@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "sm_120"])
def test_cuda(target, tmp_path):
    if target == "sm_90":  # The host's code is the same for every target.
        binary = built_as_on_first_use("9.0", tmp_path)
    else:
        nvcc(f"-arch={target}", "--keep", f"--keep-dir={tmp_path}", "-cubin", "-o", binary := tmp_path / "kernels.o")
    # Registers spill to the stack.
    usage = re.findall(r"Function (\S+):\n.* STACK:(\d+)", run(find("cuobjdump"), "-res-usage", binary))
    assert [name for name, stack in usage if int(stack)] == []

    disassembler = {"NVDISASM_PATH": os.path.dirname(find("nvdisasm"))}
    listing = run(find("cuobjdump"), "-sass", binary, env=os.environ | disassembler)
    kernels = dict(part.split("\n", 1) for part in listing.split("Function : ")[1:])
    assert len(kernels) == len(usage)
    check_instructions(kernels, r"HMMA\.16816\.F32", r"LDG\.E(\.\w+)*\.128")
    check_lean_sass(kernels, overlaps=target != "sm_80")
    # In SASS a division is a call without a name, so this reads the PTX that it was made from.
    entries = next(tmp_path.glob("*.ptx")).read_text().split(".entry ")[1:]
    check_no_64_bit_division(dict(entry.split("(", 1) for entry in entries), r"\b(div|rem)\.[su]64")


@pytest.mark.vendor("cuda")
def test_an_older_cuda_target_in_the_list_does_not_break_the_build(tmp_path):
    nvcc("-arch=sm_75", "--Ofast-compile=max", "-ptx", "-o", tmp_path / "kernels.ptx")
    assert "mma.sync" not in (tmp_path / "kernels.ptx").read_text()


def clang(target, *arguments):
    hip = recipe.Recipe("hip")
    # Debian's HIP headers are enough, since the kernels call no device library.
    headers = (
        f"--rocm-path={os.environ.get('ROCM_PATH', '/usr')}",
        "-nogpulib",
        "--hip-version=5.2.0",
        "-D__AMDGCN_WAVEFRONT_SIZE=64",
    )
    flags = (*headers, f"--offload-arch={target}", *hip.device_flags(), *recipe.include_flags(), "-Werror")
    return run(find("clang++-22"), "-x", "hip", *flags, recipe.ROOT / hip.device_source(), *arguments)


@pytest.mark.vendor("hip")
@pytest.mark.parametrize("target", ["gfx90a", "gfx942", "gfx950"])
def test_hip(target, tmp_path):
    clang(target, "--cuda-device-only", "-S", "-o", tmp_path / "kernels.s")
    listing = (tmp_path / "kernels.s").read_text()
    kernels = dict(re.findall(r"^(_ZN8fusedops3gpu\d+enter\w+):(.*?)^\.Lfunc_end", listing, re.MULTILINE | re.DOTALL))
    # Scalar registers may wait in lanes of a vector register. Nothing may go to memory.
    for field in ("private_segment_fixed_size", "vgpr_spill_count"):
        assert re.findall(rf"^ +\.{field}: +(\d+)", listing, re.MULTILINE) == ["0"] * len(kernels)
    check_instructions(kernels, r"v_mfma_f32_16x16x16", "global_load_dwordx4")
    check_no_64_bit_division(kernels, "0x5f7ffffc")  # Just under 2^64 as a float: where AMD's division starts.
    linking = ("--target=amdgcn-amd-amdhsa", f"-mcpu={target}", "-nogpulib", "-Wl,--no-undefined")
    run(find("clang++-22"), *linking, tmp_path / "kernels.s", "-o", tmp_path / "kernels.hsaco")


@pytest.mark.vendor("hip")
def test_the_hip_launchers_compile_for_the_host(tmp_path):
    clang("gfx942", "--cuda-host-only", "-c", "-o", tmp_path / "kernels.o")
    assert "U hipLaunchKernel" in run("nm", tmp_path / "kernels.o")


@pytest.mark.vendor("hip")
def test_another_amd_target_in_the_list_does_not_break_the_build(tmp_path):
    clang("gfx1100", "--cuda-device-only", "-O0", "-emit-llvm", "-S", "-o", tmp_path / "kernels.ll")
    assert "amdgcn.mfma" not in (tmp_path / "kernels.ll").read_text()
