"""`mesh.status()`."""

import linecache
import os
import signal
import time
from pathlib import Path

import pytest
from lifecycle.actors import PATIENCE_S, BadInit, Worker
from lifecycle.support import crash, enter, kill, lost, until, values

from monarch.actor import Actor, Channel, ValueMesh, as_endpoint, endpoint, local_host_mesh
from monarch.actor import proc_mesh as new_procs
from monarch.actor._status import Survey
from monarch.runtime.proc import context
from monarch.runtime.proc.serving.gates import gate_id
from monarch.shape import Shape
from monarch.sim import Simulation
from observability.actors import Server, Stepper


def look(mesh, stacks=False):
    return mesh.status(stacks, timeout=PATIENCE_S).get()


def comments(group):
    # A proc in this process also shows the test runner's threads.
    ours = [frame for frame in group.frames if "-packages/" not in frame.filename]
    lines = [linecache.getline(frame.filename, frame.line) for frame in ours]
    return [line.partition("  # ")[2].strip() for line in lines if "  # " in line]


def places(status, kind="actor"):
    return [(g.name, g.ranks, comments(g)) for g in status.stacks if g.kind == kind and comments(g)]


def once_waiting(procs, groups, ranks):
    """Their status. Each announces itself a moment before it starts to wait."""

    def all_waiting():
        status = look(procs, stacks=True)
        waiting = [group.ranks for group in status.stacks if comments(group) and group.waits_for]
        return (len(waiting), sum(map(len, waiting))) == (groups, ranks) and status

    return until(all_waiting)


def test_stuck_actors_show_their_calls_queues_and_lines(backend):
    procs = backend.proc_mesh(hosts=2, gpus=2)
    steppers, idlers = procs.spawn("steppers", Stepper), procs.spawn("idlers", Worker)
    pids = values(idlers.pid)
    port, arrivals = Channel.open()
    call = steppers.step.call(port)
    gates = [arrivals.recv().get(PATIENCE_S) for _ in range(4)]
    last = steppers.slice(hosts=1, gpus=1)
    queued = [last.step.call_one(port) for _ in range(2)]
    values(idlers.bump)  # which travels behind them
    time.sleep(0.05)  # for the calls' ages

    status = once_waiting(procs, groups=2, ranks=4)
    assert [(host.state, len(host.procs)) for host in status.hosts] == [("up", 2)] * 2
    assert [(p.rank, p.state) for p in status.procs] == [(rank, "running") for rank in range(4)]
    assert [p.pid for p in status.procs] == pids
    assert dict(status.procs[2].point) == {"hosts": 1, "gpus": 0}
    assert all(
        p.memory_bytes is None if backend.sim else p.memory_bytes > 1e6 for p in status.procs
    )
    assert [(a.name, a.state) for a in status.procs[0].actors] == [
        ("steppers", "running"),
        ("idlers", "idle"),
    ]
    assert places(status) == [
        ("steppers", (2,), ["the odd one out"]),
        ("steppers", (0, 1, 3), ["the rest"]),
    ]
    assert "actor steppers[0-1,3], waiting for " in str(status)
    assert "wait_at_gate(arrived).get()  # the odd one out" in str(status)

    status = look(last)
    [actor] = status.actors
    assert (actor.rank, actor.queued, actor.calls[0].endpoint) == (3, 2, "step")
    assert 0.04 < actor.calls[0].seconds < 10 * PATIENCE_S
    assert "actor steppers[3] (Stepper): running step() for " in str(status)
    assert status.stacks == ()

    assert len(look(procs.host_mesh).actors) == 8
    for gate in gates:
        gate.send(None)
    for future in queued:
        arrivals.recv().get(PATIENCE_S).send(None)
        future.get(PATIENCE_S)
    call.get(PATIENCE_S)
    assert {actor.state for actor in look(procs).actors} == {"idle"}
    assert look(steppers, stacks=True).actors[0].calls == ()


def test_tasks_and_threads_have_stacks(backend):
    procs = backend.proc_mesh(gpus=1)
    server, stepper = procs.spawn("server", Server), procs.spawn("stepper", Stepper)
    entered = [enter(server.serve), enter(server.serve), enter(stepper.start_thread)]

    status = once_waiting(procs, groups=2, ranks=2)
    assert places(status) == [("server", (0,), ["in a task"])]
    assert places(status, "proc") == [("procs", (0,), ["in a thread"])]
    assert all(group.waits_for for group in status.stacks if comments(group))
    assert {group.thread for group in status.stacks} >= {"task", "stream"}
    assert [call.endpoint for call in status.actors[0].calls] == ["serve", "serve"]
    for _, gate in entered:
        gate.send(None)


def test_the_failed_and_the_dead_are_listed_with_their_causes(isolated_backend):
    procs = new_procs(gpus=3)
    workers = procs.spawn("workers", Worker)
    workers.initialized.get(PATIENCE_S)
    crash(workers.slice(gpus=0))
    pid = kill(workers.slice(gpus=1)).pid
    for mesh in (workers, procs, procs.host_mesh):
        status = look(mesh)
        assert [p.state for p in status.procs] == ["running", "dead", "running"]
        assert [a.state for a in status.actors] == ["failed", "failed", "idle"]
        assert "ValueError: boom" in status.actors[0].detail
        assert f"dead, pid {pid}, its process was killed by SIGKILL" in str(status)
    assert repr(workers).endswith("{hosts: 1, gpus: 3}, failed: 0-1>")
    assert repr(workers.slice(gpus=slice(1, 3))).endswith(", ranks 1-2, failed: 1>")

    workers = workers.replace_failed().get(PATIENCE_S)
    assert [a.state for a in look(workers).actors] == ["idle"] * 3
    workers.stop().get()
    assert [a.state for a in look(workers).actors] == ["stopped"] * 3
    assert repr(workers).endswith(", stopped>")
    procs.stop().get()
    assert [host.state for host in look(workers).hosts] == ["stopped"]


def test_a_frozen_proc_is_described_from_outside(isolated_backend):
    workers = new_procs(gpus=1).spawn("workers", Worker)
    _, pid = enter(workers.hang)
    os.kill(pid, signal.SIGSTOP)
    try:
        status = until(
            lambda: (s := workers.status(True, timeout=0.1).get()).procs[0].state == "frozen" and s
        )
    finally:
        os.kill(pid, signal.SIGKILL)
    assert status.procs[0].pid == pid
    assert [(a.name, a.state) for a in status.actors] == [("workers", "unknown")]
    if isolated_backend.sim:
        assert status.stacks[0].frames[-1].function == "hang"
    else:
        assert status.procs[0].memory_bytes > 1e6


def test_a_proc_that_holds_the_gil_gives_its_stacks_and_lives(real_backend, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    stepper = new_procs(gpus=1).spawn("stepper", Stepper)
    call = stepper.keep_the_gil.call_one(fifo)
    with open(fifo, "wb", buffering=0) as release:
        status = until(lambda: places(s := stepper.status(True, timeout=0.1).get(), "proc") and s)
        release.write(b"x")
    assert places(status, "proc") == [("procs", (0,), ["holds the GIL"])]
    assert status.procs[0].state == "unresponsive"
    assert status.procs[0].memory_bytes > 1e6
    call.get(PATIENCE_S)


def test_a_silent_host_bounds_the_wait_and_is_then_lost():
    with Simulation() as sim:
        procs = new_procs(hosts=2, gpus=1).get()
        sim.partition(procs.slice(hosts=1))
        start_s = sim.now
        status = procs.status().get()
        assert sim.now - start_s == pytest.approx(5)
        assert [host.state for host in status.hosts] == ["up", "silent"]
        assert [proc.state for proc in status.procs] == ["running", "unknown"]
        sim.sleep(60)
        assert [host.state for host in procs.status().get().hosts] == ["up", "lost"]


def test_an_actor_can_ask_about_a_mesh_that_it_does_not_own():
    with Simulation():
        hosts = local_host_mesh(2)
        bad = hosts.spawn_procs({"gpus": 1}, name="theirs", escalate=False).spawn("bad", BadInit, 1)
        lost(bad.pid.call())
        asker = new_procs(gpus=1).spawn("asker", Worker)
        for mesh in (bad, hosts):
            status = asker.run.call_one(look, mesh).get()
            assert [(p.name, p.rank) for p in status.procs] == [("theirs", 0), ("theirs", 1)]
            assert [actor.state for actor in status.actors] == ["idle", "failed"]


def test_a_jobs_status_reaches_the_hosts_that_its_actors_started():
    with Simulation():
        parent = new_procs(gpus=1).spawn("parent", Worker)
        values(parent.run, lambda: new_procs(gpus=1).spawn("child", Worker).get())
        status = Survey(parent._home, False, 1).of_job().get()
        assert [proc.name for proc in status.procs] == ["controller", "procs", "procs"]
        assert [actor.name for actor in status.actors] == ["parent", "child"]


def test_a_large_mesh_is_one_group():
    with Simulation():
        workers = new_procs(hosts=2, gpus=150).spawn("workers", Worker)
        workers.run.broadcast(lambda: time.sleep(5))
        time.sleep(1)
        [group] = look(workers, stacks=True).stacks
        assert group.ranks == tuple(range(300))
        assert Path(group.frames[-1].filename) == Path(__file__)


def test_an_actors_own_status_method_keeps_working():
    class WithEndpoint(Actor):
        @endpoint
        def status(self):
            return "mine"

    class WithMethod(Actor):
        def status(self):
            return "mine"

    with Simulation():
        procs = new_procs(gpus=1)
        first, second = procs.spawn("a", WithEndpoint), procs.spawn("b", WithMethod)
        assert first.status.call_one().get() == "mine"
        assert [actor.name for actor in first.status().get().actors] == ["a"]
        assert as_endpoint(second.status).call_one().get() == "mine"
        with pytest.raises(ValueError, match="timeout must be a number of seconds above 0"):
            procs.status(timeout=0)


def test_the_repr_of_values_is_bounded():
    assert repr(ValueMesh(Shape.from_sizes({"gpus": 2}), "ab")) == (
        "ValueMesh({gpus: 2}):\n  {'gpus': 0/2}: 'a'\n  {'gpus': 1/2}: 'b'"
    )
    lines = repr(ValueMesh(Shape.from_sizes({"gpus": 1000}), range(1000))).splitlines()
    assert (len(lines), lines[9], lines[-1][-5:]) == (18, "  ... 984 more ...", ": 999")


def test_each_call_that_waits_for_tensor_arguments_counts_as_queued(backend):
    procs = backend.proc_mesh(gpus=1)
    workers, holder = (procs.spawn(name, Worker).get() for name in ("workers", "holder"))
    sender, never_opened = context.running(), gate_id(holder._target.roster.key, 1)
    payload = sender.proc.serializer.dumps_own_arguments(())
    sender.proc.calls.invoke(sender, workers._target, "pid", payload, None, False, never_opened)
    for _ in range(2):
        workers.pid.broadcast()
    workers._ask_if_ready().get()  # it follows the calls, and passes the gate
    assert [actor.queued for actor in workers.status().get().actors] == [3]
