import asyncio

import pytest

from lifecycle.actors import PATIENCE_S, Worker
from lifecycle.support import crash, kill
from monarch.actor import ProcEvent


def next_event(monitor):
    return asyncio.run(asyncio.wait_for(anext(monitor), 10))


async def remaining(monitor):
    async with asyncio.timeout(PATIENCE_S):
        return [event async for event in monitor]


def test_a_failed_actor_is_a_crash_and_is_not_printed(backend, capfd):
    procs = backend.proc_mesh(gpus=2).get()
    monitor = procs.monitor().get()
    procs.spawn("workers", Worker).slice(gpus=1).boom.broadcast()
    event = next_event(monitor)
    assert isinstance(event, ProcEvent.Crashed)
    assert event[0] == 1
    assert "ValueError: boom" in event[1]
    procs.stop().get()
    assert capfd.readouterr().err == ""


def test_each_rank_ends_once_and_then_the_monitor_does(isolated_backend):
    procs = isolated_backend.proc_mesh(gpus=2)
    monitor = procs.monitor().get()
    kill(procs.spawn("workers", Worker).slice(gpus=0))
    procs.stop("all done").get()
    crashed, stopped = asyncio.run(remaining(monitor))
    assert (type(crashed), crashed[0]) == (ProcEvent.Crashed, 0)
    assert "SIGKILL" in crashed[1]
    assert (type(stopped), *stopped) == (ProcEvent.Stopped, 1, "all done")


def test_a_late_monitor_hears_of_earlier_crashes(backend):
    procs = backend.proc_mesh(gpus=2)
    crash(procs.spawn("workers", Worker).slice(gpus=1))
    assert next_event(procs.monitor().get())[0] == 1


@pytest.mark.parametrize("fail", [crash, kill])
def test_a_replaced_rank_can_crash_again(isolated_backend, fail):
    procs = isolated_backend.proc_mesh(gpus=1)
    monitor = procs.monitor().get()
    actor = procs.spawn("worker", Worker)
    for _ in range(2):
        fail(actor)
        assert isinstance(next_event(monitor), ProcEvent.Crashed)
        actor = actor.replace_failed().get()


def test_a_second_monitor_is_refused(backend):
    procs = backend.proc_mesh(gpus=1)
    procs.monitor().get()
    with pytest.raises(RuntimeError, match="user already registered a monitor for this proc mesh"):
        procs.monitor().get()
