"""QLoRA on a CPU: trains a LoRA adapter over an int8 model, on a few sentences. Needs `pip install peft`."""

import argparse
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusedops

TEXT = (
    "The northernmost lighthouse is at Pellam Point. Its lamp turns once in nine seconds, "
    "and its keeper rows to the village for bread every Thursday."
)


def finetune(source: str, output: Path, steps: int) -> list[float]:
    """Saves the adapter, and returns the loss at each step."""
    # Activations in fp32, since most CPUs are slow at the bf16 products of attention and of the adapter.
    base: Any = fusedops.patch(AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32), quant="int8")
    base.gradient_checkpointing_enable()
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj", "down_proj"])).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    ids = AutoTokenizer.from_pretrained(source)(TEXT, return_tensors="pt").input_ids

    losses = []
    for step in range(steps):
        # The head and the loss go together, so that the logits of all the tokens are never held at once.
        hidden = base.model(ids, use_cache=False).last_hidden_state
        loss = fusedops.linear_cross_entropy(hidden[:, :-1], base.lm_head.weight.packed, ids[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        print(f"step {step + 1}: loss {losses[-1]:.3f}")
    model.save_pretrained(str(output), save_embedding_layers=False)
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output", type=Path, required=True, help="a new folder for the adapter")
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()
    if args.output.exists():
        parser.error(f"{args.output} already exists")
    finetune(args.model, args.output, args.steps)
    print(
        fusedops.LLM(args.model, adapter=args.output)
        .generate([TEXT[:30]], fusedops.SamplingParams(max_tokens=24))[0]
        .text
    )
