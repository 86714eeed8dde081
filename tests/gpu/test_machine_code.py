"""The kernels through the vendor's compiler, with the project's flags, and what is in their machine code.

One target of each vendor gets every kernel. The others get a sample, unless ALL_TARGETS=1.
"""

import os
import re
import sys
from pathlib import Path

import pytest
import torch
from torch.utils import cpp_extension

from fusedops.native import recipe

from .toolchains import cuda_home, find, run

MATRIX_KERNELS = ("StreamingGemm", "TiledGemm", "MatrixWgrad", "MatrixAttention", "LeanGemm", "LeanPlanesGemm")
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
    "LeanCacheWrite",
    "LeanConvStep",
    "LeanDeltaStep",
    "LeanSigmoidGate",
    "LeanRmsNorm",
    "LeanRopeRepeat",
    "LeanSwiglu",
)
STRIDED = "Weights)1"  # The GEMMs that gather their weights.
SAMPLE = Path(__file__).with_name("sample_kernels.cpp")


def source_for(vendor, target):
    is_whole = target in ("sm_90", "gfx942") or os.environ.get("ALL_TARGETS") == "1"
    return recipe.ROOT / recipe.Recipe(vendor).device_source() if is_whole else SAMPLE


def check_instructions(kernels, matrix, wide_load, is_whole):
    """`kernels` maps mangled names to code."""
    names = run("c++filt", *kernels).splitlines()
    for family in (*MATRIX_KERNELS, *ROW_KERNELS, *LEAN_ROW_KERNELS):
        members = {
            name: code
            for name, code in zip(names, kernels.values(), strict=True)
            if re.search(rf"enter(_lean)?<[\w:]*:{family}\b", name)
        }
        assert members or not is_whole, family
        for name, code in members.items():
            assert family not in MATRIX_KERNELS or re.search(matrix, code), name
            assert STRIDED in name or re.search(wide_load, code), name


def lean_kernels(kernels):
    """By readable name."""
    names = run("c++filt", *kernels).replace("fusedops::gpu::", "").splitlines()
    lean = {name: code for name, code in zip(names, kernels.values(), strict=True) if "enter_lean<" in name}
    assert len(lean) > 10
    return lean


def most_instructions(name):
    if "Gemm" in name:
        return 1000 if "LeanGemm" in name and "Weights)0" in name else 1800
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
            assert re.search("Lean(Attention|Gemm|PlanesGemm|ConvStep|DeltaStep)", name) or "LDG" not in early, name


def check_no_64_bit_division(kernels, division):
    """Some general kernel has one, which shows that the pattern would find it."""
    assert any(re.search(division, code) for code in kernels.values())
    assert [name for name, code in lean_kernels(kernels).items() if re.search(division, code)] == []


def nvcc(source, *arguments):
    flags = (*cpp_extension.COMMON_NVCC_FLAGS, *recipe.Recipe("cuda").device_flags(), *recipe.include_flags())
    return run(find("nvcc"), *flags, "-Werror=all-warnings", "-x", "cu", source, *arguments)


LOAD = """
import torch
from fusedops import native
from fusedops.ops.registry import OPS, register_gpu_tables

print(native.load("cuda"))
register_gpu_tables()
for name in [*(f"fusedops::{name}" for name in OPS), "fusedops_gpu::quantize_rows"]:
    assert torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA"), name
"""


LOAD_HOPPERS = """
import ctypes
from fusedops.native import build, recipe

print(path := build.load_cached(recipe.Recipe("sm90")))
ctypes.CDLL(str(path)).fusedops_hopper_gemm
"""


def built_as_on_first_use(program, folder):
    """A whole library, which is compiled, linked and loaded against a CUDA build of torch."""
    assert torch.version.cuda, "this needs a CUDA build of torch, which `make check-cuda` installs"
    environment = {
        "TORCH_CUDA_ARCH_LIST": "9.0",
        "CUDA_HOME": str(cuda_home(folder)),
        "NVCC_APPEND_FLAGS": f"--keep --keep-dir={folder} -Werror=all-warnings",
        "FUSEDOPS_CACHE_DIR": str(folder),
    }
    return run(sys.executable, "-c", program, env=os.environ | environment).splitlines()[-1]


def disassembled(binary):
    """Gives each kernel's code, and its registers. Registers spill to the stack, so none may have one."""
    usage = re.findall(r"Function (\S+):\n *REG:(\d+) STACK:(\d+)", run(find("cuobjdump"), "-res-usage", binary))
    assert [name for name, _, stack in usage if int(stack)] == []
    disassembler = {"NVDISASM_PATH": os.path.dirname(find("nvdisasm"))}
    listing = run(find("cuobjdump"), "-sass", binary, env=os.environ | disassembler)
    kernels = dict(part.split("\n", 1) for part in listing.split("Function : ")[1:])
    assert len(kernels) == len(usage)
    return kernels, {name: int(registers) for name, registers, _ in usage}


@pytest.mark.vendor("cuda")
def test_the_hopper_gemm(tmp_path):
    kernels, registers = disassembled(built_as_on_first_use(LOAD_HOPPERS, tmp_path))
    gemms = {name: code for name, code in kernels.items() if "10HopperGemm" in name}
    assert len(gemms) == 40
    for name, code in gemms.items():
        # Where ptxas serialises wgmma, of which it only gives notice, each one gets a wait of its own.
        assert code.count("HGMMA") >= 4 * code.count("WARPGROUP.DEPBAR") > 0, name
        assert "UBLKCP" in code, name
        # Its warps would wait for ever for registers that the block was never given.
        assert "Li256E" not in name or (registers[name], code.count("USETMAXREG")) == (168, 2), name


@pytest.mark.vendor("cuda")
@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "sm_120"])
def test_cuda(target, tmp_path):
    source, binary = source_for("cuda", target), tmp_path / "kernels.o"
    if target == "sm_90":  # The host's code is the same for every target.
        binary = built_as_on_first_use(LOAD, tmp_path)
    else:
        nvcc(source, f"-arch={target}", "--keep", f"--keep-dir={tmp_path}", "-cubin", "-o", binary)
    kernels, _ = disassembled(binary)
    check_instructions(kernels, r"HMMA\.16816\.F32", r"LDG\.E(\.\w+)*\.128", source != SAMPLE)
    check_lean_sass(kernels, overlaps=target != "sm_80")
    # In SASS a division is a call without a name, so this reads the PTX that it was made from.
    entries = next(tmp_path.glob("*.ptx")).read_text().split(".entry ")[1:]
    check_no_64_bit_division(dict(entry.split("(", 1) for entry in entries), r"\b(div|rem)\.[su]64")


@pytest.mark.vendor("cuda")
def test_an_older_cuda_target_in_the_list_does_not_break_the_build(tmp_path):
    nvcc(source_for("cuda", "sm_75"), "-arch=sm_75", "--Ofast-compile=max", "-ptx", "-o", tmp_path / "kernels.ptx")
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
    return run(find("clang++-22"), "-x", "hip", *flags, source_for("hip", target), *arguments)


@pytest.mark.vendor("hip")
@pytest.mark.parametrize("target", ["gfx90a", "gfx942", "gfx950"])
def test_hip(target, tmp_path):
    clang(target, "--cuda-device-only", "-S", "-o", tmp_path / "kernels.s")
    listing = (tmp_path / "kernels.s").read_text()
    kernels = dict(re.findall(r"^(_ZN8fusedops3gpu\d+enter\w+):(.*?)^\.Lfunc_end", listing, re.MULTILINE | re.DOTALL))
    # Scalar registers may wait in lanes of a vector register. Nothing may go to memory.
    for field in ("private_segment_fixed_size", "vgpr_spill_count"):
        assert re.findall(rf"^ +\.{field}: +(\d+)", listing, re.MULTILINE) == ["0"] * len(kernels)
    check_instructions(kernels, r"v_mfma_f32_16x16x16", "global_load_dwordx4", source_for("hip", target) != SAMPLE)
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
