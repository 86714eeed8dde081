"""The two projection fusions beside plain PyTorch, in bf16: their error against float64, and their time.

Plain PyTorch rounds the product to bf16 and then rounds again after adding the residual. The fused ops add the
residual to the fp32 sums, and round once.
"""

import argparse
import statistics
import timeit
from collections.abc import Callable

import torch
from torch.nn.functional import linear

import fusedops

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--batch", type=int, default=16)
parser.add_argument("--hidden", type=int, default=8192)
parser.add_argument("--intermediate", type=int, default=25600)
args = parser.parse_args()

Projection = Callable[..., torch.Tensor]


def compare(name: str, inputs: int, plain: Projection, fused: Projection) -> None:
    x = torch.randn(args.batch, inputs, dtype=torch.bfloat16)
    weight = torch.randn(args.hidden, inputs, dtype=torch.bfloat16).mul_(inputs**-0.5)
    residual = torch.randn(args.batch, args.hidden, dtype=torch.bfloat16)
    exact = torch.cat([linear(x.double(), rows.double()) for rows in weight.split(512)], 1) + residual

    def report(label: str, project: Projection, weight: torch.Tensor | fusedops.PackedWeight) -> None:
        error = (project(x, weight, residual.clone()) - exact).norm() / exact.norm()
        times = timeit.repeat(lambda: project(x, weight, residual.clone()), number=1, repeat=7)
        print(f"  {label:8} error {error:.2e} {statistics.median(times) * 1e3:8.2f} ms")

    print(f"{name}: [{args.batch}, {inputs}] x [{inputs}, {args.hidden}] + residual")
    report("plain", plain, weight)
    report("fused", fused, fusedops.preshuffle(weight))  # Packed once, as a model does when it loads.


torch.manual_seed(0)
compare("out_proj_residual", args.hidden, lambda x, w, r: linear(x, w) + r, fusedops.out_proj_residual)
compare("down_proj_writeback", args.intermediate, lambda x, w, r: r.add_(linear(x, w)), fusedops.down_proj_writeback)
