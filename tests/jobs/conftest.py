import os
import sys

import pytest
from workers.conftest import certificates  # noqa: F401

from jobs.support import TOKEN


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Jobs keep their cache, logs and token away from the real ones."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MONARCH_TOKEN", TOKEN)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


class StandIns:
    """Shell scripts in place of programs. The real ones are tested in tests/cluster."""

    def __init__(self, folder):
        self.folder = folder

    def add(self, name, body=""):
        path = self.folder / name
        path.write_text(f'#!/bin/sh\nprintf "%s\\0" "$@" > "$0.argv"\n{body}\n')
        path.chmod(0o755)

    def argv(self, name):
        """Of its last run; None if it has not run."""
        path = self.folder / f"{name}.argv"
        return path.read_text().split("\0")[:-1] if path.exists() else None


@pytest.fixture
def programs(tmp_path_factory, monkeypatch):
    stand_ins = StandIns(tmp_path_factory.mktemp("bin"))
    for name in ("ssh", "sbatch", "squeue", "scancel", "scontrol", "sinfo", "srun"):
        stand_ins.add(name, "exit 1")
    monkeypatch.setenv("PATH", f"{stand_ins.folder}{os.pathsep}{os.environ['PATH']}")
    return stand_ins
