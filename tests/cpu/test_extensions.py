"""That each extension is chosen, that its tiles are the ones that run, and what they are made of."""

import contextlib
import re
import signal

import pytest
from gpu.toolchains import run
from support import backends, cases, extensions, inputs
from support.cases import case
from support.inputs import BF16, FP16, FP32
from support.oracles import bounds, verify

from fusedops import native
from fusedops.native import recipe

from . import builds, emulator


def gemm(rows, kind, dtype=BF16):
    return case("preshuffle_gemm", (rows,), 128, 600, kind, dtype, out_dtype=FP32)


def prefill(dtype):
    return case("flash_varlen_attention", [(20, 70)], 4, 2, 72, dtype)


def check_on(server, each):
    with backends.served_by(server.run), bounds.following(server.isa):
        verify(each.op, each.make())


def decode(heads):
    return case("flash_decode_attention", [75], heads, 2, 128, BF16)


LOW_BITS = [gemm(2, kind) for kind in ("int4", "uint4", "mxfp4", "int5", "Q6_K", "IQ4_XS")]
INTEGER_KINDS = [kind for kind in inputs.WEIGHT_KINDS[2:] if "fp8" not in kind]
X86_USES = [
    *(
        (isa, each, "vpdpbusd")
        for isa in ("avx_vnni", "avx512_vnni", "avx512_bf16", "amx")
        for each in (gemm(3, "int8"), *LOW_BITS)
    ),
    *((isa, gemm(40, "int8"), "vpdpbusd") for isa in ("avx_vnni", "avx512_vnni")),
    *(("avx512_bf16", gemm(rows, kind), "vdpbf16ps") for rows in (1, 40) for kind in ("packed", "plain")),
    *(("avx512_bf16", each, "vdpbf16ps") for each in (prefill(BF16), decode(14))),
    *(("avx512_bf16", each, None) for each in (gemm(3, "transposed"), prefill(FP16), decode(4))),
    *(("amx", gemm(rows, kind), "tdpbf16ps") for rows in (1, 32) for kind in ("fp8", "fp8 blocks")),
    *(("amx", gemm(32, kind), "tdpbsud") for kind in (*INTEGER_KINDS, "Q8_0", "Q4_K", "IQ4_NL")),
    *(("amx", gemm(3, kind), "tdpbsud") for kind in ("Q5_K", "IQ4_XS")),
    ("amx", gemm(1, "packed"), "tdpbf16ps"),
    ("amx", case("grouped_gemm", [3, 0, 40], 40, 64), "tdpbf16ps"),
    ("amx", prefill(BF16), "tdpbf16ps"),
    ("amx", gemm(40, "int8", FP32), "tdpbsud"),
    ("amx", gemm(40, "packed", FP16), None),
    ("amx", prefill(FP16), None),
    ("avx512", gemm(3, "int4"), None),
]


@pytest.mark.parametrize(("name", "each", "instruction"), X86_USES, ids=str)
def test_x86_uses_the_intended_instruction(name, each, instruction):
    server = emulator.server(name)
    server.instructions.clear()
    check_on(server, each)
    assert server.instructions == {instruction} - {None}


@pytest.mark.parametrize(
    ("name", "tile"), [(name, tile) for name, tiles in extensions.TILES.items() for tile in sorted(tiles)]
)
def test_the_cases_that_are_chosen_for_a_tile_reach_it(name, tile):
    def reaches(each):
        if name.startswith("neon"):
            older = emulator.on_arm("cortex-a53" if name == "neon_dot" else "neoverse-n1", False, FUSEDOPS_CPU_ISA=name)
            with contextlib.suppress(ChildProcessError):
                check_on(older, each)
            return older.process.poll() == -signal.SIGILL
        emulator.server(name).instructions.clear()
        check_on(emulator.server(name), each)
        return any(("bf16" in instruction) == ("bf16" in tile) for instruction in emulator.server(name).instructions)

    assert any(reaches(each) for each in cases.CASES if tile in extensions.tiles_for(each))


@pytest.mark.parametrize(
    ("name", "older_processor", "each"),
    [
        *(("neon_dot", "cortex-a53", each) for each in (gemm(3, "int8"), *LOW_BITS)),
        *(("neon_i8mm_bf16", "neoverse-n1", each) for each in (gemm(3, "int8"), *LOW_BITS)),
        *(
            ("neon_i8mm_bf16", "neoverse-n1", each)
            for each in (gemm(1, "packed"), gemm(1, "plain"), prefill(BF16), decode(14))
        ),
    ],
    ids=str,
)
def test_arm_uses_an_instruction_that_an_older_processor_lacks(name, older_processor, each):
    with pytest.raises(ChildProcessError, match=f"status {-signal.SIGILL}"):
        check_on(emulator.on_arm(older_processor, detects=False, FUSEDOPS_CPU_ISA=name), each)


@pytest.mark.parametrize(
    ("environment", "name"), [({}, "amx"), ({"REFUSE_AMX": "1"}, "avx512_vnni"), ({"EMULATE_AMD": "1"}, "avx512_bf16")]
)
def test_the_choice_on_x86(environment, name):
    server = emulator.Server(builds.server("x86"), **environment)
    assert server.isa == name
    check_on(server, gemm(40, "packed"))


@cases.parametrize(
    [
        *(case("out_proj_residual", (r,), 310, 1100, bias=BF16, residual=FP32) for r in (16, 17, 33)),
        case("swiglu_gemm", (270,), 2 * 121, 40),
        *(case("preshuffle_gemm", (49,), 150, 1100, kind, out_dtype=FP32) for kind in inputs.WEIGHT_KINDS[2:]),
    ]
)
def test_the_edges_of_amxs_blocks(case):
    check_on(emulator.server("amx"), case)


def disassembly(tool, path):
    return run(tool, "--disassemble", "--no-show-raw-insn", "--no-addresses", path)


@pytest.mark.parametrize("bits", [256, 512])
def test_our_x86_assembly_is_the_compilers(bits, tmp_path):
    """The emulator replaces it, so nothing else would notice two operands changing places."""
    source, flags = builds.HOST.with_name("intrinsics.cpp"), (*recipe.FLAGS, *recipe.include_flags())
    run(
        "clang++-22",
        *flags,
        "-march=sapphirerapids",
        f"-DFUSEDOPS_VECTOR_BITS={bits}",
        "-c",
        source,
        "-o",
        tmp_path / "o",
    )
    listing = disassembly("objdump", tmp_path / "o")
    ours, theirs = (dict(re.findall(rf"<{side}_(\w+)>:\n(.*)\n", listing)) for side in ("ours", "theirs"))
    assert len(ours) == (1 if bits == 256 else 9)
    assert ours == theirs


def test_the_libraries_hold_the_instructions():
    x86 = disassembly("objdump", native.load())
    for instruction in ("{vex} vpdpbusd %ymm", "vpdpbusd %zmm", "vdpbf16ps %zmm"):
        assert f"\t{instruction}" in x86
    assert all(
        f"\t{name}" in x86 for name in ("ldtilecfg", "tileloadd", "tdpbf16ps", "tdpbsud", "tilestored", "tilerelease")
    )
    arm = disassembly("aarch64-linux-gnu-objdump", builds.compiled("arm", builds.KERNELS / "isa/portable.cpp"))
    assert all(f"\t{name}\t" in arm for name in ("sdot", "smmla", "bfdot"))


def test_packing_compiles_for_arm_without_fused_roundings():
    """A fused multiply-add would give a weight other bits there than on x86-64."""
    arm = disassembly("aarch64-linux-gnu-objdump", builds.compiled("arm", builds.KERNELS / "packing/packing.cpp"))
    assert "\tfdiv\t" in arm
    assert not re.search(r"\t(fml[as]|fn?madd|fn?msub)\t", arm)


@pytest.mark.parametrize("instruction", [r"vfmadd\d+ps", "vdpbf16ps"])
def test_the_arithmetic_probe_keeps_its_chains_in_registers(instruction):
    """With chains in memory it understates the peak, and the benchmarks report more than 100% of it."""
    # Only the probe uses one register for two operands. The loop's counter may be stepped between two chains.
    step = rf"\t{instruction} %zmm(\d+),%zmm\1,%zmm\d+\n(?:\t(?:add|sub|inc|dec) .*\n)?"
    assert re.search(rf"(?:{step}){{24}}", disassembly("objdump", native.load()))


@pytest.mark.parametrize("target", ["-mcpu=neoverse-v1", "-march=armv8.2-a+sve", "-mcpu=neoverse-n1", "-march=armv8-a"])
def test_our_arm_assembly_keeps_the_builds_own_target(target, tmp_path):
    source = builds.HOST.with_name("arm_targets.cpp")
    run("aarch64-linux-gnu-g++", *recipe.FLAGS, *recipe.include_flags(), target, "-c", source, "-o", tmp_path / "o")
    listing = disassembly("aarch64-linux-gnu-objdump", tmp_path / "o")
    assert all(f"\t{name}\t" in listing for name in ("sdot", "smmla", "bfdot"))
    assert ("\tcntb\t" in listing) == target.endswith(("v1", "sve"))
