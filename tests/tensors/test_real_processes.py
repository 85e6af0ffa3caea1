"""Every test of this folder that needs no simulator, on one mesh of real processes."""

import pytest
import torch
from conftest import running_on
from portable import portable_tests

import monarch
from monarch.actor import proc_mesh

from .support import failure_of


@pytest.fixture(scope="module")
def procs():
    """One for all, since each proc takes seconds to import torch. Each test has a new engine."""
    with running_on("real"):
        yield proc_mesh(hosts=2, gpus=2)


globals().update(portable_tests("tensors", left_out=["test_misuse"]))  # no misuse reaches a worker


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a CUDA device")
def test_too_few_gpus_is_a_clear_error(procs):
    with procs.activate():
        x = torch.ones(1, device="cuda")
        assert "needs a GPU of its own" in str(failure_of(x))
        with pytest.raises(monarch.DeviceException, match="needs a GPU of its own"):
            monarch.inspect(x.reduce("gpus"))  # a rank with a GPU would wait for the others
