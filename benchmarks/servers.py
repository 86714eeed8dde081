"""Starts `fusedops serve` for a benchmark."""

import argparse
import contextlib
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil


class Server(NamedTuple):
    url: str
    process: psutil.Process
    log: Path


@contextlib.contextmanager
def running_server(args: argparse.Namespace, *options: str, max_files: int | None = None) -> Iterator[Server]:
    command = [sys.executable, "-m", "fusedops", "serve", "--model", args.model, "--port", "0", "--name", "model"]
    command += ["--quant", args.quant, *options] if args.quant else options
    if max_files is not None:
        command = ["sh", "-c", f'ulimit -n {max_files}; exec "$@"', "sh", *command]
    with tempfile.NamedTemporaryFile() as file, subprocess.Popen(command, stderr=file) as process:
        try:
            log = Path(file.name)
            while not (serving := re.search(r"serving \S+ at (\S+)\n", log.read_text())):
                if process.poll() is not None:
                    raise RuntimeError(f"the server did not start:\n{log.read_text()}")
                time.sleep(0.1)
            yield Server(serving[1], psutil.Process(process.pid), log)
            if "Traceback" in log.read_text():
                raise RuntimeError(f"the server logged a failure:\n{log.read_text()[-4000:]}")
        finally:
            process.kill()
