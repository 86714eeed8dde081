"""The `fusedops` command: its arguments, and how it reports errors."""

import argparse
import os
import sys
from collections.abc import Sequence

import torch

from fusedops import __version__
from fusedops.bench import command as bench
from fusedops.commands import generate, info
from fusedops.models.files import one_line
from fusedops.weights.quantise import QUANT_FORMATS


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be an integer of at least 1, got {text!r}")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    # No abbreviations: a flag added later would make them ambiguous.
    parser = argparse.ArgumentParser("fusedops", description="Fused LLM operators for PyTorch.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"fusedops {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: object, summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        subparser.set_defaults(run=run, threads=None)
        return subparser

    generating = command("generate", generate.run, "answer prompts, or chat, with a Qwen3, Qwen2 or Llama model")
    _add_generate_arguments(generating)
    timing = command("bench", bench.run, "time the ops and a whole model against this machine's limits and PyTorch")
    timing.add_argument("--model", help="folder or hub id (default: seeded weights of Qwen3-0.6B's shape)")
    timing.add_argument("--device", default="cpu", help="cpu (the default), or cuda for NVIDIA and AMD")
    timing.add_argument("--only", nargs="+", choices=bench.SECTIONS, help="run these sections (default: all but rows)")
    timing.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes minutes")
    for subparser in (generating, timing):
        subparser.add_argument("--threads", type=positive, metavar="N", help="CPU threads (default: torch's choice)")
    building = command("build", info.build, "build the kernels now, rather than on first use")
    building.add_argument("--device", choices=["cpu", "cuda"], help="default: the CPU, and a GPU if there is one")
    command("info", info.run, "show which kernel serves each op, and why")
    return parser


def _add_generate_arguments(parser: argparse.ArgumentParser) -> None:
    model = parser.add_argument_group("model").add_argument
    model("--model", help="folder or hub id (default: Qwen/Qwen3-0.6B)")
    model("--device", default="cpu", help="cpu (the default), cuda for NVIDIA and AMD, or npu for Ascend")
    model("--dtype", choices=generate.DTYPES, help="default: the checkpoint's")
    model("--quant", choices=QUANT_FORMATS, help="quantise the weights while loading")
    model("--fp8-cache", action="store_true", help="keep the KV cache in FP8")

    inputs = parser.add_argument_group("input")
    source = inputs.add_mutually_exclusive_group().add_argument
    source("--prompt", action="append", help="a prompt; give it again for a batch")
    source("--prompts-file", metavar="FILE", help="UTF-8 text with one prompt a line; - reads standard input")
    source("--chat", action="store_true", help="chat interactively; /reset starts over and /exit ends")
    inputs.add_argument("--system", metavar="TEXT", help="a system message")
    inputs.add_argument("--think", action="store_true", help="let Qwen3 reason before it answers")
    inputs.add_argument("--raw", action="store_true", help="continue the text as it is, without the chat template")
    inputs.add_argument(
        "--batch-size", type=positive, default=16, metavar="N", help="prompts run at once (default: 16)"
    )

    sampling = parser.add_argument_group("sampling").add_argument
    sampling("--max-new-tokens", type=positive, default=256, metavar="N", help="default: 256")
    sampling("--temperature", type=float, default=0.0, metavar="T", help="default: 0, the likeliest token")
    sampling("--top-k", type=positive, metavar="K", help="sample from the K likeliest tokens")
    sampling("--top-p", type=float, metavar="P", help="sample from the fewest likeliest tokens that hold P")
    sampling("--seed", type=int, help="make sampling repeatable")


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    if args.threads is not None:
        torch.set_num_threads(args.threads)
    try:
        args.run(args)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more on exit.
        return 141
    except (ValueError, OSError, ImportError, RuntimeError) as error:
        print(f"fusedops: error: {one_line(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    return 0
