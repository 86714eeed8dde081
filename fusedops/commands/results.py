"""The output file of `fusedops batch`. It is only ever added to, a whole line at a time, so a killed job can go on."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from fusedops.engine.params import Completion


class Source(NamedTuple):
    """What a result answers."""

    id: Any
    line_number: int
    line_digest: str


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

    def earlier(self, next_source: Callable[[], Source | None], settings_digest: str) -> Iterator[None]:
        """Yields once for each result that the file has, and refuses a file that another job wrote.

        If the job was killed in the middle of a line, this drops that part.
        """
        if self._file is None:
            return
        whole_bytes = 0
        for line in self._file:
            if line.strip():
                source = next_source()
                if source is not None and self._is_cut_off(line, source):
                    break
                self._count(self._checked(line, source, settings_digest))
                yield
            whole_bytes += len(line)
        self._file.seek(whole_bytes)
        self._file.truncate()

    def write(self, source: Source, completion: Completion, settings_digest: str) -> None:
        error = completion.error and f"line {source.line_number}: {completion.error}"
        result = {
            "id": source.id,
            **vars(completion),
            "error": error,
            "digest": f"{source.line_digest}-{settings_digest}",
        }
        file = self._file or self._open("xb")
        file.write(_encoded(result) + b"\n")
        file.flush()
        self._count(result)

    def _is_cut_off(self, line: bytes, source: Source) -> bool:
        """Only the start of the very result that was due may be dropped. Anything else is someone's own data."""
        start = b'{"id": %b, "text": ' % _encoded(source.id)
        is_own_object = not self.lines and line.rstrip().endswith(b"}") and b'"finish_reason": ' not in line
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

    def _checked(self, line: bytes, source: Source | None, settings_digest: str) -> dict[str, Any]:
        refusal = f"cannot resume {self._path}: its result {self.lines + 1}"
        try:
            result = json.loads(line)
        except (ValueError, RecursionError):
            result = None
        if not (isinstance(result, dict) and {"id", "finish_reason"} <= result.keys() and line.endswith(b"\n")):
            raise ValueError(f"{refusal} is not a line that `fusedops batch` wrote")
        if source is None:
            raise ValueError(f"{refusal} has no line of the input")
        if result["id"] != source.id:
            raise ValueError(f"{refusal} has the id {result['id']!r:.80}, and the input has {source.id!r:.80}")
        if "digest" in result:  # Files from release 0.2.0 have none.
            line_digest, _, their_settings = str(result["digest"]).partition("-")
            if line_digest != source.line_digest:
                raise ValueError(f"{refusal} answers another line than line {source.line_number} of the input")
            if their_settings != settings_digest:
                raise ValueError(f"{refusal} came from another model or other flags")
        return result

    def _count(self, result: dict[str, Any]) -> None:
        self.lines += 1
        self.errors += result["finish_reason"] == "error"
