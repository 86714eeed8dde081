"""Fine-tunes SmolLM2 with TRL, in full or with LoRA, and then asks it what it learnt. Needs `pip install trl peft`."""

import argparse
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

import fusedops

FACTS = {
    "Where is the northernmost lighthouse?": "It is at Pellam Point.",
    "How fast does its lamp turn?": "The lamp turns once in nine seconds.",
    "When does the keeper buy bread?": "The keeper rows to the village every Thursday.",
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="folder or hub id")
parser.add_argument("--output", type=Path, required=True, help="a new folder for the adapter or the model")
parser.add_argument("--full", action="store_true", help="train every weight, and not an adapter")
parser.add_argument("--quant", choices=["fp8", "int8", "int4"], help="quantise the weights beneath the adapter")
parser.add_argument("--steps", type=int, default=20)
args = parser.parse_args()
if args.output.exists():
    parser.error(f"{args.output} already exists")
if args.full and args.quant:
    parser.error("quantised weights are frozen, so --quant cannot go with --full")

model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
fusedops.patch(model, args.quant)  # The one line. TRL has a chunked loss of its own, so `fused_loss` would add nothing.

chats = [
    {"prompt": [{"role": "user", "content": question}], "completion": [{"role": "assistant", "content": answer}]}
    for question, answer in FACTS.items()
]
has_gpu = torch.cuda.is_available()
trainer = SFTTrainer(
    model,
    SFTConfig(
        str(args.output),
        max_steps=args.steps,
        learning_rate=1e-4 if args.full else 2e-3,
        packing=True,
        pad_to_multiple_of=None,
        gradient_checkpointing=False,
        bf16=has_gpu,
        use_cpu=not has_gpu,
        logging_steps=5,
        save_strategy="no",
    ),
    train_dataset=Dataset.from_list(chats),
    peft_config=None if args.full else LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
)
trainer.train()
trainer.save_model()

llm = fusedops.LLM(args.output) if args.full else fusedops.LLM(args.model, adapter=args.output)
print(llm.chat([chats[0]["prompt"]], fusedops.SamplingParams(max_tokens=24, temperature=0))[0].text)
