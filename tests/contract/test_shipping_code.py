"""Getting code to the procs, from wherever it was defined."""

import dataclasses
import enum
import importlib
import sys
import textwrap
from typing import Generic, TypeVar

import pytest
from probes import Probe, run_code, run_python

from monarch.actor import Actor, ActorError, SupervisionError, endpoint

SCRIPT = """
from monarch.actor import *
print("started")
FACTOR = 3

def scaled(value):
    return FACTOR * value

class Worker(Actor):
    def __init__(self, function):
        self.function = function

    @endpoint
    def work(self, value):
        return scaled(self.function(value))

def adder(amount):
    return lambda value: value + amount

for make in (proc_mesh, local_proc_mesh, sim_proc_mesh):
    print(make(gpus=1).spawn("worker", Worker, adder(1)).work.call_one(1).get())

"""


class InThisFile(Actor):
    @endpoint
    def module(self):
        return __name__


@pytest.mark.parametrize(
    "arguments", [["job.py"], ["-m", "job"], ["-c", SCRIPT], ["-"]], ids=lambda a: a[0]
)
def test_an_unguarded_script_runs_once(arguments, tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    assert run_python(*arguments, cwd=tmp_path, stdin=SCRIPT).split() == ["started", "6", "6", "6"]


def test_a_module_beside_the_script(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "sibling.py").write_text(
        SCRIPT.partition("for make")[0].replace('"started"', "end=''")
    )
    (folder / "job.py").write_text(
        "from sibling import *\n"
        "print(proc_mesh(gpus=1).spawn('worker', Worker, scaled).work.call_one(1).get())"
    )
    assert run_python("project/job.py", cwd=tmp_path) == "9\n"


def test_a_class_from_a_test_file(backend):
    actor = backend.proc_mesh(gpus=1).spawn("actor", InThisFile)
    assert actor.module.call_one().get() == __name__


def test_a_notebook_cell_that_is_run_again(backend):
    procs = backend.proc_mesh(gpus=1)
    namespace = {"__name__": "__main__", "Actor": Actor, "endpoint": endpoint}
    actors = []
    for version in (1, 2):
        cell = f"""
            class Cell(Actor):
                @endpoint
                def version(self):
                    return {version}
        """
        exec(textwrap.dedent(cell), namespace)
        actors.append(procs.spawn("cell", namespace["Cell"]))
    assert [actor.version.call_one().get() for actor in actors] == [1, 2]


def test_classes_sent_by_value_keep_their_identity(backend):
    T = TypeVar("T")

    class Colour(enum.Enum):
        RED = 1

    @dataclasses.dataclass(frozen=True)
    class Box(Generic[T]):
        content: T

    class Checker(Actor, Generic[T]):
        @endpoint
        def check(self, box):
            assert type(box) is Box and box.content is Colour.RED
            return dataclasses.replace(box)

    checkers = backend.proc_mesh(gpus=2).spawn("checkers", Checker)
    assert checkers.check.call(Box(Colour.RED)).get().values() == [Box(Colour.RED)] * 2


@pytest.mark.parametrize("make", ["sim_proc_mesh", "local_proc_mesh", "proc_mesh"])
def test_each_proc_has_its_own_copy_of_a_main_class(make):
    output = run_code(f"""
        from monarch.actor import *
        SEEN = []

        class Tally(Actor):
            count = 0

            def note(self):
                SEEN.append(1)
                return len(SEEN)

            @endpoint
            def bump(self):
                for _ in range(current_rank().rank + 1):
                    Tally.count += 1
                    notes = self.note()
                return Tally.count, notes

            @endpoint
            def clone(self):
                return Tally()

        note = Tally.note
        tallies = {make}(gpus=2).spawn("tallies", Tally)
        tallies.bump.call().get()
        print(tallies.bump.call().get().values())
        print([type(clone) is Tally for clone in tallies.clone.call().get().values()])
        print(Tally.count, len(SEEN), Tally.note is note, Tally().note(), SEEN)
    """)
    assert output.splitlines() == ["[(2, 2), (4, 4)]", "[True, True]", "0 0 True 1 [1]"]


def test_sending_a_class_again_keeps_the_state_of_its_running_actors(backend):
    namespace = {"__name__": "__main__", "Actor": Actor, "endpoint": endpoint}
    source = """
        CALLS = 0

        class Tally(Actor):
            count = 0

            @endpoint
            def bump(self):
                Tally.count += 1
                return Tally.count

            @endpoint
            def bump_global(self):
                return self.helper()

            def helper(self):
                global CALLS
                CALLS += 1
                return CALLS
    """
    exec(textwrap.dedent(source), namespace)
    procs = backend.proc_mesh(gpus=1)
    first = procs.spawn("first", namespace["Tally"])
    assert first.bump.call_one().get() == first.bump_global.call_one().get() == 1
    procs.spawn("second", namespace["Tally"]).get()
    assert (first.bump.call_one().get(), first.bump_global.call_one().get()) == (2, 2)


def test_a_missing_module_is_named_with_the_workers_path(real_backend, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "known")
    procs = real_backend.proc_mesh(gpus=1)
    probe = procs.spawn("probe", Probe).get()
    (tmp_path / "added_late.py").write_text("from probes import Probe\nclass Late(Probe): pass")
    monkeypatch.syspath_prepend(tmp_path)
    late = importlib.import_module("added_late").Late
    try:
        errors = [
            probe.echo.call_one(late()).exception(),
            procs.spawn("late", late).rank.call_one().exception(),
        ]
        assert [type(error) for error in errors] == [ActorError, SupervisionError]
        for error in errors:
            assert "added_late" in str(error) and str(tmp_path / "known") in str(error)
        assert real_backend.proc_mesh(gpus=1).spawn("late", late).rank.call_one().get() == 0
    finally:
        del sys.modules["added_late"]
