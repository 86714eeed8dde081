"""Streams an answer. `fusedops generate` adds sampling flags, files of prompts and chat."""

import argparse
import os
import sys
import time

import torch

import fusedops

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", help="folder or hub id (default: Qwen/Qwen3-0.6B)")
parser.add_argument("--prompt", default="In two sentences, why is the sky blue?")
parser.add_argument("--max-new-tokens", type=int, default=128)
parser.add_argument("--device", default="cpu")
parser.add_argument("--quant", choices=["fp8", "int8", "int4", "uint4", "mxfp4"])
parser.add_argument("--tensor-parallel", action="store_true", help="split the model across torchrun's processes")
args = parser.parse_args()

# Every rank runs this same script on its share of each layer, and gets the same tokens.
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
llm = fusedops.LLM(source, max_batch=1, device=args.device, quant=args.quant, process_group=group, progress=prints)

prompt = llm.tokenizer.encode(args.prompt)
if llm.tokenizer.chat_template:
    messages = [{"role": "user", "content": args.prompt}]
    prompt = llm.tokenizer.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=False)["input_ids"]

# `llm.stream` gives just the text. This loop takes the steps itself, so that it can count and time the tokens.
request = llm.add(prompt, fusedops.SamplingParams(temperature=0, max_tokens=args.max_new_tokens))
answer, shown, times = None, 0, []
while answer is None or answer.finish_reason is None:
    if request in (advanced := llm.step()):
        answer = advanced[request]
        times.append(time.perf_counter())
        text = answer.text or ""
        if prints:
            print(text[shown:], end="", flush=True)
        shown = len(text)
if answer.error:
    sys.exit(answer.error)

# The first token comes from the prefill. Each later one reads every weight once, so memory bandwidth sets the speed.
if prints:
    speed = (len(times) - 1) / max(times[-1] - times[0], 1e-9)
    print(f"\n{speed:.1f} tokens/s, {speed * llm.model.bytes_per_step([len(prompt) + len(times) // 2]) / 1e9:.1f} GB/s")
if group is not None:
    # NCCL waits for the recorded steps to go, and gloo's threads can abort the exit unless the group has gone.
    del llm, group
    torch.distributed.destroy_process_group()
