"""Makes a folder appear only once it is whole."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from fusedops.checkpoints.files import CONFIG_FILE


def _scratch_name(folder: Path) -> str:
    """It is the same for every attempt, so that each finds and removes what a killed one left."""
    return f".{folder.resolve().name}.partial"


def check_free(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; give a folder to save in")
    if folder.exists() and any(path.name != _scratch_name(folder) for path in folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty; name a new or an empty folder")


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields a folder to write in, which then becomes `folder`."""
    check_free(folder)
    folder = folder.resolve()
    # Neither a mount point nor the working directory can be replaced, so they get the files one by one.
    stays = folder.exists() and (os.path.ismount(folder) or folder.samefile(Path.cwd()) or any(folder.iterdir()))
    scratch = (folder if stays else folder.parent) / _scratch_name(folder)
    scratch.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(scratch / "lock").acquire(blocking=False)
    except Timeout as error:
        raise OSError(f"another process is saving to {folder}") from error
    with held:
        try:
            stage = scratch / "model"
            shutil.rmtree(stage, ignore_errors=True)
            stage.mkdir()
            yield stage
            if stays:
                check_free(folder)
                for path in sorted(stage.iterdir(), key=lambda path: path.name == CONFIG_FILE):
                    path.rename(folder / path.name)
            else:
                stage.rename(folder)  # This fails if something has filled the folder meanwhile.
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
