"""A test that takes `procs` or `mesh` runs in the simulator, and again in test_real_processes."""

import pytest

import monarch
from monarch.actor import proc_mesh
from monarch.sim import Simulation


@pytest.fixture
def simulation():
    with Simulation(max_time=3600) as simulation:
        yield simulation


@pytest.fixture
def procs(simulation):
    return proc_mesh(hosts=2, gpus=2)


@pytest.fixture
def idle_mesh(procs):
    """Leaving it raises any failure that the test did not fetch."""
    mesh = monarch.spawn_tensor_engine(procs)
    yield mesh
    mesh.exit()


@pytest.fixture
def mesh(idle_mesh):
    with idle_mesh.activate():
        yield idle_mesh


@pytest.fixture
def spawn(procs, mesh):
    """For actors that stop with the test, as the procs may not."""
    spawned = []

    def spawn(Class, *args, on=procs):
        spawned.append(on.spawn(f"actors{len(spawned)}", Class, *args))
        return spawned[-1]

    yield spawn
    for actors in spawned:
        actors.stop().get()
