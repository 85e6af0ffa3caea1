"""The fixtures that run one test body on each backend, the simulator first."""

import contextlib
import gc
import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from monarch import config
from monarch.actor import Actor, endpoint, local_proc_mesh, proc_mesh, shutdown_context
from monarch.sim import Simulation

settings.register_profile(
    "ci", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.register_profile("thorough", parent=settings.get_profile("ci"), max_examples=2000)
settings.load_profile("ci")


def pytest_collection_finish():
    """The collector would spend a sixth of the run going over torch's objects and the tests'."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True, scope="session")
def _private_runtime_folder(tmp_path_factory):
    """Keeps the tests' jobs out of the user's own list, and off the debugger's usual port."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MONARCH_RUNTIME_DIR", str(tmp_path_factory.mktemp("runtime")))
        patch.setenv("MONARCH_DEBUG_SERVER_PORT", "0")
        yield


class _Pid(Actor):
    @endpoint
    def pid(self):
        return os.getpid()


class Backend:
    """In a "sim" test, constructors, `time.sleep`, `asyncio.run` and `os.kill` are simulated."""

    def __init__(self, name, sim):
        self.name = name
        self.sim = sim
        self.proc_mesh = local_proc_mesh if name == "in-process" else proc_mesh

    def pids(self, procs):
        """Spawns an actor to ask, which then holds the main thread if it is the first."""
        probe = procs.spawn("pids", _Pid)
        pids = probe.pid.call().get().values()
        probe.stop().get()
        return pids

    def kill(self, pid):
        assert self.name != "in-process"
        os.kill(pid, signal.SIGKILL)


def child_processes():
    children = set()
    for task in os.listdir("/proc/self/task"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # that thread has ended
            children.update(Path(f"/proc/self/task/{task}/children").read_text().split())
    return children


def _run_on(name):
    children_before = child_processes()
    try:
        if name == "sim":
            with Simulation(max_time=3600) as sim:
                yield Backend(name, sim)
        else:
            try:
                yield Backend(name, None)
            finally:
                shutdown_context().get()
    finally:
        config.clear_runtime_config()
    assert child_processes() <= children_before, "the test left processes behind"


@pytest.fixture(params=["sim", "in-process", "real"])
def backend(request):
    yield from _run_on(request.param)


@pytest.fixture(params=["sim", "real"])
def isolated_backend(request):
    """For what needs procs that can die, or that have an environment of their own."""
    yield from _run_on(request.param)


@pytest.fixture
def real_backend():
    yield from _run_on("real")
