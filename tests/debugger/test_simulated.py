"""The console that a simulation opens by itself."""

import io
import re
import sys
import time

import pytest

from monarch.actor import Actor, ActorError, current_rank, debug_client, endpoint, proc_mesh
from monarch.sim import Deadlock, Simulation

from .support import Debuggee, line_of


class Racer(Actor):
    @endpoint
    def run(self, stops):
        times = []
        for _ in range(2):
            times.append(time.monotonic())
            if stops:
                breakpoint()
            time.sleep(0.001 * current_rank().rank)
            times.append(time.monotonic())
        return times


@pytest.mark.parametrize("carrier", ["thread", "greenlet"])
def test_a_breakpoint_takes_nothing_from_the_run(type_in, capsys, carrier):
    def run(stops):
        with Simulation(7, carrier=carrier) as sim:
            racers = proc_mesh(hosts=2, gpus=2).spawn("racers", Racer)
            times = [racers.run.call(stops).get(timeout=1).values() for _ in range(2)]
        return times, sim.trace.digest()

    plain = run(False)
    type_in(*["p times", "detach", "list", "cast * p 1", "continue", "ll", "c"] * 8)
    assert run(True) == plain
    assert capsys.readouterr().out.count("This is pdb") == 16


@pytest.mark.parametrize("carrier", ["thread", "greenlet"])
def test_wait_gathers_the_other_ranks(type_in, capsys, carrier):
    steps = ["cast * n", "list", "cast 1: self.mark = 50", "a 3", "c", "continue"]
    type_in("detach", "wait 0.01", *steps)
    tracer = sys.gettrace()
    with Simulation(carrier=carrier):
        marks = proc_mesh(gpus=4).spawn("d", Debuggee).work_async.call().get().values()
    assert marks == [0, 50, 50, 50] and sys.gettrace() in (None, tracer)
    lines = re.findall(r"work_async \| (\d+)", capsys.readouterr().out)
    last = line_of("return self.mark")
    assert list(map(int, lines)) == [last - 1] * 4 + [last] * 4


def test_a_post_mortem_is_offered_too(sim, type_in, capsys):
    type_in("c", "p number * 11", "c")
    with pytest.raises(ActorError, match="3 is odd"):
        proc_mesh(gpus=1).spawn("d", Debuggee).halve.call_one(3).get()
    output = capsys.readouterr().out
    assert "d rank 0 raised ValueError: 3 is odd" in output and "(Pdb) 33" in output


def test_with_no_input_the_deadlock_names_the_debugger(sim, type_in, capsys):
    with pytest.raises(Deadlock, match=r"debugger's console, at .*support.py"):
        proc_mesh(gpus=3).spawn("d", Debuggee).work.call().get()
    assert capsys.readouterr().out.count("(Pdb)") == 1


@pytest.mark.parametrize("timeout", [None, 5])
def test_a_program_that_never_enters_is_rescued_at_a_terminal(sim, monkeypatch, capsys, timeout):
    keyboard = io.StringIO("cast 1 self.mark = 9\ncontinue\n")
    keyboard.isatty = lambda: True
    monkeypatch.setattr(sys, "stdin", keyboard)
    debug_client()
    assert proc_mesh(gpus=2).spawn("d", Debuggee).work.call().get(timeout).values() == [100, 110]
    assert "cannot go on" in capsys.readouterr().out and sim.now < 1
