import importlib
import sys
from pathlib import Path

import pytest


@pytest.fixture
def example(monkeypatch, tmp_path, capsys):
    """Runs an example in this process, and returns what it printed."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    monkeypatch.setenv("MINILOW_DATA", str(tmp_path / "no-data"))
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        module = importlib.import_module(name)
        module.run(module.main)
        return capsys.readouterr().out

    return run
