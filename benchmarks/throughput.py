"""Many sampled requests of mixed lengths, on seeded weights of Qwen3-0.6B's shape: `LLM` against transformers.

Each rival runs the whole workload once, after a warm-up. Speeds count only the tokens that the requests asked for.
"""

import argparse
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from workloads import TEMPERATURE, WORKLOADS, Request, Rival, requests_of, tokens_per_second, with_llm

from fusedops import LLM
from fusedops.bench import engines
from fusedops.bench.ops import check_agreement
from fusedops.bench.timing import processor_name
from fusedops.models.loader import seeded

FIXED_BATCH = 16
_TINY = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 256}


def in_batches(
    size: int, run: Callable[[list[list[int]], int], list[list[int]]], requests: list[Request]
) -> list[list[int]]:
    """A fixed batch runs until its longest answer is done. Sorting by that length is to its gain."""
    order = sorted(range(len(requests)), key=lambda i: requests[i].new_tokens)
    answers: dict[int, list[int]] = {}
    for first in range(0, len(order), size):
        batch = order[first : first + size]
        answers |= dict(
            zip(batch, run([requests[i].prompt for i in batch], requests[batch[-1]].new_tokens), strict=True)
        )
    return [answers[i][: request.new_tokens] for i, request in enumerate(requests)]


def hf_generate(model: Any, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
    width = max(map(len, prompts))
    ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    settings = {"do_sample": True, "temperature": TEMPERATURE, "top_k": 0, "pad_token_id": 0}
    return model.generate(ids.clamp_min(0), attention_mask=ids >= 0, max_new_tokens=new_tokens, **settings)[
        :, width:
    ].tolist()


def hf_generate_batch(model: Any, requests: list[Request]) -> list[list[int]]:
    """Through the manager behind `generate_batch`, since that function has one length for all the answers."""
    settings = transformers.GenerationConfig(do_sample=True, temperature=TEMPERATURE, top_k=0, eos_token_id=-1)
    # Left to itself it takes most of the machine's memory, and a CPU then spends its time on the mask.
    tokens = sum(len(request.prompt) + request.new_tokens + 32 for request in requests)
    sizes: dict[str, Any] = {"page_size": 32, "num_blocks": 2 * tokens // 32, "max_batch_tokens": 256}
    batching = transformers.ContinuousBatchingConfig(**(sizes if model.device.type == "cpu" else {}))
    with model.continuous_batching_context_manager(settings, continuous_batching_config=batching) as manager:
        ids = [manager.add_request(request.prompt, max_new_tokens=request.new_tokens) for request in requests]
        results = {(result := manager.get_result()).request_id: result.generated_tokens for _ in ids}
    return [results[request_id] for request_id in ids]


def compare(folder: Path, requests: list[Request], args: argparse.Namespace) -> None:
    llm = LLM(folder, device=args.device)
    ours, expected = (
        tokens_per_second(functools.partial(with_llm, llm), requests),
        llm.model.prefill([requests[0].prompt], 1024)[0],
    )
    print(f"{'LLM':42}{ours:10.1f}", flush=True)
    del llm

    def report(name: str, rival: Rival) -> None:
        theirs = tokens_per_second(rival, requests)
        print(f"{name:42}{theirs:10.1f}{ours / theirs:9.2f}x", flush=True)

    for name in args.dtypes:
        model = engines.load_transformers(folder, getattr(torch, name)).to(args.device)
        check_agreement(
            f"fusedops and {name}", expected, engines.Transformers(model, [requests[0].prompt]).prefill(), 0.1
        )
        batched = functools.partial(in_batches, args.batch_size, functools.partial(hf_generate, model))
        report(f"transformers generate, {name}", batched)
        report(f"transformers generate_batch, {name}", functools.partial(hf_generate_batch, model))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="cpu", help="nano-vllm's is for GPUs")
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--dtypes", nargs="*", choices=["bfloat16", "float32"], default=["bfloat16", "float32"], help="transformers'"
    )
    parser.add_argument("--batch-size", type=int, default=FIXED_BATCH, help="for transformers' generate")
    args = parser.parse_args()

    fields = seeded.QWEN3_0_6B | (_TINY if args.workload == "tiny" else {})
    requests = requests_of(args.workload, fields["vocab_size"])
    machine = (
        f"{processor_name()}, {torch.get_num_threads()} threads"
        if args.device == "cpu"
        else torch.cuda.get_device_name()
    )
    print(f"{machine}: {len(requests)} requests\n{'':42}{'tokens/s':>10}{'LLM is':>10}")
    with tempfile.TemporaryDirectory() as scratch:
        seeded.write_seeded_checkpoint(Path(scratch), fields)
        compare(Path(scratch), requests, args)


if __name__ == "__main__":
    main()
