"""A user's program. It prints its warnings, each result's error and kernels, and what `fusedops info` says."""

import argparse
import contextlib
import io
import json
import warnings
from unittest import mock

import torch
from gpu import emulator
from support import inputs

import fusedops
from fusedops.commands import info

report = {}
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for rows, kind in ((40, "int4"), (40, "int4"), (3, "int5")):
        weight = fusedops.preshuffle(inputs.randn(64, 128).to("cuda"), quant=kind)
        x = inputs.randn(rows, 128, dtype=torch.bfloat16)
        fusedops.native.load("cuda")  # On a real GPU, the first op does this.
        emulator.take_launches("cuda")
        result, expected = fusedops.preshuffle_gemm(x.to("cuda"), weight).cpu(), x.float() @ weight.dequantize().cpu().T
        families = [launch.family for launch in emulator.take_launches("cuda")]
        report[kind] = {"error": float((result - expected).norm() / expected.norm()), "kernels": families}
report["warnings"] = [str(each.message) for each in caught if "fusedops" in str(each.message)]
with (
    mock.patch.object(torch.accelerator, "current_accelerator", return_value=torch.device("cuda")),
    contextlib.redirect_stdout(io.StringIO()) as printed,
):
    info.run(argparse.Namespace())
print(json.dumps(report | {"info": printed.getvalue()}))
