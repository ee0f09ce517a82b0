import importlib
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(monkeypatch, tmp_path):
    """Imports an example as running it would, in an empty directory."""
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    return importlib.import_module


@pytest.fixture
def run(example, monkeypatch, capsys):
    """Runs an example in this process, and gives what it printed."""

    def run(name, *args):
        monkeypatch.setattr(sys, "argv", [f"{name}.py", *map(str, args)])
        example(name).main()
        return capsys.readouterr().out

    return run


@pytest.fixture
def refusal(run, capsys):
    """Runs an example that must exit with status 2, and gives its one line of error."""

    def refusal(*args):
        with pytest.raises(SystemExit) as stop:
            run(*args)
        assert stop.value.code == 2
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return refusal
