"""A test that takes `procs` or `mesh` runs in the simulator, and again in test_real_processes."""

import pytest
from tensors.conftest import idle_mesh, mesh, simulation  # noqa: F401

from monarch.actor import this_host


@pytest.fixture
def procs(simulation):  # noqa: F811
    return this_host().spawn_procs({"gpus": 2})


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working directory, where a Simulator writes."""
    monkeypatch.chdir(tmp_path)
    return tmp_path
