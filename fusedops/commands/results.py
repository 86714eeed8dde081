"""The output file of `fusedops batch`. It is only ever added to, a whole line at a time, so a killed job can go on."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from fusedops.commands.jobs import NOT_A_RESULT, Form, Job, Result


def _encoded(value: Any) -> bytes:
    """A lone surrogate, which JSON allows in an id, can be written only as its escape."""
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")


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

    def earlier(self, form: Form, next_job: Callable[[], Job | None]) -> Iterator[None]:
        """Yields once for each result that the file has, and refuses a file that another job wrote.

        If the job was killed in the middle of a line, this drops that part.
        """
        if self._file is None:
            return
        whole_bytes = 0
        for line in self._file:
            if line.strip():
                job = next_job()
                if job is not None and self._is_cut_off(line, *form.first_fields(job)):
                    break
                self._count(form, self._checked(line, form, job))
                yield
            whole_bytes += len(line)
        self._file.seek(whole_bytes)
        self._file.truncate()

    def write(self, form: Form, result: Result) -> None:
        file = self._file or self._open("xb")
        file.write(_encoded(result) + b"\n")
        file.flush()
        self._count(form, result)

    def _is_cut_off(self, line: bytes, first_fields: Result, next_name: str) -> bool:
        """Only the start of the very result that was due may be dropped. Anything else is someone's own data."""
        start = b"%b, %b: " % (_encoded(first_fields)[:-1], _encoded(next_name))
        # A user's own object may begin with an id and a text too.
        is_own_object = (
            next_name == "text" and not self.lines and line.rstrip().endswith(b"}") and b'"finish_reason": ' not in line
        )
        return not line.endswith(b"\n") and start.startswith(line[: len(start)]) and not is_own_object

    def _open(self, mode: str) -> IO[bytes]:
        import fcntl  # Missing on Windows, where the package must still import.

        self._file = file = self._path.open(mode)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            file.close()
            raise OSError(f"another job is writing {self._path}") from error
        return file

    def _checked(self, line: bytes, form: Form, job: Job | None) -> Result:
        try:
            result = json.loads(line)
        except (ValueError, RecursionError):
            result = None
        try:
            if not (isinstance(result, dict) and line.endswith(b"\n")):
                raise ValueError(NOT_A_RESULT)
            if job is None:
                raise ValueError("has no line of the input")
            form.check_earlier(result, job)
        except ValueError as error:
            raise ValueError(f"cannot resume {self._path}: its result {self.lines + 1} {error}") from error
        return result

    def _count(self, form: Form, result: Result) -> None:
        self.lines += 1
        self.errors += form.has_failed(result)
