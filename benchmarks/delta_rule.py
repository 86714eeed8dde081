"""Forward plus backward of the gated delta rule against transformers' chunked function, at Qwen3.5-0.8B's heads."""

import argparse
import functools
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from memory import peak_bytes, reset_peak
from torch import Tensor
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

import fusedops
from fusedops.bench.ops import check_agreement
from fusedops.bench.timing import Machine

HEADS, HEAD_DIM = 16, 128
RIVALS: dict[str, Callable[..., Any]] = {
    "transformers": torch_chunk_gated_delta_rule,
    "fusedops": fusedops.gated_delta_rule,
}


def make_inputs(tokens: int) -> list[Tensor]:
    """q, k, v, g, beta and the output's gradient, in the dtypes that a bf16 model gives them."""
    torch.manual_seed(0)
    q, k, v, out_grad = (torch.randn(1, tokens, HEADS, HEAD_DIM, dtype=torch.bfloat16) for _ in range(4))
    return [q, k, v, -torch.rand(1, tokens, HEADS) / 10, torch.rand(1, tokens, HEADS).bfloat16(), out_grad]


def train(function: Callable[..., Any], inputs: list[Tensor]) -> tuple[Tensor, ...]:
    q, k, v, g, beta = leaves = [tensor.detach().requires_grad_() for tensor in inputs[:5]]
    out, _ = function(q, k, v, g=g, beta=beta, use_qk_l2norm_in_kernel=True)
    return out, *torch.autograd.grad(out, leaves, inputs[5])


def added_peak_bytes(name: str, tokens: int) -> int:
    """By how much a step raises a fresh process's peak, results and a kernel's own scratch memory included."""
    train(RIVALS[name], make_inputs(8))  # Loads the libraries.
    inputs = make_inputs(tokens)
    before = reset_peak()
    train(RIVALS[name], inputs)
    return peak_bytes() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2048)
    tokens = parser.parse_args().tokens
    machine, inputs = Machine(), make_inputs(tokens)
    runs = {name: functools.partial(train, function, inputs) for name, function in RIVALS.items()}
    for ours, theirs in zip(runs["fusedops"](), runs["transformers"](), strict=True):
        check_agreement("fusedops and transformers", ours, theirs, 0.02)

    seconds, peaks = machine.time(runs).seconds, {}
    for name in runs:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peaks[name] = pool.submit(added_peak_bytes, name, tokens).result()
    print(f"{machine.describe()}: {tokens} tokens, {HEADS} heads of {HEAD_DIM}")
    print(f"{'':14}{'ms':>8}{'peak MB':>9}{'speed':>8}{'memory':>8}")
    for name in runs:
        ratios = f"{seconds['transformers'] / seconds[name]:7.2f}x{peaks[name] / peaks['transformers']:7.2f}x"
        print(f"{name:14}{seconds[name] * 1e3:8.0f}{peaks[name] / 1e6:9.0f}{ratios}")


if __name__ == "__main__":
    main()
