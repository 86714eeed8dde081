"""The `fusedops` command: its arguments, and how it reports errors."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence

import torch

from fusedops import __version__, _interrupt
from fusedops.bench import command as bench
from fusedops.checkpoints.files import one_line
from fusedops.commands import batch, generate, info, quantize, serve
from fusedops.weights.formats import QUANT_FORMATS

_MAX_THREADS = 4096
_DTYPES = ("bf16", "fp16", "fp32")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be an integer of at least 1, got {text!r}")
    return int(text)


def thread_count(text: str) -> int:
    if positive(text) > _MAX_THREADS:
        raise argparse.ArgumentTypeError(f"must be at most {_MAX_THREADS}, got {text}")
    return int(text)


def port_number(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"must be an integer from 0 to 65535, got {text!r}")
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

    generating = command("generate", generate.run, "answer prompts, or chat, with a Qwen, Llama or Mistral model")
    _add_model_arguments(generating)
    _add_generate_inputs(generating.add_argument_group("input"))
    _add_sampling_arguments(generating)
    batching = command("batch", batch.run, "answer each line of a JSONL file, and write a line for each")
    _add_model_arguments(batching)
    _add_batch_inputs(batching.add_argument_group("input and output"))
    _add_sampling_arguments(batching)
    serving = command("serve", serve.run, "serve a model over HTTP, with OpenAI's API")
    _add_model_arguments(serving)
    _add_server_arguments(serving.add_argument_group("server"))
    quantizing = command("quantize", quantize.run, "quantise a model, and save it in compressed-tensors")
    quantizing.add_argument("--model", required=True, help="folder, GGUF file or hub id")
    quantizing.add_argument("--revision", help="a branch, tag or commit of the model on the hub")
    quantizing.add_argument("--adapter", metavar="PATH", help="folder or hub id of a PEFT LoRA to merge in first")
    quantizing.add_argument("--quant", required=True, choices=QUANT_FORMATS, help="the format of the projections")
    quantizing.add_argument(
        "--group-size", type=int, default=32, choices=(32, 64, 128), help="inputs that share a scale (default: 32)"
    )
    quantizing.add_argument(
        "--calibrate", nargs="?", const=quantize.OWN_TEXT, metavar="TEXT_FILE",
        help="fit the rounding to sample text: the file's, or what the model writes itself",
    )  # fmt: skip
    quantizing.add_argument("--device", default="cpu", help="cpu (the default), cuda, npu, or auto")
    quantizing.add_argument("--dtype", choices=_DTYPES, help="of everything else (default: the checkpoint's)")
    quantizing.add_argument("--output", required=True, metavar="DIR", help="a new or empty folder")
    timing = command("bench", bench.run, "time the ops and a whole model against this machine's limits and PyTorch")
    timing.add_argument("--model", help="folder or hub id (default: seeded weights of Qwen3-0.6B's shape)")
    timing.add_argument("--device", default="cpu", help="cpu (the default), or cuda for NVIDIA and AMD")
    timing.add_argument("--only", nargs="+", choices=bench.SECTIONS, help="run these sections (default: all but rows)")
    timing.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes minutes")
    for subparser in (generating, batching, serving, quantizing, timing):
        subparser.add_argument(
            "--threads", type=thread_count, metavar="N", help="CPU threads (default: torch's choice)"
        )
    building = command("build", info.build, "build the kernels now, rather than on first use")
    building.add_argument("--device", choices=["cpu", "cuda"], help="default: the CPU, and a GPU if there is one")
    command("info", info.run, "show which kernel serves each op, and why")
    return parser


def _add_model_arguments(parser: argparse.ArgumentParser) -> None:
    model = parser.add_argument_group("model").add_argument
    model("--model", help="folder, GGUF file, hub id or owner/repo:Q4_K_M (default: Qwen/Qwen3-0.6B)")
    model("--revision", help="a branch, tag or commit of the model on the hub")
    model("--adapter", metavar="PATH", help="folder or hub id of a PEFT LoRA to merge into the model")
    model("--device", default="cpu", help="cpu (the default), cuda for NVIDIA and AMD, npu for Ascend, or auto")
    model("--dtype", choices=_DTYPES, help="default: the checkpoint's")
    model("--quant", choices=QUANT_FORMATS, help="quantise the weights while loading")
    model("--fp8-cache", action="store_true", help="keep the KV cache in FP8")
    model("--speculate", metavar="lookup|MODEL", help="guess tokens from the text so far, or with a small model")


def _add_template_arguments(inputs: argparse._ArgumentGroup) -> None:
    inputs.add_argument("--system", metavar="TEXT", help="a system message")
    inputs.add_argument("--think", action="store_true", help="let Qwen3 reason before it answers")
    inputs.add_argument("--raw", action="store_true", help="continue the text as it is, without the chat template")


def _add_generate_inputs(inputs: argparse._ArgumentGroup) -> None:
    source = inputs.add_mutually_exclusive_group().add_argument
    source("--prompt", action="append", help="a prompt; give it again for a batch")
    source("--prompts-file", metavar="FILE", help="UTF-8 text with one prompt a line; - reads standard input")
    source("--chat", action="store_true", help="chat interactively; /reset starts over and /exit ends")
    _add_template_arguments(inputs)
    inputs.add_argument(
        "--batch-size", type=positive, default=16, metavar="N", help="prompts run at once (default: 16)"
    )


def _add_batch_inputs(inputs: argparse._ArgumentGroup) -> None:
    line = "lines with prompt or messages, or OpenAI's batch file; - reads standard input"
    inputs.add_argument("input", metavar="IN.jsonl", help=line)
    inputs.add_argument("--output", required=True, metavar="OUT.jsonl", help="where results go; never overwritten")
    inputs.add_argument("--resume", action="store_true", help="continue a job that was stopped")
    _add_template_arguments(inputs)
    inputs.add_argument(
        "--batch-size", type=positive, metavar="N", help="lines run at once (default: 64; 256 on a GPU)"
    )


def _add_server_arguments(group: argparse._ArgumentGroup) -> None:
    server = group.add_argument
    server("--host", default="127.0.0.1", help="any but loopback needs an API key (default: 127.0.0.1)")
    server("--port", type=port_number, default=8000, help="0 takes a free one (default: 8000)")
    server(
        "--api-key", metavar="KEY", help="what clients must send (default: FUSEDOPS_API_KEY, which ps does not show)"
    )
    server("--name", help="the model's name in the API (default: --model)")
    server("--batch-size", type=positive, metavar="N", help="sequences run at once (default: 64; 256 on a GPU)")
    server("--cache-tokens", type=positive, metavar="N", help="the size of the KV cache (default: by free memory)")
    server("--max-requests", type=positive, default=512, metavar="N", help="running or waiting at once (default: 512)")


def _add_sampling_arguments(parser: argparse.ArgumentParser) -> None:
    sampling = parser.add_argument_group("sampling").add_argument
    sampling("--max-new-tokens", type=positive, metavar="N", help="default: 256")
    sampling("--sample", action="store_true", help="take the checkpoint's own settings, where no flag below gives one")
    sampling("--temperature", type=float, metavar="T", help="default: 0, the likeliest token; 1 with a filter below")
    sampling("--top-k", type=positive, metavar="K", help="sample from the K likeliest tokens")
    sampling("--top-p", type=float, metavar="P", help="sample from the fewest likeliest tokens that hold P")
    sampling("--min-p", type=float, metavar="P", help="drop tokens less than P times as likely as the likeliest")
    sampling("--repetition-penalty", type=float, metavar="X", help="above 1, makes tokens already seen less likely")
    sampling("--stop", action="append", metavar="TEXT", help="end an answer at this text; give it again for more")
    sampling("--seed", type=int, help="make sampling repeatable")


def _exit_on_signal(number: int, _: object) -> None:
    """Unlike the default action, an exception lets a half-written folder be removed."""
    raise SystemExit(128 + number)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        _interrupt.raise_from_now_on()
        if isinstance(sys.stdout, io.TextIOWrapper):  # A model may write a character that the terminal lacks.
            sys.stdout.reconfigure(errors="backslashreplace")
        args = make_parser().parse_args(argv)
        if args.threads is not None:
            torch.set_num_threads(args.threads)
        if argv is None:  # A program that calls this keeps its own handlers.
            signal.signal(signal.SIGTERM, _exit_on_signal)
        return args.run(args) or 0
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more on exit.
        return 141
    except (ValueError, OSError, ImportError, RuntimeError) as error:
        print(f"fusedops: error: {one_line(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
