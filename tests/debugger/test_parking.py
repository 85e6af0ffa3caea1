"""What a breakpoint does to a rank, on each backend."""

import linecache
import socket
import sys

import pytest
from lifecycle.support import SHORT_TIMEOUT_S

from monarch.actor import Actor, ActorError, SupervisionError, debug_client, endpoint
from monarch.config import configure
from monarch.debugger import init_debugging

from .support import Debuggee, line_of, parked


def spawn(backend, gpus, cls=Debuggee):
    debug_client()
    procs = backend.proc_mesh(gpus=gpus)
    return procs, procs.spawn("debuggee", cls)


def test_ranks_park_are_driven_and_go_on(backend, console):
    _, actors = spawn(backend, 3)
    result = actors.work.call()
    debug_client().wait_pending_session.call_one().get(60)
    first = line_of("total = rank + 100")
    for rank, record in enumerate(parked(3)):
        assert record[:2] == (rank, {"hosts": 0, "gpus": rank})
        assert record[4:] == ("debugger.support.work", first)
        assert record.actor_name == "debuggee" and record.actor_id.endswith(f"[{rank}]")
        assert record.hostname == socket.gethostname() or backend.name == "sim"

    output = console("attach 1", "n", "p total", "self.mark = 7", "where", "detach", "quit")
    assert "-> total += self.mark\n(Pdb) 101\n" in output
    assert "runner.py" not in output
    assert [record.lineno for record in parked(3)] == [first, first + 1, first]

    assert "marked" not in console("cast 0,2 print('marked', rank)", "quit")
    assert "marked 2\n(Pdb) " in console("attach debuggee 2", "detach", "continue")
    assert result.get(60).values() == [100, 108, 102]
    assert parked(0) == []


def test_an_endpoint_that_then_raises_parks_again(isolated_backend, console):
    _, actor = spawn(isolated_backend, 1)
    result = actor.halve.call_one(3)
    parked(1)
    console("continue")
    (record,) = parked(1)
    assert record[4:] == ("debugger.support.halve", line_of('raise ValueError(f"{number} is odd")'))
    with pytest.raises(TimeoutError):
        result.get(0.01)
    output = console("a 0", "p number * 11", "up", "up", "c")
    assert "ValueError: 3 is odd" in output and "33\n" in output and "Oldest frame" in output
    with pytest.raises(ActorError, match="3 is odd"):
        result.get(60)
    with pytest.raises(ActorError, match="5 is odd"):
        actor.halve_unwatched.call_one(5).get(60)


def test_stepping_out_of_the_users_code_detaches(isolated_backend, console):
    _, actor = spawn(isolated_backend, 1)
    lines_left = {"work": 4, "work_async": 2, "work_in_a_task": 2, "work_on_a_thread": 2}
    for name, steps in lines_left.items():
        result = getattr(actor, name).call_one()
        parked(1)
        output = console("a 0", *["n"] * steps, "help")
        assert output.count("(Pdb) ") == steps and "Detached from debuggee rank 0" in output
        assert result.get(60) in (0, 100)
    assert actor.halve_unwatched.call_one(4).get(60) == 2


def test_a_parked_rank_outlasts_the_timeouts_and_leaves_when_it_dies(isolated_backend, console):
    configure(host_liveness_timeout=SHORT_TIMEOUT_S, message_delivery_timeout=SHORT_TIMEOUT_S)
    procs, actors = spawn(isolated_backend, 2)
    pids = isolated_backend.pids(procs)
    results = [actors.slice(gpus=rank).work.call_one() for rank in range(2)]
    parked(2)
    if isolated_backend.sim:
        isolated_backend.sim.sleep(1000)
    isolated_backend.kill(pids[0])
    assert [record.rank for record in parked(1)] == [1]
    with pytest.raises(SupervisionError):
        results[0].get(60)
    output = console("a 1", "import os; os._exit(3)", "list", "q")
    assert "debuggee rank 1 is gone" in output and "No rank is parked" in output


def test_a_stop_does_not_wait_for_a_parked_rank(backend):
    configure(stop_timeout="1000s")
    _, actor = spawn(backend, 1)
    result = actor.work.call_one()
    parked(1)
    actor.stop().get(60)
    with pytest.raises((ActorError, SupervisionError), match="stop"):
        result.get(60)
    parked(0)


def test_pdb_set_trace_parks_too(isolated_backend, console):
    class Tracer(Actor):
        @endpoint
        def work(self):
            import pdb

            pdb.set_trace(header="a word first")
            return "done"

    _, actor = spawn(isolated_backend, 1, Tracer)
    result = actor.work.call_one()
    parked(1)
    assert "a word first" in console("a 0", "c")
    assert result.get(60) == "done"


def test_pythonbreakpoint_still_decides(isolated_backend, monkeypatch):
    monkeypatch.setenv("PYTHONBREAKPOINT", "0")
    _, actor = spawn(isolated_backend, 1)
    assert actor.work.call_one().get(60) == 100


def test_outside_actors_the_old_hook_gets_the_callers_frame(monkeypatch):
    monkeypatch.setattr("pdb.set_trace", lambda: sys._getframe(1))
    assert breakpoint() is sys._getframe()


async def test_the_oldest_form_of_the_api(isolated_backend, type_in):
    procs = await isolated_backend.proc_mesh(gpus=2)
    actors = await procs.spawn("debuggee", Debuggee)
    client = await init_debugging(actors)
    result = actors.slice(gpus=1).work.call_one()
    await client.wait_pending_session.call_one()
    ((rank, coords, _, _, function, _),) = await client.list.call_one()
    assert (rank, coords["gpus"], function) == (1, 1, "debugger.support.work")
    type_in("cast * self.mark = 1", "continue")
    await client.enter.call_one()
    assert await result == 101  # it is rank 0 of its slice


def test_a_notebook_cell_shows_its_source(isolated_backend, console, monkeypatch, tmp_path):
    cell = "@endpoint\ndef work(self):\n    breakpoint()\n    return 'from the cell'\n"
    name = str(tmp_path / "ipykernel_1" / "42.py")  # as in a kernel, there is no such file
    monkeypatch.setitem(linecache.cache, name, (len(cell), None, cell.splitlines(True), name))
    scope = {"__name__": "__main__", "endpoint": endpoint}
    exec(compile(cell, name, "exec"), scope)
    _, actor = spawn(isolated_backend, 1, type("Cell", (Actor,), {"work": scope["work"]}))
    result = actor.work.call_one()
    parked(1)
    output = console("a 0", "list", "c")
    assert "-> return 'from the cell'" in output and "def work(self):" in output
    assert result.get(60) == "from the cell"
