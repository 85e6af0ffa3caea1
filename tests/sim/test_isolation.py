"""What a process for each proc changes, and what it must not.

`make test-long` also runs the contract suite and the SPMD tests in this mode.
"""

import ctypes
import os
import re
import sys
import threading
import time

import pytest
import sim_support
from click.testing import CliRunner
from lifecycle.actors import Worker
from lifecycle.support import kill, lost, running, values
from sim_support import python, write

from monarch.actor import ActorError, proc_mesh
from monarch.cli import main
from monarch.sim import (
    Counterexample,
    Crash,
    Deadlock,
    Disconnect,
    Hang,
    HostLoss,
    InCall,
    Partition,
    Raise,
    Simulation,
    Slow,
    explore,
)

SEEN = []


def remember(value):
    SEEN.append(value)
    return SEEN


def real_pid():
    return ctypes.CDLL(None).getpid()


@pytest.fixture
def sim():
    with Simulation(isolation="process") as sim:
        yield sim


def test_module_state_is_private_and_gone_after_a_crash(sim):
    workers = proc_mesh(gpus=2).spawn("workers", Worker)
    assert values(workers.run, lambda: remember(os.environ["LOCAL_RANK"])) == [["0"], ["1"]]
    kill(workers.slice(gpus=0))
    assert values(workers.replace_failed().get().run, remember, "x") == [["x"], ["1", "x"]]
    assert SEEN == []


def test_a_real_crash_is_that_procs_death(sim):
    workers = proc_mesh(gpus=2).spawn("workers", Worker)
    assert lost(workers.slice(gpus=0).run.call_one(lambda: ctypes.CDLL(None).abort())).signal == 6
    assert values(workers.slice(gpus=1).bump) == [1]


def test_no_process_outlasts_its_proc_or_the_run():
    with Simulation(isolation="process"):
        workers = proc_mesh(gpus=2).spawn("workers", Worker)
        pids = values(workers.run, real_pid)
        kill(workers.slice(gpus=0))
        assert list(map(running, pids)) == [False, True]
    assert not any(map(running, pids))


def test_a_clean_exit_flushes_files_and_a_crash_does_not(sim, capsys):
    def write(folder):
        remember(file := open(folder / os.environ["LOCAL_RANK"], "w"))  # noqa: SIM115
        file.write("unflushed")
        print("written")

    procs = proc_mesh(gpus=2)
    workers = procs.spawn("workers", Worker)
    values(workers.run, write, sim.tmp_path)
    kill(workers.slice(gpus=0))
    procs.stop().get()
    assert [(sim.tmp_path / name).read_text() for name in "01"] == ["", "unflushed"]
    assert capsys.readouterr().out == "written\n" * 2


def step(peer):
    thread = threading.Timer(1, lambda: peer.bump.call().exception())
    thread.start()
    time.sleep(2)
    thread.join()


def program():
    procs = proc_mesh(hosts=2, gpus=1)
    workers, peers = procs.spawn("workers", Worker), procs.spawn("peers", Worker)
    return [type(workers.run.call(step, peers).exception()) for _ in range(3)]


@pytest.mark.parametrize(
    "fault",
    [
        Crash({"hosts": 1}, at=InCall("run", 2, after=1)),
        HostLoss({"hosts": 1}, at=3),
        Hang({"hosts": 0}, at=1, duration=5),
        Partition({"hosts": 1}, at=1, duration=5),
        Disconnect({"hosts": 1}, at=1),
        Slow({"hosts": 0}, at=1, factor=3),
        Raise({"hosts": 0}, at=1),
    ],
    ids=lambda fault: type(fault).__name__,
)
def test_a_run_is_event_for_event_what_it_is_in_one_process(fault):
    runs = []
    for isolation in ("none", "process"):
        sim = Simulation(seed=3, faults=[fault], isolation=isolation)
        runs.append((sim.run(program), sim.fired, sim.now, sim.trace.digest()))
    assert runs[0] == runs[1]
    assert len(runs[0][1]) == 1


def test_an_injected_error_is_of_the_class_that_the_actor_knows():
    class Full(Exception):
        pass

    sim = Simulation(faults=[Raise({"gpus": 0}, error=Full())], isolation="process")
    with sim, pytest.raises(ActorError) as caught:
        values(proc_mesh(gpus=1).spawn("worker", Worker).bump)
    assert type(caught.value.exception) is Full


def test_a_deadlock_and_a_frozen_procs_status_show_its_lines(sim):
    procs = proc_mesh(gpus=1)
    stuck = procs.spawn("worker", Worker).run.call_one(lambda: threading.Event().wait())
    with pytest.raises(Deadlock, match=rf"waits for Event.wait\(\), at {__file__}"):
        stuck.get()
    sim.pause(procs)
    assert "threading.Event().wait()" in str(procs.status(stacks=True).get())
    sim.resume(procs)


def count_in_a_global():
    worker = proc_mesh(gpus=1).spawn("worker", Worker)
    while True:
        if worker.run.call_one(remember, 1).exception():
            worker = worker.replace_failed().get()
            assert len(worker.run.call_one(remember, 1).get()) > 1, "the count was lost"
        if time.monotonic() > 2:
            return
        time.sleep(1)


def test_a_search_finds_what_a_shared_process_hides():
    with pytest.raises(Counterexample) as caught:
        explore(count_in_a_global, runs=20, kinds=[Crash], isolation="process")
    assert "isolation='process'" in caught.value.command


def test_libraries_are_imported_once_unless_they_read_a_rank(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    header = "import ctypes, os\nLOADED_BY = ctypes.CDLL(None).getpid()\n"
    (folder / "plain_library.py").write_text(header)
    (folder / "ranked_library.py").write_text(f"{header}RANK = os.environ.get('RANK')")
    (folder / "dependent_library.py").write_text(f"{header}from ranked_library import RANK")
    monkeypatch.syspath_prepend(folder)

    def load():
        os.environ["RANK"] = os.environ["LOCAL_RANK"]
        import dependent_library
        import plain_library

        return real_pid() == plain_library.LOADED_BY, dependent_library.RANK

    for is_cold in (True, False, False):
        with Simulation(isolation="process"):
            workers = proc_mesh(gpus=2).spawn("workers", Worker)
            assert values(workers.run, load) == [(is_cold, "0"), (is_cold, "1")]
    assert "plain_library" not in sys.modules


def test_one_process_warns_of_a_library_that_keeps_a_rank(monkeypatch):
    from spmd.support import start

    monkeypatch.setitem(sys.modules, "accelerate", type(sys)("accelerate"))
    with Simulation(), pytest.warns(UserWarning, match='accelerate .*isolation="process"') as said:
        start("gloo", gpus=2)
    assert len(said) == 1


def test_an_unknown_isolation_is_refused():
    with pytest.raises(ValueError, match='"none" or "process"'):
        Simulation(isolation="container")


@pytest.mark.sim(isolation="process")
def test_the_marker_takes_it():
    assert values(proc_mesh(gpus=1).spawn("worker", Worker).run, real_pid) != [real_pid()]


def test_the_commands_take_it_and_a_replay_keeps_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = "from test_isolation import count_in_a_global; count_in_a_global()"
    (tmp_path / "job.py").write_text(script)
    found = CliRunner().invoke(main, "explore --isolation process --kinds crash job.py")
    assert found.exit_code == 1
    [replay] = re.findall(r"monarch (sim --faults .*)", found.output)
    assert "--isolation process" in replay
    assert "the count was lost" in CliRunner().invoke(main, replay).output


@pytest.mark.long
def test_ranks_form_a_group_though_the_controller_has_not_imported_torch(tmp_path):
    source = """
        import torch.distributed as dist

        dist.init_process_group("gloo")
        dist.barrier()
    """
    job = write(tmp_path / "job.py", source)
    done = python("-m", "monarch", "sim", "--nproc-per-node", 2, job, cwd=tmp_path)
    assert done.returncode == 0, done.stderr


def test_a_proc_that_waits_for_a_busy_controller_is_not_called_blocked(sim, capfd, monkeypatch):
    def hurry_and_print():
        from monarch.sim import _carriers

        _carriers._BLOCKED_S = 0.1
        time.sleep(1)
        print("slowly")

    class SlowStream:
        def write(self, text):
            os.system("sleep 0.5")

        def flush(self):
            pass

    worker = proc_mesh(gpus=1).spawn("worker", Worker)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", SlowStream())
        worker.run.call_one(hurry_and_print).get()
    assert "blocked in real time" not in capfd.readouterr().err


def test_an_environment_that_is_put_back_does_not_keep_libraries_out(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "settled_library.py").write_text(
        "import ctypes, os\nLOADED_BY = ctypes.CDLL(None).getpid()\nos.getenv('SETTLED')"
    )
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("SETTLED", "1")

    def load():
        import settled_library

        saved = dict(os.environ)
        os.environ.clear()
        os.environ.update(saved)
        return real_pid() == settled_library.LOADED_BY

    for is_cold in (True, False):
        with Simulation(isolation="process"):
            assert values(proc_mesh(gpus=1).spawn("worker", Worker).run, load) == [is_cold]


def library(tmp_path, monkeypatch, **sources):
    (folder := tmp_path / "site-packages").mkdir()
    for name, source in sources.items():
        header = "import ctypes, os, sys\nLOADED_BY = ctypes.CDLL(None).getpid()\n"
        (folder / f"{name}.py").write_text(header + source)
    monkeypatch.syspath_prepend(folder)


def run_isolated(function, *args):
    with Simulation(isolation="process"):
        return values(proc_mesh(gpus=1).spawn("worker", Worker).run, function, *args)[0]


def test_a_library_that_reads_the_arguments_as_it_loads_gets_its_procs(tmp_path, monkeypatch):
    library(tmp_path, monkeypatch, parsing_library="ARGUMENTS = sys.argv[1:]")

    def load(argument):
        sys.argv = ["train.py", argument]
        import parsing_library

        return parsing_library.ARGUMENTS

    assert [run_isolated(load, it) for it in "ab"] == [["a"], ["b"]]


def test_a_library_that_scans_the_environment_stays_loaded_across_tests(tmp_path, monkeypatch):
    library(tmp_path, monkeypatch, scanning_library="dict(os.environ)")
    source = """
        import ctypes, os
        from monarch.sim import Simulation
        from sim_support import in_actor

        def load():
            import scanning_library
            return scanning_library.LOADED_BY == ctypes.CDLL(None).getpid()

        for test in "abcd":
            os.environ["PYTEST_CURRENT_TEST"] = test
            with Simulation(isolation="process"):
                print(in_actor(load))
    """
    env = {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = python(write(tmp_path / "runs.py", source), cwd=tmp_path, env=env)
    assert done.stdout.split() == ["True", "False", "False", "False"], done.stderr


def test_all_that_depends_on_an_unfit_library_is_found_in_one_pass(tmp_path, monkeypatch):
    sources = {"a": "os.getenv('RANK')", "b": "import a", "c": "from b import a", "d": ""}
    library(tmp_path, monkeypatch, **sources)
    source = """
        from monarch.sim._isolation.preloading import preload
        print(*sorted(preload("abcd", {"RANK"}).unfit))
    """
    env = {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = python(write(tmp_path / "pass.py", source), cwd=tmp_path, env=env)
    assert done.stdout == "a b c\n", done.stderr


RANK_SEEN = None


def remember_rank():
    global RANK_SEEN
    RANK_SEEN = os.getpid()


def test_a_proc_that_assigns_to_a_shared_global_is_warned_of_once(recwarn):
    with Simulation():
        remember_rank()
        mesh = proc_mesh(gpus=2).spawn("workers", sim_support.Worker)
        mesh.bump.call().get()
        assert not recwarn  # that was the controller
        for _ in range(2):
            mesh.run.call(remember_rank).get()
    [warning] = recwarn
    assert "test_isolation.RANK_SEEN" in str(warning.message)
    assert 'isolation="process"' in str(warning.message)
