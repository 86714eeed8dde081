"""One mixture-of-experts block at Qwen3-30B-A3B's shape, in bf16, against each of transformers' implementations."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

import fusedops
from fusedops.bench.ops import check_agreement
from fusedops.bench.timing import Machine
from fusedops.models.layers.experts import Experts, ExpertsLayer
from fusedops.models.layers.projection import Joined, Projection

SHAPE: dict[str, Any] = {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}
IMPLEMENTATIONS = ("eager", "grouped_mm", "batched_mm")
CALLS = {1: 16, 16: 2}  # In a round, by batch. Each has other tokens, so its experts come from memory.


def their_blocks() -> dict[str, Any]:
    """They share one set of weights."""
    config = transformers.Qwen3MoeConfig(**SHAPE, norm_topk_prob=True)
    with torch.device("meta"):
        blocks = {name: Qwen3MoeSparseMoeBlock(copy.deepcopy(config)) for name in IMPLEMENTATIONS}
    weights = {
        name: torch.empty(tensor.shape, dtype=torch.bfloat16).uniform_(-0.04, 0.04)
        for name, tensor in blocks["eager"].state_dict().items()
    }
    for name, block in blocks.items():
        block.load_state_dict(weights, assign=True)
        block.experts.config._experts_implementation = name  # type: ignore[union-attr]
    return blocks


def clear_cut_tokens(router: Tensor, count: int) -> Tensor:
    """transformers rounds the router's logits to bf16, so on a near tie it would choose other experts."""
    tokens = torch.randn(20 * count, router.shape[1]).bfloat16()
    last_in, first_out = (tokens.float() @ router.float().T).topk(SHAPE["num_experts_per_tok"] + 1).values[:, -2:].T
    return tokens[last_in - first_out > 0.03][:count]


def call_each(function: Callable[[Tensor], Tensor], batches: tuple[Tensor, ...]) -> list[Tensor]:
    return [function(x) for x in batches]


@torch.inference_mode()
def main() -> None:
    torch.manual_seed(0)
    machine, theirs = Machine(), their_blocks()
    block, top_k = theirs["eager"], SHAPE["num_experts_per_tok"]
    weights = block.gate.weight, block.experts.gate_up_proj, block.experts.down_proj
    router, gate_up, down = (Projection(fusedops.preshuffle(weight)) for weight in weights)
    settings = Experts(SHAPE["num_experts"], SHAPE["moe_intermediate_size"], top_k)
    ours = ExpertsLayer(settings, Joined((router,)), (gate_up,), down)
    expert_bytes = (ours.gate_up[0].weight.nbytes + ours.down.weight.nbytes) // SHAPE["num_experts"]
    print(f"{machine.describe()}. Each time includes routing and combining.")

    for batch, calls in CALLS.items():
        batches = clear_cut_tokens(block.gate.weight, batch * calls).split(batch)
        functions: dict[str, Callable[[Tensor], Tensor]] = {
            "fusedops": functools.partial(ours, residual=torch.zeros(batch, SHAPE["hidden_size"]))
        }
        functions |= {name: lambda x, block=block: block(x[None])[0] for name, block in theirs.items()}
        rivals = {name: functools.partial(call_each, function, batches) for name, function in functions.items()}
        for name in theirs:
            check_agreement(f"fusedops and {name}", rivals["fusedops"](), rivals[name]())

        timings = machine.time(rivals, rounds=15)
        read = expert_bytes * sum(len(block.gate(x)[2].unique()) for x in batches)
        print(f"\nbatch {batch}: {read / calls / 1e6:.0f} MB of experts, {timings.bytes_per_second / 1e9:.1f} GB/s")
        for name, seconds in timings.seconds.items():
            ratio = timings.ratio("fusedops", name).median
            print(f"{name:12}{seconds / calls * 1e3:8.2f} ms{timings.share(name, read):>14}{ratio:7.2f}x", flush=True)


if __name__ == "__main__":
    main()
