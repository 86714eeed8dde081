"""Takes a suite, the path of its verdict and a GPU's index, and runs the jobs that the verdict has not settled."""

import sys
from pathlib import Path

import torch

from fusedops.gpu_check.jobs import run

if __name__ == "__main__":
    suite, path, index = sys.argv[1:]
    with torch.cuda.device(device := torch.device("cuda", int(index))):
        run(suite, Path(path), device)
