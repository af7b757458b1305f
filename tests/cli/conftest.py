import sys
from typing import NamedTuple

import pytest

from opera_cli.main import main
from tests.cli.support import parse_jsonl


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def rows(self):
        assert self.code == 0, self.err
        return parse_jsonl(self.out)

    @property
    def error(self):
        """The one line of a refusal."""
        assert (self.code, self.out) == (1, "")
        [line] = self.err.splitlines()
        assert line.startswith("error: ")
        return line


@pytest.fixture
def cli(model_dir, tmp_path, monkeypatch, capsys):
    """Runs the command in this process and in `tmp_path`, by default with the tiny model."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def run(command, *args, model=model_dir):
        monkeypatch.setattr(sys, "argv", ["opera-kernels", command, *map(str, args)])
        sys.argv += ["--model", str(model), "--device", "cpu"] if model else []
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return Outcome(stop.value.code, *capsys.readouterr())

    return run
