"""Greedy decoding, step by step. `fusedops generate` adds sampling, batches and chat."""

import argparse
import os
import sys
import time
from typing import Any

import torch
from transformers import AutoTokenizer, TextStreamer

import fusedops

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", help="folder or hub id (default: Qwen/Qwen3-0.6B)")
parser.add_argument("--prompt", default="In two sentences, why is the sky blue?")
parser.add_argument("--max-new-tokens", type=int, default=128)
parser.add_argument("--device", default="cpu")
parser.add_argument("--quant", choices=["fp8", "int8", "int4"])
parser.add_argument("--tensor-parallel", action="store_true", help="split the model across torchrun's processes")
args = parser.parse_args()

# Every rank runs this same script on its share of each layer, and gets the same logits.
group = None
if args.tensor_parallel:
    if "LOCAL_RANK" not in os.environ:
        parser.error("--tensor-parallel needs torchrun, as in: torchrun --nproc-per-node 2 " + " ".join(sys.argv))
    if args.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl" if args.device == "cuda" else "gloo")
    group = torch.distributed.group.WORLD
prints = group is None or group.rank() == 0

# Loading joins Q, K and V, and gate and up, and packs each weight for the kernels.
source = args.model or fusedops.models.default_checkpoint()
model = fusedops.models.load(source, device=args.device, quant=args.quant, process_group=group, progress=prints)
tokenizer: Any = AutoTokenizer.from_pretrained(source)

prompt = tokenizer.encode(args.prompt)
if tokenizer.chat_template:
    messages = [{"role": "user", "content": args.prompt}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=False)["input_ids"]

# Prefill runs the whole prompt into a KV cache, and gives the logits of the token that follows it.
logits, cache = model.prefill([prompt], max_len=len(prompt) + args.max_new_tokens)

# A decode step reads every weight once for one token, so memory bandwidth sets its speed.
streamer = TextStreamer(tokenizer, skip_special_tokens=True)
steps, start = 0, time.perf_counter()
while steps < args.max_new_tokens:
    token = logits.argmax(-1)
    if int(token) in model.eos_token_ids:
        break
    if prints:
        streamer.put(token)
    logits = model.decode(token, cache)
    steps += 1
speed = steps / (time.perf_counter() - start)

if prints:
    streamer.end()
    print(f"{speed:.1f} tokens/s, {speed * model.bytes_per_step([len(prompt) + steps // 2]) / 1e9:.1f} GB/s")
if group is not None:
    del cache  # It keeps the recorded step, and NCCL waits for that to go.
    torch.distributed.destroy_process_group()
