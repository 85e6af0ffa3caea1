"""Races and interruptions that need luck on real processes, forced here in the simulator."""

import asyncio
import time

import pytest

from monarch.actor import Actor, SupervisionError, context, endpoint, proc_mesh, this_proc
from monarch.runtime import errors
from monarch.runtime.proc import future
from monarch.runtime.transport import bulk, link, mailbox, peering
from monarch.sim import _backend

OUTCOMES = []


class Echo(Actor):
    @endpoint
    def echo(self, value):
        return value

    @endpoint
    def spawn_late(self):
        time.sleep(100)
        try:
            this_proc().spawn("orphan", Echo)
        except RuntimeError as error:
            OUTCOMES.append(str(error))

    @endpoint
    def fail_the_proc(self):
        context().actor_instance._instance.proc.root.end(errors.Cause("failed", "on purpose"))


def raise_once(monkeypatch, owner, name, error, after=False):
    original = getattr(owner, name)

    def raising(*args, **kwargs):
        monkeypatch.setattr(owner, name, original)
        if after:
            original(*args, **kwargs)
        raise error

    monkeypatch.setattr(owner, name, raising)


def test_a_future_that_resolves_as_its_task_suspends_gives_its_value(sim, monkeypatch):
    reply = proc_mesh(gpus=1).spawn("echo", Echo).echo.call_one(42)
    suspend = future.Future._suspend

    def resolve_first(self):
        sim.sleep(1)
        return suspend(self)

    async def main():
        return await asyncio.gather(reply)

    monkeypatch.setattr(future.Future, "_suspend", resolve_first)
    assert sim.run(main) == [42]


@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize(
    "place", [(peering.Peer, "dial"), (link.Link, "_emit"), (mailbox.Mailbox, "send")]
)
def test_ctrl_c_inside_a_send_leaves_the_mesh_working(sim, monkeypatch, place, after):
    mesh = proc_mesh(gpus=10).spawn("echo", Echo)
    one = mesh.slice(hosts=0, gpus=3)
    sim.sleep(1)
    raise_once(monkeypatch, *place, KeyboardInterrupt(), after)
    with pytest.raises(KeyboardInterrupt):
        one.echo.call_one(0)
    for value in range(3):
        assert one.echo.call_one(value).get() == value
        assert mesh.echo.call(value).get().values() == [value] * 10


def test_a_stop_that_was_interrupted_can_be_repeated(sim, monkeypatch):
    procs = proc_mesh(gpus=2)
    mesh = procs.spawn("echo", Echo).get()
    raise_once(monkeypatch, mailbox.Mailbox, "send", KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        procs.stop()
    procs.stop(ValueError("any object is a reason")).get()
    assert "any object is a reason" in str(mesh.echo.call(1).exception())


def test_a_message_that_finds_no_memory_fails_its_call(sim, monkeypatch):
    mesh = proc_mesh(gpus=1).spawn("echo", Echo).get()
    (pid,) = [proc.pid for proc in mesh.status().get().procs]
    raise_once(monkeypatch, bulk, "Assembly", MemoryError())
    reply = mesh.echo.call_one(bytes(1 << 20))
    with pytest.raises(MemoryError):  # which a real I/O thread only logs
        reply.get()
    with pytest.raises(SupervisionError, match="MemoryError") as caught:
        reply.get()
    assert caught.value.pid == pid


def test_an_actor_that_gets_no_thread_fails(sim, monkeypatch):
    raise_once(monkeypatch, _backend.SimProc, "start_thread", RuntimeError("no more threads"))
    with pytest.raises(SupervisionError, match="no more threads"):
        proc_mesh(gpus=1).spawn("echo", Echo).echo.call_one(1).get()


def test_an_abandoned_actor_cannot_start_orphans(sim):
    OUTCOMES.clear()
    mesh = proc_mesh(gpus=1).spawn("echo", Echo).get()
    mesh.spawn_late.broadcast()
    sim.sleep(1)
    mesh.stop().get()
    sim.sleep(200)
    assert len(OUTCOMES) == 1
    assert "has ended" in OUTCOMES[0]


def test_a_proc_that_fails_itself_fails_its_actors(sim):
    mesh = proc_mesh(gpus=1).spawn("echo", Echo)
    mesh.fail_the_proc.broadcast()
    sim.sleep(5)
    report = str(mesh.echo.call_one(1).exception())
    assert "have failed" in report and "on purpose" in report
    assert mesh.replace_failed().get().echo.call_one(1).get() == 1
