"""`Preempt`, `DiskError` and `BadGradient`, and the end of a `Slow`."""

import asyncio
import json
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.utils.checkpoint
from sim_support import Worker, in_actor, python, values, workers, write

from monarch.actor import ActorError, SupervisionError, proc_mesh
from monarch.sim import (
    AtStep,
    AtWrite,
    BadGradient,
    DiskError,
    FaultPlan,
    InCall,
    Preempt,
    RandomFailures,
    Simulation,
    Slow,
)
from monarch.spmd import setup_torch_elastic_env

# Users have stored files like this one. Never edit it.
FIXTURE = Path(__file__).parents[1] / "fixtures" / "fault_plan_v2_kinds.json"
PLAN = FaultPlan(
    [
        Preempt({"gpus": 1}, at=5),
        Preempt({}, at=AtStep(2), grace="2m"),
        DiskError({"gpus": 0}, at=AtWrite("*.pt")),
        DiskError({"gpus": 0}, error=OSError(5, "Input/output error")),
        BadGradient({"gpus": 1}, at=InCall("step", 3)),
        RandomFailures(60, kinds=[Preempt]),
    ]
)

# One body for both backends. Each proc meets one fault.
SCRIPT = """
    import json, pathlib, signal, tempfile, time
    from monarch.actor import Actor, endpoint, proc_mesh

    class Notice(Exception):
        pass

    def interrupt(number, frame):
        raise Notice

    class Worker(Actor):
        @endpoint
        def handle(self):
            signal.signal(signal.SIGTERM, interrupt)

        @endpoint
        def work(self):
            try:
                time.sleep(100)
            except Notice:
                return "interrupted"

        @endpoint
        def save(self, path):
            try:
                return path.write_text("x" * 10_000)
            except OSError as error:
                return error.strerror, path.stat().st_size

        @endpoint
        def backward(self):
            import torch

            weight = torch.nn.Parameter(torch.ones(3))
            weight.sum().backward()
            return weight.grad.isnan().sum().item()

    mesh = proc_mesh(gpus=3, escalate=False).spawn("workers", Worker)
    careless, careful, other = (mesh.slice(gpus=rank) for rank in range(3))
    careful.handle.call_one().get()
    seen = [careless.work.call_one().exception().signal, careful.work.call_one().get()]
    seen.append(careful.work.call_one().exception().signal)
    with tempfile.TemporaryDirectory() as folder:
        seen += [other.save.call_one(pathlib.Path(folder, "a.pt")).get() for _ in range(2)]
    seen += [other.backward.call_one().get() for _ in range(3)]
    print(json.dumps(seen))
"""


@pytest.mark.parametrize(
    "command", ["sim", "run", pytest.param("sim --isolation process", marks=pytest.mark.long)]
)
def test_each_has_the_same_effect_on_either_backend(tmp_path, command):
    plan = [
        Preempt({"gpus": 0}, InCall("work")),
        Preempt({"gpus": 1}, InCall("work"), grace=3),
        DiskError({"gpus": 2}, AtWrite("a.pt", 2)),
        BadGradient({"gpus": 2}, InCall("backward", 2)),
    ]
    FaultPlan(plan).save(tmp_path / "plan.json")
    script = write(tmp_path / "job.py", SCRIPT)
    done = python("-m", "monarch", *command.split(), "--faults", "plan.json", script, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [
        *(signal.SIGTERM, "interrupted", signal.SIGKILL),
        *(["No space left on device", 5000], 10_000),
        *(0, 1, 0),
    ]
    assert all(f" s: {fault}" in done.stderr for fault in plan)


def test_the_saved_form_opens_and_needs_version_2(tmp_path):
    assert FaultPlan.load(FIXTURE) == PLAN
    PLAN.save(path := tmp_path / "plan.json")
    assert path.read_text() == FIXTURE.read_text()
    path.write_text(FIXTURE.read_text().replace('"version": 2', '"version": 1'))
    with pytest.raises(ValueError, match=r'faults\[0\]: Preempt needs "version": 2'):
        FaultPlan.load(path)


@pytest.mark.parametrize("grace", [None, -1, "soon"])
def test_a_bad_grace_is_refused(grace):
    with pytest.raises(ValueError, match="grace must be seconds"):
        Preempt({}, grace=grace)


def test_the_main_thread_stands_still_while_its_handler_runs():
    def count_beside_a_slow_handler():
        steps, seen = [], []

        def handler(number, frame):
            seen.append(len(steps))
            time.sleep(5)
            seen.append(len(steps))

        signal.signal(signal.SIGTERM, handler)
        for _ in range(4):
            time.sleep(1)
            steps.append(time.monotonic())
        return seen

    with Simulation(faults=[Preempt({}, 2.5)]):
        assert in_actor(count_beside_a_slow_handler) == [2, 2]


def test_a_handler_that_exits_runs_the_endpoints_finally(tmp_path):
    def work():
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
        try:
            time.sleep(100)
        finally:
            (tmp_path / "saved").touch()

    with Simulation(faults=[Preempt({}, 1)]), pytest.raises((ActorError, SupervisionError)):
        in_actor(work)
    assert (tmp_path / "saved").exists()


def test_a_handler_runs_on_the_thread_that_it_interrupts():
    def sleep_with_a_lock():
        lock, seen = threading.RLock(), []

        def handler(number, frame):
            with lock:
                seen.append(threading.get_ident())

        signal.signal(signal.SIGTERM, handler)
        began = time.monotonic()
        with lock:
            threading.Event().wait(10)
        return seen == [threading.get_ident()], round(time.monotonic() - began)

    with Simulation(faults=[Preempt({}, 1)]):
        assert in_actor(sleep_with_a_lock) == (True, 10)


def test_an_event_loop_can_handle_the_notice():
    async def wait_for_notice():
        notice = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, notice.set)
        return await notice.wait()

    with Simulation(faults=[Preempt({}, 5)]) as sim:
        assert in_actor(wait_for_notice)
        assert sim.now == pytest.approx(5, abs=0.1)


def reentrant(model, x):
    return torch.utils.checkpoint.checkpoint(model, x, use_reentrant=True).sum()


def with_penalty(model, x):
    (slope,) = torch.autograd.grad(y := model(x).sum(), x, create_graph=True)
    return y + slope.square().sum()


@pytest.mark.parametrize("loss", [reentrant, with_penalty])
def test_a_bad_gradient_waits_for_the_pass_that_reaches_a_parameter(loss):
    def has_nan():
        loss(model := torch.nn.Linear(2, 2), torch.ones(2, requires_grad=True)).backward()
        return any(parameter.grad.isnan().any() for parameter in model.parameters())

    with Simulation(faults=[BadGradient({})]):
        assert in_actor(has_nan)


def test_closing_a_file_does_not_make_up_for_its_failed_write():
    with Simulation(faults=[DiskError({})]) as sim, pytest.raises(ActorError, match="No space"):
        in_actor((sim.tmp_path / "latest").write_text, "step 2")
    assert (sim.tmp_path / "latest").read_text() == ""


def gloo_ranks():
    setup_torch_elastic_env(procs := proc_mesh(gpus=2))
    mesh = procs.spawn("workers", Worker)
    values(mesh.run, dist.init_process_group, "gloo")
    return mesh


def test_a_handler_waits_for_the_collective_that_its_thread_is_in():
    def handled_at():
        times = []
        signal.signal(signal.SIGTERM, lambda *_: times.append(round(time.monotonic() - began)))
        began = time.monotonic()
        time.sleep(10 * dist.get_rank())
        dist.barrier()
        return times

    with Simulation(faults=[Preempt({}, 2)]):
        assert values(gloo_ranks().run, handled_at) == [[10], [2]]


def test_ddp_passes_a_bad_gradient_on():
    def has_nan():
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        model(torch.ones(2)).sum().backward()
        return any(parameter.grad.isnan().any() for parameter in model.parameters())

    with Simulation(faults=[BadGradient({"gpus": 1})]):
        mesh = gloo_ranks()
        assert [values(mesh.run, has_nan) for _ in range(2)] == [[True, True], [False, False]]


def test_torch_save_fails_on_a_full_disk_as_it_really_does():
    with Simulation(faults=[DiskError({})]) as sim, pytest.raises(ActorError) as raised:
        in_actor(lambda path: torch.save(torch.ones(1), path), sim.tmp_path / "a.pt")
    assert type(raised.value.exception) is RuntimeError and "No space left" in str(raised.value)


@pytest.mark.parametrize(("kind", "why"), [(DiskError, "write"), (BadGradient, "backward pass")])
def test_a_fault_that_finds_nothing_to_spoil_has_not_fired(kind, why):
    simulation = Simulation(faults=[kind({})])
    with pytest.warns(match=f"never fired: its target made no {why}"), simulation as sim:
        workers()
    assert not sim.fired


def test_they_are_in_the_timeline(tmp_path):
    with Simulation(faults=[DiskError({}), Preempt({}, 1)]) as sim:
        mesh = workers(escalate=False)
        mesh.run.call((sim.tmp_path / "a").write_text, "x").exception()
        sim.sleep(2)
    sim.trace.save(tmp_path / "run.html")
    assert all(name in (tmp_path / "run.html").read_text() for name in ("DiskError(", "Preempt("))


@pytest.mark.parametrize(
    ("slowdowns", "seconds"),
    [([(100, 1)], 10.99), ([(2, 100)], 20), ([(10, 5), (2, 9)], 16.5), ([(3, None)], 30)],
)
def test_a_slowdown_does_not_outlast_its_duration(slowdowns, seconds):
    with Simulation(call_time=0) as sim:
        mesh = workers()
        began = sim.now
        for factor, duration in slowdowns:
            sim.inject(Slow({}, factor=factor, duration=duration))
        values(mesh.nap, 10)
        assert sim.now - began == pytest.approx(seconds, abs=0.01)
