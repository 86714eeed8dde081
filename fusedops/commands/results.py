"""The output file of `fusedops batch`. It is only ever added to, a whole line at a time, so a killed job can go on."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

_LINE_START = b'{"id": '


def _is_start_of_result(text: bytes) -> bool:
    """A whole object without a result is someone's own data, such as an input file of one line."""
    try:
        return "finish_reason" in json.loads(text) and text.startswith(_LINE_START)
    except ValueError:
        return _LINE_START.startswith(text[: len(_LINE_START)])
    except TypeError:
        return False


class Results:
    """A new file is made by the first `write`, so a job that cannot start leaves nothing behind."""

    def __init__(self, path: Path, *, resume: bool) -> None:
        self._path = path
        self._file: IO[bytes] | None = None
        self.lines = self.errors = 0
        if not path.parent.is_dir():
            raise FileNotFoundError(f"there is no folder {path.parent}")
        if path.exists() and not resume:
            raise FileExistsError(f"{path} exists; pass --resume to continue it, or name another file")
        if path.exists():
            self._open("r+b")

    def __enter__(self) -> "Results":
        return self

    def __exit__(self, *_: object) -> None:
        if self._file is not None:
            self._file.close()

    def skip_finished(self, ids: Iterator[Any]) -> None:
        """Takes an id for each line that the file has, and refuses a file that another job wrote."""
        if self._file is None:
            return
        whole_bytes = 0
        for line in self._file:
            if not line.endswith(b"\n") and _is_start_of_result(line):
                break  # The job was killed while it wrote this line.
            if line.strip():
                self._count(self._checked(line, ids))
            whole_bytes += len(line)
        self._file.seek(whole_bytes)
        self._file.truncate()

    def write(self, result: dict[str, Any]) -> None:
        file = self._file or self._open("xb")
        # A lone surrogate, which JSON allows in an id, can be written only as its escape.
        file.write(json.dumps(result, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
        file.flush()
        self._count(result)

    def _open(self, mode: str) -> IO[bytes]:
        import fcntl  # Missing on Windows, where the package must still import.

        self._file = file = self._path.open(mode)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            file.close()
            raise OSError(f"another job is writing {self._path}") from error
        return file

    def _checked(self, line: bytes, ids: Iterator[Any]) -> dict[str, Any]:
        refusal = f"cannot resume {self._path}: its result {self.lines + 1}"
        try:
            result = json.loads(line)
        except ValueError:
            result = None
        if not (isinstance(result, dict) and {"id", "finish_reason"} <= result.keys() and line.endswith(b"\n")):
            raise ValueError(f"{refusal} is not a line that `fusedops batch` wrote")
        for expected in ids:
            if result["id"] != expected:
                raise ValueError(f"{refusal} has the id {result['id']!r:.80}, and the input has {expected!r:.80}")
            return result
        raise ValueError(f"{refusal} has no line of the input")

    def _count(self, result: dict[str, Any]) -> None:
        self.lines += 1
        self.errors += result["finish_reason"] == "error"
