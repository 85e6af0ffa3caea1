"""`owner` runs a test in the simulator and on each real route. Real procs serve many tests."""

import functools

import pytest

from monarch import config
from monarch.actor import proc_mesh, shutdown_context
from monarch.sim import Simulation
from rdma.support import PATIENCE_S, ROUTES, Holder, Remote, filled


@pytest.fixture(scope="package")
def real_procs():
    """Starts them when first called. One proc serves every route, as torch is slow to import."""

    @functools.cache
    def start():
        procs = proc_mesh(gpus=1)
        procs.spawn("importer", Holder).run.call_one(lambda _: filled(1)).get()
        return procs

    yield start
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
    return proc_mesh(gpus=1) if route == "sim" else real_procs()


@pytest.fixture
def owner(route, procs):
    owner = Remote(procs)
    if route != "sim":
        owner.run(lambda _: config.configure(rdma_route=route))
    yield owner
    owner.actor.stop().get(PATIENCE_S)
