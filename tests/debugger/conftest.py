import io
import sys

import pytest

from monarch.actor import debug_client
from monarch.sim import Simulation


@pytest.fixture(autouse=True)
def private_places(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("MONARCH_RUNTIME_DIR", str(tmp_path / "run"))
    monkeypatch.setenv("MONARCH_DEBUG_SERVER_PORT", "0")
    for name in ("MONARCH_TOKEN", "MONARCH_DEBUG_SERVER_HOST", "PYTHONBREAKPOINT"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(autouse=True)
def type_in(monkeypatch):
    """Replaces standard input with these lines."""

    def type_in(*lines):
        monkeypatch.setattr(sys, "stdin", io.StringIO("".join(f"{line}\n" for line in lines)))

    type_in()
    return type_in


@pytest.fixture
def sim():
    with Simulation(max_time=3600) as sim:
        yield sim


@pytest.fixture
def console(type_in, capsys):
    """Types lines into `enter`, and returns what it printed."""

    def console(*lines):
        type_in(*lines)
        capsys.readouterr()
        debug_client().enter.call_one().get(60)
        return capsys.readouterr().out

    return console
