"""`Simulation` itself: entering, running, its options, and what it leaves behind."""

import asyncio
import builtins
import datetime
import io
import os
import random
import signal
import socket
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from time import sleep

import pytest
import torch
from sim_support import AsyncWorker, Worker, in_actor, python, values, workers, write

from monarch.actor import (
    ActorError,
    local_host_mesh,
    local_proc_mesh,
    proc_mesh,
    sim_proc_mesh,
    this_host,
)
from monarch.sim import Crash, Network, Simulation, current

INSTANT = Network(latency=0, jitter=0)


def timed(sim, method, *args):
    start = sim.now
    method.call(*args).get()
    return sim.now - start


@pytest.mark.parametrize(
    "start",
    [
        proc_mesh,
        local_proc_mesh,
        sim_proc_mesh,
        lambda: this_host().spawn_procs({"gpus": 1}),
        lambda: local_host_mesh(1).spawn_procs({"gpus": 1}),
    ],
)
def test_every_constructor_gives_a_simulated_mesh(start):
    with Simulation() as sim:
        start().spawn("workers", Worker).nap.call_one(86400).get()
        assert current() is sim
    assert sim.now == pytest.approx(86400, abs=0.1)


def test_the_controller_is_on_the_virtual_clock():
    with Simulation() as sim:
        assert sim.now == 0
        sim.sleep(100)
        time.sleep(20)
        asyncio.run(asyncio.sleep(3))
        assert sim.now == time.monotonic() == 123


async def add_later(a, b):
    await asyncio.sleep(60)
    return a + b


def add_after_a_sleep(a, b):
    time.sleep(60)
    return a + b


@pytest.mark.parametrize(
    "run",
    [
        lambda sim: sim.run(add_after_a_sleep, 1, 2),
        lambda sim: sim.run(add_later, 1, 2),
        lambda sim: sim.run(add_later(1, 2)),
    ],
    ids=["function", "async function", "coroutine"],
)
def test_run_enters_if_needed(run):
    sim = Simulation()
    assert (run(sim), sim.now) == (3, 60)
    with Simulation() as sim:
        assert (run(sim), run(sim), sim.now) == (3, 3, 120)


def test_run_raises_what_the_program_raised():
    with pytest.raises(TypeError, match="unsupported operand"):
        Simulation().run(add_later, 1, None)


async def test_inside_a_foreign_loop_only_run_works():
    with pytest.raises(RuntimeError, match=r"mark\.sim.*sim\.run"), Simulation():
        pass
    loop = asyncio.get_running_loop()
    assert Simulation().run(add_later, 1, 2) == 3
    assert asyncio.get_running_loop() is loop


def test_simulations_do_not_nest():
    with Simulation():
        with pytest.raises(RuntimeError, match="do not nest"), Simulation():
            pass
        with pytest.raises(ActorError, match="do not nest"):
            in_actor(lambda: Simulation().run(int))
        assert values(workers().bump) == [1]


def test_an_ended_simulation_and_its_meshes_say_so():
    with Simulation() as sim:
        mesh = workers()
    for use in (lambda: sim.run(int), lambda: sim.sleep(1), lambda: sim.kill(mesh)):
        with pytest.raises(RuntimeError, match="has ended"):
            use()
    with pytest.raises(Exception, match=r"ended|stopped|shut down"):
        mesh.bump.call().get()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: Simulation("7"), "seed"),
        (lambda: Simulation(network=0.1), "network"),
        (lambda: Simulation(carrier="fibre"), "carrier"),
        (lambda: Simulation(call_time=-1), "call_time"),
        (lambda: Simulation(call_time={"step": "slow"}), "call_time"),
        (lambda: Simulation(max_time=float("nan")), "max_time"),
        (lambda: Simulation(faults=Crash({})), "sequence of faults"),
        (lambda: Simulation(faults=[Crash]), r"faults\[0\]"),
        (lambda: Simulation(faults="plan.json"), r"FaultPlan\.load"),
        (lambda: Simulation().sleep(-1), "sleep"),
        (lambda: Simulation().run(3), "function"),
        (lambda: Network(latency=-1), "latency"),
        (lambda: Network(jitter=(1, 2, 3)), "jitter"),
        (lambda: Network(bandwidth=0), "bandwidth"),
    ],
)
def test_a_bad_argument_is_named(misuse, message):
    with pytest.raises((TypeError, ValueError), match=message):
        misuse()


def test_latency_differs_within_and_between_hosts():
    with Simulation(network=Network(latency=(0.01, 0.5), jitter=0), call_time=0) as sim:
        near, far = this_host().spawn_procs().spawn("near", Worker), workers()
        near.bump.call().get()
        assert timed(sim, near.bump) == pytest.approx(0.02)
        assert timed(sim, far.bump) == pytest.approx(1.0)


def test_jitter_varies_within_its_bound():
    with Simulation(network=Network(latency=0.1, jitter=0.05), call_time=0) as sim:
        mesh = workers()
        trips = [timed(sim, mesh.bump) for _ in range(30)]
    assert 0.2 <= min(trips) < max(trips) - 0.02 <= 0.28


def test_only_large_messages_use_bandwidth():
    with Simulation(network=Network(latency=0, jitter=0, bandwidth=1e6), call_time=0) as sim:
        mesh = workers()
        assert timed(sim, mesh.run, len, bytes(60_000)) == 0
        assert timed(sim, mesh.run, len, bytes(2_000_000)) == pytest.approx(2, rel=0.05)
        assert timed(sim, mesh.run, bytes, 2_000_000) == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize(("call_time", "bump", "nap"), [(2, 2, 7), ({"nap": 3}, 1e-4, 8)])
def test_call_time_comes_on_top_of_sleeps(call_time, bump, nap):
    with Simulation(network=INSTANT, call_time=call_time) as sim:
        mesh = workers(gpus=2)
        assert timed(sim, mesh.bump) == pytest.approx(bump)
        assert timed(sim, mesh.nap, 5) == pytest.approx(nap)


def test_call_time_applies_to_async_endpoints():
    with Simulation(network=INSTANT, call_time=2) as sim:
        assert timed(sim, workers(AsyncWorker).nap, 5) == pytest.approx(7)


@pytest.mark.parametrize(("kind", "line"), [(Worker, "time.sleep"), (AsyncWorker, "asyncio.sleep")])
def test_max_time_says_who_was_waiting(kind, line):
    with pytest.raises(TimeoutError, match="max_time") as caught, Simulation(max_time=10) as sim:
        workers(kind).nap.call(11).get()
    assert sim.now == 10
    assert "workers" in str(caught.value)
    assert f"{line}(seconds)" in str(caught.value)
    assert "workers(kind).nap.call(11).get()" in str(caught.value)


def test_max_time_ends_a_controller_that_retries_on_timeouts():
    with pytest.raises(TimeoutError, match="max_time"), Simulation(max_time=10):
        napping = workers().nap.call(1e6)
        while True:
            try:
                napping.get(timeout=1)
            except TimeoutError:
                pass


def relay(peer):
    time.sleep(random.random())
    return peer.nap.call_one(random.random()).get()


def digest(seed, carrier="auto"):
    with Simulation(seed, carrier=carrier) as sim:
        senders, peer = workers(gpus=3, hosts=2), workers(AsyncWorker)
        senders.run.call(relay, peer).get()
        sim.kill(senders.slice(hosts=1, gpus=2))
        sim.sleep(1)
    return sim.trace.digest()


def test_one_seed_gives_one_run_on_either_carrier():
    on_threads = [digest(seed, "thread") for seed in range(4)]
    assert on_threads == [digest(seed, "greenlet") for seed in range(4)]
    assert len(set(on_threads)) == 4


@pytest.mark.parametrize(("gpus", "threads"), [(3, 3), (257, 1)])
def test_large_meshes_get_greenlets(gpus, threads):
    with Simulation():
        assert len(set(values(workers(gpus=gpus).run, threading.get_ident))) == threads


def sleep_in_backward():
    x = torch.ones(1, requires_grad=True)
    x.register_hook(lambda _: time.sleep(1))
    x.sum().backward()


def sleep_in(mode):
    with mode():
        time.sleep(1)


@pytest.mark.parametrize("gpus", [1, 2])
@pytest.mark.parametrize(
    "body",
    [
        sleep_in_backward,
        lambda: sleep_in(torch.inference_mode),
        lambda: sleep_in(lambda: torch.autocast("cpu")),
        lambda: sleep_in(lambda: torch.device("meta")),
    ],
    ids=["backward", "inference", "autocast", "device"],
)
def test_greenlets_refuse_torch_state_that_would_leak(body, gpus):
    def program():
        mesh = workers(gpus=gpus)
        call = mesh.run.call(body)
        time.sleep(0.5)
        assert torch.ones(1).device.type == "cpu"
        assert not torch.is_inference_mode_enabled()
        return call.get()

    assert len(Simulation(carrier="thread").run(program)) == gpus
    with pytest.raises(ActorError, match='carrier="thread"'):
        Simulation(carrier="greenlet").run(program)


@pytest.mark.parametrize("carrier", ["thread", "greenlet"])
def test_grad_mode_stays_with_its_actor(carrier):
    def without_grad():
        with torch.no_grad():
            time.sleep(2)
            return torch.is_grad_enabled()

    with Simulation(carrier=carrier):
        first, second = workers(), workers()
        inside = first.run.call_one(without_grad)
        time.sleep(1)
        assert torch.is_grad_enabled()
        assert values(second.run, lambda: torch.is_grad_enabled()) == [True]
        assert inside.get() is False


def test_it_opens_no_socket_and_starts_no_process(tmp_path):
    source = """
        import asyncio, sys
        from monarch.actor import Actor, endpoint, proc_mesh
        from monarch.sim import Simulation

        class Echo(Actor):
            @endpoint
            async def echo(self, x):
                return await asyncio.to_thread(int, x)

        async def main():
            return await proc_mesh(hosts=2, gpus=2).spawn("echo", Echo).echo.call(1)

        watched = ("socket.", "subprocess.", "os.fork", "os.posix_spawn", "os.exec", "os.system")
        sys.addaudithook(lambda event, _: event.startswith(watched) and print(event))
        print(Simulation().run(main).values())
    """
    done = python(write(tmp_path / "main.py", source), cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("[1, 1, 1, 1]\n", "")


def process_state():
    owners = (time, os, socket, signal, builtins, io, asyncio, random, datetime.datetime)
    return {
        "functions": {
            (owner.__name__, name): value
            for owner in (*owners, ThreadPoolExecutor)
            for name, value in vars(owner).items()
            if callable(value) or isinstance(value, classmethod)
        },
        "imported by name": sleep,
        "torch": (torch.save, torch.get_rng_state().tolist()),
        "temporary folder": tempfile.gettempdir(),
        "random": random.getstate(),
        "environment": dict(os.environ),
        "import hooks": list(sys.meta_path),
    }


def meddle():
    os.environ["MEDDLED"] = "yes"
    random.seed(1)
    torch.manual_seed(1)
    ThreadPoolExecutor().submit(time.sleep, 1000)
    time.sleep(1000)


def press_ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@pytest.mark.parametrize("carrier", ["thread", "greenlet"])
@pytest.mark.parametrize(
    ("ending", "error"),
    [
        (lambda: None, None),
        (lambda: 1 / 0, ZeroDivisionError),
        (lambda: sys.exit(3), SystemExit),
        (lambda: time.sleep(1e6), TimeoutError),
        (lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt),
        (lambda: in_actor(press_ctrl_c), KeyboardInterrupt),
    ],
    ids=["clean", "failed", "exited", "overran", "interrupted", "interrupted in an actor"],
)
def test_a_run_leaves_nothing_behind(ending, error, carrier):
    def program():
        workers(gpus=2).run.call(meddle)
        workers(AsyncWorker).nap.call(1000)
        time.sleep(1)
        ending()

    before, threads, raised = process_state(), set(threading.enumerate()), None
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        Simulation(carrier=carrier, max_time=100).run(program)
    except BaseException as caught:
        raised = type(caught)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert raised is error
    after = process_state()
    assert [name for name in before if before[name] != after[name]] == []
    assert set(threading.enumerate()) <= threads  # an earlier test's may end meanwhile


def test_a_simulated_mesh_cannot_be_sent_to_a_real_one(real_backend):
    real = workers()
    simulated = sim_proc_mesh().spawn("simulated", Worker)
    with pytest.raises(Exception, match=r"simulated.* belongs to simulation"):
        real.run.call_one(repr, simulated).get()


def test_a_mesh_cannot_be_sent_to_a_later_simulation():
    earlier = Simulation().run(workers)
    with Simulation(), pytest.raises(Exception, match="belongs to simulation"):
        in_actor(repr, earlier)
