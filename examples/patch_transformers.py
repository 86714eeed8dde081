"""One line makes a transformers model generate on the fused ops."""

import argparse
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusedops

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="folder or hub id")
parser.add_argument("--quant", choices=["fp8", "int8", "int4", "uint4", "mxfp4"])
args = parser.parse_args()

model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
tokenizer = AutoTokenizer.from_pretrained(args.model)
inputs = tokenizer("One, two, three, four,", return_tensors="pt")


def generate(label: str) -> None:
    model.generate(**inputs, max_new_tokens=2)  # Warms up, and builds the kernels on first use.
    start = time.perf_counter()
    ids = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0, inputs.input_ids.shape[1] :]
    print(f"{label}: {len(ids) / (time.perf_counter() - start):.1f} tokens/s, {tokenizer.decode(ids)!r}")


generate("original")
fusedops.patch(model, quant=args.quant)  # The one line.
generate("patched")
