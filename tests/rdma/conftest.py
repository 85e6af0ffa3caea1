"""`owner` runs a test in the simulator and on each real route. Real procs serve many tests."""

import pytest

from monarch import config
from monarch.actor import proc_mesh, shutdown_context
from monarch.sim import Simulation
from rdma.support import PATIENCE_S, ROUTES, Remote


@pytest.fixture(scope="package")
def real_procs():
    """By route."""
    yield {}
    shutdown_context().get()


@pytest.fixture(params=ROUTES)
def route(request, real_procs):
    if request.param == "sim":
        with Simulation(max_time=3600):
            yield "sim"
    else:
        with config.configured(rdma_route=request.param):
            yield request.param


@pytest.fixture
def procs(route, real_procs):
    if route == "sim":
        return proc_mesh(gpus=1)
    if route not in real_procs:
        real_procs[route] = proc_mesh(gpus=1)
    return real_procs[route]


@pytest.fixture
def owner(procs):
    owner = Remote(procs)
    yield owner
    owner.actor.stop().get(PATIENCE_S)
