"""Each simulated proc has its own clock, chance, environment and identity."""

import asyncio
import os
import random
import secrets
import signal
import socket
import time
import uuid
from datetime import UTC, date, datetime
from time import monotonic, sleep

import numpy as np
import pytest
import torch
from sim_support import in_actor, python, values, workers, write

from monarch.actor import ActorError, SupervisionError
from monarch.sim import Simulation

DAY_S = 86400
PID_MAX = 4_194_304

CLOCKS = {
    "time": lambda: time.time(),
    "time_ns": lambda: time.time_ns() / 1e9,
    "monotonic": lambda: time.monotonic(),
    "perf_counter": lambda: time.perf_counter(),
    "clock_gettime": lambda: time.clock_gettime(time.CLOCK_MONOTONIC),
    "gmtime": lambda: time.mktime(time.gmtime()),
    "strftime": lambda: int(time.strftime("%j")) * DAY_S,
    "imported by name": lambda: monotonic(),
    "datetime.now": lambda: datetime.now().timestamp(),
    "datetime.now(UTC)": lambda: datetime.now(UTC).timestamp(),
    "date.today": lambda: date.today().toordinal() * DAY_S,
}
DRAWS = {
    "random": lambda: random.random(),
    "gauss": lambda: random.gauss(),
    "numpy": lambda: np.random.rand(),
    "numpy normal": lambda: np.random.randn(),
    "numpy default_rng": lambda: np.random.default_rng().random(),
    "torch": lambda: torch.rand(()).item(),
    "uuid4": lambda: uuid.uuid4(),
    "urandom": lambda: os.urandom(8),
    "secrets": lambda: secrets.token_hex(),
}


@pytest.mark.parametrize("clock", CLOCKS.values(), ids=CLOCKS)
def test_clocks_are_virtual(clock):
    def across_a_day():
        before = clock()
        time.sleep(DAY_S)
        return clock() - before

    assert Simulation().run(in_actor, across_a_day) == pytest.approx(DAY_S)


def test_sleep_imported_by_name_is_virtual():
    with Simulation() as sim:
        in_actor(lambda: sleep(5))
    assert sim.now > 5


def test_the_date_is_the_same_in_every_run():
    assert Simulation().run(in_actor, datetime.now) == Simulation().run(in_actor, datetime.now)


def test_asyncio_timers_are_virtual():
    async def time_out():
        loop = asyncio.get_running_loop()
        before = loop.time()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.sleep(2 * DAY_S), DAY_S)
        return loop.time() - before

    assert Simulation().run(in_actor, time_out) == pytest.approx(DAY_S)


def test_spinning_on_the_clock_ends():
    def spin():
        deadline = time.monotonic() + 0.03
        while time.monotonic() < deadline:
            pass

    with Simulation() as sim:
        in_actor(spin)
    assert sim.now > 0.03


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_chance_follows_from_the_seed_and_the_proc(draw):
    def drawn(seed, noisy_neighbour=False):
        with Simulation(seed):
            mesh = workers(gpus=2)
            first = values(mesh.run, draw)
            if noisy_neighbour:
                draw()
                values(mesh.slice(gpus=0).run, draw)
            return [*first, *values(mesh.slice(gpus=1).run, draw)]

    assert drawn(0) == drawn(0) == drawn(0, noisy_neighbour=True)
    assert len({*drawn(0), *drawn(1)}) == 6


def test_seeding_gives_what_a_real_process_would_draw():
    def seeded():
        random.seed(5), np.random.seed(5), torch.manual_seed(5)
        drawn = []
        for _ in range(3):
            drawn += [random.gauss(), np.random.randn(), torch.randn(()).item()]
            time.sleep(0)
        return drawn

    expected = seeded()
    with Simulation():
        assert values(workers(gpus=2).run, seeded) == [expected, expected]


def test_libraries_first_imported_inside_an_actor_are_seeded(tmp_path):
    source = """
        import sys
        from monarch.actor import Actor, endpoint, proc_mesh
        from monarch.sim import Simulation

        class Drawer(Actor):
            @endpoint
            def draw(self):
                import numpy, torch
                return numpy.random.rand(), torch.rand(()).item()

        def program():
            return proc_mesh(gpus=2).spawn("drawers", Drawer).draw.call().get().values()

        assert not {"numpy", "torch"} & set(sys.modules)
        first, again = Simulation().run(program), Simulation().run(program)
        assert first == again, (first, again)
        assert len({*first[0], *first[1]}) == 4, first
        import torch
        assert torch.save is torch.serialization.save
    """
    done = python(write(tmp_path / "main.py", source), cwd=tmp_path)
    assert done.returncode == 0, done.stderr


def test_each_proc_has_its_own_environment(monkeypatch):
    monkeypatch.setenv("INHERITED", "yes")
    with Simulation():
        mesh = workers(gpus=2, env={"FLAVOUR": "mint"})
        values(mesh.slice(gpus=0).run, lambda: os.environ.update(FLAVOUR="lime"))
        values(mesh.slice(gpus=1).run, lambda: os.environ.pop("INHERITED"))
        assert values(mesh.run, os.getenv, "FLAVOUR") == ["lime", "mint"]
        assert values(mesh.run, os.getenv, "INHERITED") == ["yes", None]
        assert (os.getenv("FLAVOUR"), os.getenv("INHERITED")) == (None, "yes")


def test_pids_are_per_proc_and_host_names_per_host():
    with Simulation():
        mesh = workers(hosts=2, gpus=2)
        pids, (a, b, c, d) = values(mesh.run, os.getpid), values(mesh.run, socket.gethostname)
    assert len(set(pids)) == 4
    assert min(pids) > PID_MAX
    assert a == b != c == d


def simulated_pid(mesh):
    [pid] = values(mesh.run, os.getpid)
    assert pid > PID_MAX
    return pid


@pytest.mark.parametrize(
    ("end", "cause"),
    [
        (lambda pid: os._exit(7), r"(code|status) 7"),
        (lambda pid: os.abort(), "SIGABRT"),
        (lambda pid: os.kill(pid, signal.SIGKILL), "SIGKILL"),
        (lambda pid: signal.raise_signal(signal.SIGTERM), "SIGTERM"),
    ],
    ids=["_exit", "abort", "kill", "raise_signal"],
)
def test_a_proc_can_end_only_itself(end, cause):
    with Simulation():
        mesh = workers(gpus=2)
        victim = mesh.slice(gpus=0)
        with pytest.raises(SupervisionError, match=cause):
            values(victim.run, end, simulated_pid(victim))
        assert values(mesh.slice(gpus=1).bump) == [1]


def test_the_controller_can_stop_continue_and_kill_a_pid():
    with Simulation():
        mesh = workers()
        pid = simulated_pid(mesh)
        os.kill(pid, signal.SIGSTOP)
        call = mesh.bump.call_one()
        with pytest.raises(TimeoutError):
            call.get(timeout=5)
        os.kill(pid, signal.SIGCONT)
        os.kill(pid, 0)
        assert call.get() == 1
        os.kill(pid, signal.SIGTERM)
        with pytest.raises(SupervisionError, match="SIGTERM"):
            values(mesh.bump)
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_a_signal_handler_belongs_to_its_proc():
    def install():
        signal.signal(signal.SIGTERM, lambda *_: os.environ.update(WARNED="yes"))

    ours = signal.getsignal(signal.SIGTERM)
    with Simulation() as sim:
        mesh = workers()
        values(mesh.run, install)
        os.kill(simulated_pid(mesh), signal.SIGTERM)
        sim.sleep(1)
        assert values(mesh.run, os.getenv, "WARNED") == ["yes"]
        assert signal.getsignal(signal.SIGTERM) is ours


def test_sigkill_cannot_be_handled_as_in_a_real_process():
    with Simulation(), pytest.raises(ActorError, match="OSError"):
        in_actor(signal.signal, signal.SIGKILL, signal.SIG_IGN)
