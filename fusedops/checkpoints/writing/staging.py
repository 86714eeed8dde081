"""Makes a folder appear only once it is whole."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from fusedops.checkpoints.files import CONFIG_FILE

_MAX_NAME_BYTES = 200  # File systems allow 255, and the scratch folder's name is longer than the output's.


def _scratch_name(folder: Path) -> str:
    """It is the same for every attempt, so that each finds and removes what a killed one left."""
    return f".{os.fsencode(folder.name)[:_MAX_NAME_BYTES].decode(errors='ignore')}.partial"


def _check_free(folder: Path) -> None:
    for path in (folder, *folder.parents):
        if os.path.lexists(path) and not path.is_dir():
            raise NotADirectoryError(f"{path} is a file; give a folder to save in")
    if folder.exists() and any(path.name != _scratch_name(folder) for path in folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty; name a new or an empty folder")


def _must_stay(folder: Path) -> bool:
    """Whether a folder cannot be replaced by a rename, and so must get its files one by one."""
    if not folder.exists():
        return False
    is_fixed = os.path.ismount(folder) or folder.samefile(Path.cwd()) or not os.access(folder.parent, os.W_OK)
    return is_fixed or any(folder.iterdir())


@contextlib.contextmanager
def _scratch_folder(folder: Path, parent: Path) -> Iterator[Path]:
    """Makes and locks it. Afterwards it is removed, with any parents that were made for it and are still empty."""
    scratch = parent / _scratch_name(folder)
    new_parents = [path for path in scratch.parents if not os.path.lexists(path)]
    try:
        try:
            scratch.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):
                folder.stat()  # This raises if the folder's own name is too long.
            held = FileLock(scratch / "lock").acquire(blocking=False)
        except Timeout as error:
            raise OSError(f"another process is saving to {folder}") from error
        except OSError as error:
            with contextlib.suppress(OSError):
                scratch.rmdir()
            raise type(error)(f"cannot save to {folder}: {error.strerror}") from error
        with held:
            try:
                yield scratch
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
    finally:
        for path in new_parents:
            with contextlib.suppress(OSError):
                path.rmdir()


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields a folder to write in, which then becomes `folder`. It raises on entry if `folder` cannot be written."""
    folder = Path(os.path.realpath(folder))
    _check_free(folder)
    stays = _must_stay(folder)
    with _scratch_folder(folder, folder if stays else folder.parent) as scratch:
        stage = scratch / "model"
        shutil.rmtree(stage, ignore_errors=True)
        stage.mkdir()
        yield stage
        if stays:
            _check_free(folder)
            for path in sorted(stage.iterdir(), key=lambda path: path.name == CONFIG_FILE):
                path.rename(folder / path.name)
        else:
            stage.rename(folder)  # This fails if something has filled the folder meanwhile.
