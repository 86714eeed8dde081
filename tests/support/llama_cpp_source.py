"""llama.cpp's source tree, which `make check-llama-cpp` unpacks: its converter, and its vocabulary files."""

import contextlib
import multiprocessing
import os
import runpy
import sys
import traceback
from pathlib import Path

SOURCE = Path(os.environ["LLAMA_CPP_SOURCE"]).absolute()
CONVERTER = SOURCE / "convert_hf_to_gguf.py"

# The converter brings its own gguf package, so it needs a process of its own. A fork saves it the slow imports.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["transformers.models.auto.tokenization_auto", "transformers.modeling_utils"])


def _run(arguments, log):
    sys.argv, sys.path[:0] = [str(CONVERTER), *arguments], [str(SOURCE), str(SOURCE / "gguf-py")]
    with log.open("w") as file, contextlib.redirect_stdout(file), contextlib.redirect_stderr(file):
        try:
            runpy.run_path(str(CONVERTER), run_name="__main__")
        except Exception:
            traceback.print_exc()
            sys.exit(1)


def run_converter(log, *arguments):
    """Returns what it printed."""
    process = _PROCESSES.Process(target=_run, args=(list(map(str, arguments)), log))
    process.start()
    process.join()
    assert process.exitcode == 0, log.read_text()[-3000:]
    return log.read_text()


def convert(folder, output, *flags):
    """Returns the file, or its first shard."""
    run_converter(output.with_suffix(".log"), folder, "--outfile", output, *flags)
    return min(output.parent.glob(f"*{output.stem}*.gguf"))
