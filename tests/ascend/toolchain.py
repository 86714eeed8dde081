"""Drives Huawei's compilers without a device: Triton source to linalg IR, and that through the NPU compiler."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import ascendnpuir
import triton
from triton._C.libtriton import ir
from triton.backends.ascend import compiler
from triton.backends.compiler import GPUTarget

VENDOR_BIN = Path(ascendnpuir.__file__).parent / "bin"
TARGET = "Ascend910B4"

_BACKEND = compiler.AscendBackend(GPUTarget("npu", TARGET, 0))
# What Triton-Ascend itself passes for a 910B.
_VENDOR_FLAGS = (
    f"--target={TARGET}",
    "--enable-auto-multi-buffer=true",
    "--enable-auto-bind-sub-block=true",
    "--enable-hfusion-compile=true",
    "--enable-hivm-compile=true",
    "--enable-triton-kernel-compile=true",
)


class CompileError(Exception):
    pass


class Specialisation(NamedTuple):
    """One variant of a kernel, as Triton's own launch path would choose it."""

    source: triton.compiler.ASTSource
    arguments: list  # Those that are passed at run time.


def specialise(kernel, args, constants):
    if kernel.binder is None:
        kernel.create_binder(_BACKEND)
    bound, types, *_ = kernel.binder(*args, **constants)
    attributes = _BACKEND.get_attrs_descriptor(kernel.params, tuple(bound.values()))
    names = [p.name for p in kernel.params if not p.is_constexpr]
    signature = {name: "*i8" if kind == "none" else kind for name, kind in zip(names, types, strict=False)}
    fixed = {
        p.name: bound[p.name]
        for p in kernel.params
        if p.is_constexpr or p.num in attributes.get_constants() or bound[p.name] is None
    }
    source = triton.compiler.ASTSource(kernel, signature, fixed, attributes)
    return Specialisation(source, [value for name, value in bound.items() if name not in fixed])


def run_tool(*command, text=None):
    result = subprocess.run(command, input=text, capture_output=True, text=True)
    if result.returncode:
        raise CompileError(f"{Path(command[0]).name}: {result.stderr[:4000]}")
    return result.stdout


def to_linalg(source):
    """The IR that Triton-Ascend hands to the NPU compiler."""
    options, context = _BACKEND.parse_options({}), ir.context()
    ir.load_dialects(context)
    module = source.make_ir(options, _BACKEND.get_codegen_implementation(), {}, context)
    metadata = {"hash": source.hash(), **vars(options)}
    try:
        linalg = compiler.ttir_to_linalg(
            compiler.make_ttir(module, metadata, options), metadata, options, named_ops=True
        )
    except subprocess.CalledProcessError as error:
        raise CompileError(error.stderr.decode()[:4000]) from None
    return compiler._parse_linalg_metadata(linalg, metadata)[0]


def compile_for_npu(linalg, *flags):
    """Returns the kernel in the NPU's own operations, split between the units and with on-chip memory planned.

    The last stage, hivmc, ships only with CANN, so the compiler always ends by failing to find it.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "kernel.mlir").write_text(linalg)
        flags = (*_VENDOR_FLAGS, *flags, f"--save-temps={name}")
        command = [VENDOR_BIN / "bishengir-compile", "kernel.mlir", *flags, "-o", "kernel"]
        log = subprocess.run(command, cwd=folder, capture_output=True, text=True).stderr
        errors = [line for line in re.findall(r"error: .*", log) if "hivmc" not in line.lower()]
        planned = folder / "module.hivm.opt.mlir"
        if errors or not planned.exists():
            raise CompileError("\n".join(errors) or log[:4000])
        return planned.read_text()
