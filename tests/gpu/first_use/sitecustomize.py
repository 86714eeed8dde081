"""Gives a new process the pretend GPU, so that the first-use check and its child can run on it.

PRETEND_GPU has the GPU's name, a part of the name of a faulty kernel, and whether that one hangs.
"""

import json
import os

from gpu import emulator, pretend
from gpu.pretend.cuda import CHIPS

from fusedops.gpu import contests
from fusedops.gpu_check import timing

CHIPS["H100"].name, kernel, hangs = json.loads(os.environ["PRETEND_GPU"])
device = emulator.pretend_device("cuda")
device.__enter__()
emulator.device("cuda").plant_fault(kernel.encode(), hangs)

# The emulator could not run a model's sizes.
contests.WEIGHTS = contests.EXPERT_WEIGHTS = ((64, 128),)
contests.ROWS, contests.EXPERT_ROWS, contests.EXPERTS = (32, 64), (32,), 2
timing.POOL_BYTES, timing.PROMPT_TOKENS = 1 << 16, 512
elapsed = 0


def clock():
    """On this GPU, the Hopper GEMM and cuDNN are the fastest."""
    global elapsed
    launches = emulator.take_launches("cuda")
    elapsed += sum(launch.family == "HopperGemm" for launch in launches)
    elapsed += 5 * sum(launch.family in ("TiledGemm", "ExpandWeights", "ExpandPlanes") for launch in launches)
    elapsed += 5 * sum(call.name == "_flash_attention_forward" for call in emulator.stand_ins.calls)
    emulator.stand_ins.calls.clear()
    return elapsed


pretend.activity.clock = clock
