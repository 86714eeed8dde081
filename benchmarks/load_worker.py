"""Times loads for gguf_start.py, with llama.cpp or with whichever fusedops is on the path. Linux only.

Each line of the input is a request in JSON. Its load runs in a process that is forked once the imports are done, so
that it pays for none of those, and finds nothing that an earlier load has cached.
"""

import gc
import json
import os
import re
import sys
import time
import zlib
from pathlib import Path
from typing import Any

import gguf  # noqa: F401 (`load` imports these two when it first needs them)
import tqdm  # noqa: F401
import transformers

from fusedops import PackedWeight, models, native


def peak_bytes() -> int:
    """memory.py has the same, but imports private modules, which another version may lack."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def checksum() -> int:
    """Of the bytes of every packed weight in the process."""
    weights = [each for each in gc.get_objects() if type(each) is PackedWeight]
    return sum(zlib.crc32(buffer.numpy().data) for weight in weights for buffer in weight.buffers())


def load_with_llama_cpp(path: str, vocab_only: bool = False) -> Any:
    import llama_cpp

    params = llama_cpp.llama_model_default_params()
    params.vocab_only = vocab_only
    return llama_cpp.llama_model_load_from_file(path.encode(), params)


def main() -> None:
    if is_ours := sys.argv[1] == "fusedops":
        transformers.AutoConfig.for_model("qwen3")  # Imports the module that has this config.
        native.load()
    else:
        import llama_cpp_engine  # noqa: F401 (it starts the library)
    for line in sys.stdin:
        if child := os.fork():
            if os.waitpid(child, 0)[1]:
                sys.exit(f"could not load {line}")
            continue
        path, options, is_checked = json.loads(line)
        before, start = peak_bytes(), time.perf_counter()
        model = models.load(Path(path), **options) if is_ours else load_with_llama_cpp(path, **options)
        seconds, peak = time.perf_counter() - start, peak_bytes() - before
        assert model
        print(json.dumps([seconds, peak, checksum() if is_checked else None]), flush=True)
        os._exit(0)


if __name__ == "__main__":
    main()
