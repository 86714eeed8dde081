import io
import sys

import pytest

from fusedops import cli


@pytest.fixture
def run(capsys, monkeypatch):
    def run(*argv, stdin="", status=0):
        data = io.BytesIO(stdin.encode()) if isinstance(stdin, str) else stdin
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(data, "utf-8"))
        capsys.readouterr()
        assert cli.main(list(map(str, argv))) == status
        return capsys.readouterr()

    return run
