"""`fusedops quantize`: loads a model in a low-bit format, and saves it."""

import argparse
from pathlib import Path

from fusedops import models
from fusedops.checkpoints.writing.staging import check_free
from fusedops.commands.session import say


def run(args: argparse.Namespace) -> None:
    output = Path(args.output).expanduser()
    check_free(output)
    options = {name: getattr(args, name) for name in ("revision", "dtype", "quant", "group_size")}
    models.load(args.model, **options, progress=True).save(output)
    say(f"saved {sum(path.stat().st_size for path in output.iterdir()) / 1e6:,.0f} MB in {output}")
