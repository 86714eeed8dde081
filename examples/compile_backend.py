"""An unmodified transformers model reaches the fused ops through torch.compile."""

import argparse
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusedops

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="folder or hub id")
args = parser.parse_args()

model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
tokenizer = AutoTokenizer.from_pretrained(args.model)
ids = tokenizer("One, two, three, four,", return_tensors="pt").input_ids

with torch.no_grad():
    fusedops.explain(model, ids, use_cache=False)
    compiled = torch.compile(model, backend="fusedops")  # The one line. It needs no import of fusedops.
    for name, run in (("eager", model), ("fusedops", compiled)):
        token = run(ids, use_cache=False).logits[0, -1].argmax()
        print(f"{name}: the next token is {tokenizer.decode(token)!r}")
