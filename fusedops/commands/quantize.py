"""`fusedops quantize`: saves a model in a low-bit format, and says what that cost."""

import argparse
import math
import shutil
from pathlib import Path
from typing import Any

import torch

from fusedops import models
from fusedops.calibration import samples
from fusedops.calibration.divergence import kl_divergence
from fusedops.calibration.fitting import calibrated
from fusedops.checkpoints.writing.staging import staged
from fusedops.commands.session import choose_device, say
from fusedops.models.architecture import EMBEDDING
from fusedops.models.layers.parallel import Ranks
from fusedops.models.loader.finding import resolve
from fusedops.models.loader.opening import Opened, open_model
from fusedops.models.loader.tokenizer_files import has_tokenizer, load_tokenizer
from fusedops.models.loading import named_dtype
from fusedops.weights.formats import FORMATS, GROUPED_QUANTS, QUANT_FORMATS

# The number of texts and their length in tokens. Each has a seed of its own, so the two share no text.
CALIBRATION_SIZE, TEST_SIZE = (64, 256), (8, 128)
OWN_TEXT = object()  # The value of a `--calibrate` that names no file.


def run(args: argparse.Namespace) -> None:
    if args.calibrate is not None and args.quant not in GROUPED_QUANTS:
        raise ValueError(f"--calibrate needs --quant to be one of {', '.join(GROUPED_QUANTS)}, got {args.quant}")
    device = choose_device(args.device)
    # The output is claimed first, so that one which cannot be written fails before the download and the calibration.
    with staged(Path(args.output).expanduser()) as stage:
        folder = resolve(args.model, args.revision, tokenizer=True)
        opened = open_model(folder, None, Ranks(), named_dtype(args.dtype), args.adapter)
        _check_space(opened, args.quant, stage, args.output)
        tokenizer = load_tokenizer(folder) if has_tokenizer(folder) else None
        _quantized(args, opened, device, tokenizer).save(stage)
    output = Path(args.output).expanduser().resolve()
    say(f"saved {sum(path.stat().st_size for path in output.iterdir()) / 1e6:,.0f} MB in {output}")
    if not opened.has_head:
        say("the model has no head, so there is no KL divergence to measure")
        return
    saved = models.load(output, device=device)
    texts = samples.written_by(saved, tokenizer, *TEST_SIZE, seed=1)
    divergence = kl_divergence(opened, saved, texts)
    say(f"KL divergence from the original: {divergence:.4f}, on {sum(map(len, texts)):,} tokens of fresh text")


def _check_space(opened: Opened, quant: str, stage: Path, output: str) -> None:
    """Counts only the codes and the embedding, so it never refuses a disk that has room for the model."""
    matrices, code_bits = opened.checkpoint.matrices, FORMATS[QUANT_FORMATS[quant]].bits
    bits = dict.fromkeys(matrices.values(), code_bits) | {matrices[f"{EMBEDDING}.weight"]: 8 * opened.dtype.itemsize}
    needed, disk = sum(math.prod(matrix.shape) * each for matrix, each in bits.items()) // 8, shutil.disk_usage(stage)
    if disk.total and disk.free < needed:  # Some network file systems report no size at all.
        raise OSError(
            f"{output} needs at least {needed / 1e6:,.1f} MB, and its disk has {disk.free / 1e6:,.1f} MB free"
        )


def _quantized(args: argparse.Namespace, opened: Opened, device: torch.device, tokenizer: Any) -> models.Model:
    options: dict[str, Any] = {"device": device, "dtype": opened.dtype, "adapter": args.adapter, "progress": True}
    if args.calibrate is None:
        return models.load(opened.folder, quant=args.quant, group_size=args.group_size, **options)
    count, length = CALIBRATION_SIZE
    if args.calibrate is OWN_TEXT:  # In int8 the model writes nearly the same text, in half of the memory.
        texts = samples.written_by(
            models.load(opened.folder, quant="int8", **options), tokenizer, count, length, seed=0
        )
    elif tokenizer is None:
        raise ValueError(f"a text to calibrate on needs a tokenizer, and {opened.folder} has none")
    else:
        texts = samples.from_file(
            Path(args.calibrate).expanduser(), tokenizer, count, min(length, opened.config.context)
        )
    return calibrated(opened, device, args.quant, args.group_size, texts)
