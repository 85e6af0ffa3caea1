"""The fixtures that run one test body on each backend, the simulator first."""

import contextlib
import gc
import os
import signal

import pytest
from lifecycle.actors import Worker
from lifecycle.support import children

from monarch import config
from monarch.actor import local_proc_mesh, proc_mesh, shutdown_context
from monarch.sim import Simulation

with contextlib.suppress(ModuleNotFoundError):  # `make test-gpu` does without it
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "ci", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
    )
    settings.register_profile("thorough", parent=settings.get_profile("ci"), max_examples=2000)
    settings.load_profile("ci")


# Before torch loads. On tensors this small more threads only spin, most of all on a busy machine.
os.environ["OMP_NUM_THREADS"] = "1"

# A shell's background job ignores Ctrl-C, and so would every process that a test sends it to.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

# The folders with the longest files go first, so that no worker is left to finish one alone.
_FIRST = ["property", "rdma", "tensors", "training", "lifecycle", "spmd", "contract", "jobs"]


def pytest_addoption(parser):
    parser.addoption("--isolated", action="store_true", help="give each simulated proc a process")


def pytest_configure(config):
    if config.getoption("isolated"):
        Simulation.__init__.__kwdefaults__["isolation"] = "process"


def pytest_collection_modifyitems(items):
    places = {folder: place for place, folder in enumerate(_FIRST)}
    items.sort(key=lambda item: places.get(item.path.parent.name, len(places)))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from xdist.scheduler import LoadFileScheduling

    class ByFile(LoadFileScheduling):
        def _split_scope(self, nodeid):
            """The RDMA tests stay together, since they share a proc that has imported torch."""
            return "rdma" if nodeid.startswith("tests/rdma/") else super()._split_scope(nodeid)

    return ByFile(config, log) if config.getvalue("dist") == "loadfile" else None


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


class Backend:
    """In a "sim" test, constructors, `time.sleep`, `asyncio.run` and `os.kill` are simulated."""

    def __init__(self, name, sim):
        self.name = name
        self.sim = sim
        self.proc_mesh = local_proc_mesh if name == "in-process" else proc_mesh

    def pids(self, procs):
        """Spawns an actor to ask, which then holds the main thread if it is the first."""
        probe = procs.spawn("pids", Worker)
        pids = probe.pid.call().get().values()
        probe.stop().get()
        return pids

    def kill(self, pid):
        assert self.name != "in-process"
        os.kill(pid, signal.SIGKILL)


@contextlib.contextmanager
def running_on(name):
    children_before = set(children(os.getpid()))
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
    assert set(children(os.getpid())) <= children_before, "the test left processes behind"


@pytest.fixture(params=["sim", "in-process", "real"])
def backend(request):
    with running_on(request.param) as backend:
        yield backend


@pytest.fixture(params=["sim", "real"])
def isolated_backend(request):
    """For what needs procs that can die, or that have an environment of their own."""
    with running_on(request.param) as backend:
        yield backend


@pytest.fixture
def real_backend():
    with running_on("real") as backend:
        yield backend
