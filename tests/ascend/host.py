"""Builds the IR that the NPU compiler is given into a library for this processor."""

import ctypes
import functools
import hashlib
import importlib.metadata
import os
import re
import tempfile
from pathlib import Path

from fusedops.native.build import cache_root

from .toolchain import VENDOR_BIN, compile_for_npu, run_tool, to_linalg

_HERE = Path(__file__).parent
_TO_BUFFERS = (
    "--execution-engine-convert-hfusion-to-upstream",
    "--execution-engine-convert-hivm-to-upstream",
    "--convert-elementwise-to-linalg",
    "--empty-tensor-to-alloc-tensor",
    "--one-shot-bufferize=allow-return-allocs-from-loops=true",
    "--canonicalize",
    "--annotation-lowering",
    "--buffer-deallocation-pipeline",
    "--convert-bufferization-to-memref",
)
_TO_LLVM = (
    "--convert-linalg-to-loops",
    "--expand-strided-metadata",
    "--lower-affine",
    "--convert-scf-to-cf",
    "--arith-expand=include-bf16=true",
    "--convert-math-to-llvm",
    "--convert-arith-to-llvm",
    "--finalize-memref-to-llvm=use-generic-functions=true",
    "--convert-func-to-llvm",
    "--convert-cf-to-llvm",
    "--reconcile-unrealized-casts",
)
_CODE_FLAGS = ("-O1", "-mcpu=native", "--relocation-model=pic", "--filetype=obj")
_MATMUL = re.compile(r"linalg\.matmul .*ins\((\S+), (\S+) : (memref<.*>), (memref<.*>)\) outs\((\S+) : (memref<.*>)\)")


def _matmul_types(dtype):
    return [f"memref<*x{element}>" for element in (dtype, dtype, "i32" if dtype == "i8" else "f32")]


def _call_host_matmul(buffered):
    """Replaces each matrix product by a call to runtime.c's, which is vectorised, unlike the loops made here."""
    dtypes = set()

    def call(match):
        a, b, a_type, b_type, c, c_type = match.groups()
        dtypes.add(dtype := re.search(r"x(b?f\d+|i8)", a_type)[1])
        names, types = [f"%{side}{match.start()}" for side in "abc"], _matmul_types(dtype)
        operands = zip(names, (a, b, c), (a_type, b_type, c_type), types, strict=True)
        casts = "".join(f"{name} = memref.cast {value} : {old} to {new}\n" for name, value, old, new in operands)
        called = f"func.call @matmul_{dtype}({', '.join(names)}) : ({', '.join(types)}) -> ()"
        return f"memref.alloca_scope {{\n{casts}{called}\n}}"  # Or a long loop's casts overflow the stack.

    body = _MATMUL.sub(call, buffered)
    declared = "".join(f"func.func private @matmul_{t}({', '.join(_matmul_types(t))})\n" for t in dtypes)
    return body.replace("func.func @", f"{declared}func.func @", 1)


def _entry_point(llvm):
    """A function that calls the kernel with arguments from an array of 64-bit slots."""
    name, parameters = re.search(r"define void @(\w+)\((.*)\)", llvm).groups()
    types = [parameter.split()[0] for parameter in parameters.split(", ")]
    loads = "".join(
        f"  %slot{i} = getelementptr i64, ptr %slots, i64 {i}\n  %value{i} = load {kind}, ptr %slot{i}\n"
        for i, kind in enumerate(types)
    )
    values = ", ".join(f"{kind} %value{i}" for i, kind in enumerate(types))
    return f"define void @entry(ptr %slots) {{\n{loads}  call void @{name}({values})\n  ret void\n}}\n"


def _build_kernel(source, library):
    linalg, opt = to_linalg(source), VENDOR_BIN / "bishengir-opt"
    # So that nothing passes here which the NPU's compiler refuses. Its best placing of barriers would take the longest.
    compile_for_npu(linalg, "--enable-hivm-graph-sync-solver=false")
    buffered = _call_host_matmul(run_tool(opt, *_TO_BUFFERS, text=linalg))
    llvm = run_tool("mlir-translate-19", "--mlir-to-llvmir", text=run_tool(opt, *_TO_LLVM, text=buffered))
    code = library.with_suffix(".o")
    run_tool("llc-19", *_CODE_FLAGS, "-o", code, text=llvm + _entry_point(llvm))
    run_tool("gcc", "-shared", code, "-o", library)


def _build_runtime(library):
    run_tool("gcc", "-O3", "-march=native", "-shared", "-fPIC", _HERE / "runtime.c", "-o", library, "-lm")


@functools.cache
def _cache_folder():
    sources = b"".join((_HERE / name).read_bytes() for name in ("host.py", "toolchain.py", "runtime.c"))
    versions = [importlib.metadata.version(name) for name in ("triton-ascend", "ascendnpu-ir")]
    folder = cache_root() / f"ascend_{hashlib.sha256(sources + str(versions).encode()).hexdigest()[:8]}"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _load(name, build, mode=ctypes.RTLD_LOCAL):
    """Test processes share the cache, so a library appears in it whole or not at all."""
    library = _cache_folder() / f"{name}.so"
    if not library.exists():
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            build(Path(folder, library.name))
            os.replace(Path(folder, library.name), library)
    return ctypes.CDLL(str(library), mode)


@functools.cache
def runtime():
    return _load("runtime", _build_runtime, ctypes.RTLD_GLOBAL)


def load_kernel(source):
    """The kernel's entry point, for the runtime's run_programs."""
    runtime()
    # Triton's hash leaves out the values of global constants.
    constants = sorted(f"{name}={value}" for (name, _), (value, _) in source.fn.used_global_vals.items())
    name = f"{source.name}_{hashlib.sha256(f'{source.hash()}{constants}'.encode()).hexdigest()[:16]}"
    return _load(name, functools.partial(_build_kernel, source)).entry
