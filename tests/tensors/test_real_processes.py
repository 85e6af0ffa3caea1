"""Every test of this folder that needs no simulator, on one mesh of real processes."""

import importlib
import inspect
from pathlib import Path

import pytest
import torch
from conftest import child_processes

import monarch
from monarch.actor import proc_mesh, shutdown_context

from .support import failure_of

_LEFT_OUT = ("test_real_processes", "test_gpu", "test_misuse")  # no misuse reaches a worker


@pytest.fixture(scope="module")
def procs():
    """One for all, since each proc takes seconds to import torch. Each test has a new engine."""
    children_before = child_processes()
    try:
        yield proc_mesh(hosts=2, gpus=2)
    finally:
        shutdown_context().get()
    assert child_processes() <= children_before, "the tests left processes behind"


def _portable_tests():
    for path in sorted(Path(__file__).parent.glob("test_*.py")):
        if path.stem not in _LEFT_OUT:
            for name, test in vars(importlib.import_module(f".{path.stem}", __package__)).items():
                if name.startswith("test_"):
                    fixtures = inspect.signature(test).parameters.keys()
                    if fixtures & {"procs", "mesh", "idle_mesh"} and "simulation" not in fixtures:
                        yield f"{path.stem}_{name.removeprefix('test_')}", test


globals().update(_portable_tests())


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a CUDA device")
def test_too_few_gpus_is_a_clear_error(procs):
    with procs.activate():
        x = torch.ones(1, device="cuda")
        assert "needs a GPU of its own" in str(failure_of(x))
        with pytest.raises(monarch.DeviceException, match="needs a GPU of its own"):
            monarch.inspect(x.reduce("gpus"))  # a rank with a GPU would wait for the others
