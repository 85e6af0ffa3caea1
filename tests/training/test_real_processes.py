"""Every test of this folder that needs no simulator, on one mesh of real processes."""

import pytest
from conftest import running_on
from portable import portable_tests

from monarch.actor import this_host


@pytest.fixture(scope="module")
def procs():
    """One for all, since each proc takes seconds to import torch. Each test has a new engine."""
    with running_on("real"):
        yield this_host().spawn_procs({"gpus": 2})


globals().update(portable_tests("training"))
