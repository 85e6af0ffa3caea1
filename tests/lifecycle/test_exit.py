"""How a real controller ends: Ctrl-C, errors and SIGKILL leave no noise and no orphans."""

import os
import signal
import time

import pytest

from lifecycle.actors import Owner, Worker, start_subprocesses
from lifecycle.support import descendants, kill, running, until, values, wait_until_dead
from monarch.actor import proc_mesh, this_host

BUSY = """
        workers = this_host().spawn_procs({"gpus": 2}).spawn("workers", Worker)
        port, arrivals = Channel.open()
        call = workers.slice(gpus=0).hang.call(port)
        arrivals.recv().get()
        async def wait():
            print("waiting", flush=True)
            await call
"""
WAITS = {"get": "print('waiting', flush=True); call.get()", "await": "asyncio.run(wait())"}
either_wait = pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)


@either_wait
def test_ctrl_c_gives_the_controllers_traceback_and_a_prompt_exit(script, wait):
    controller = script(f"{BUSY}        {wait}")
    controller.read_until("waiting\n")
    pids = descendants(controller.pid)
    started_s = time.monotonic()
    os.killpg(controller.pid, signal.SIGINT)
    code, _, err = controller.finish()
    assert time.monotonic() - started_s < 3 + 3
    assert code == -signal.SIGINT
    assert err.startswith("Traceback")
    assert err.endswith("\nKeyboardInterrupt\n")
    assert err.splitlines().count("KeyboardInterrupt") == 1
    assert not any(map(running, pids))


@either_wait
def test_the_mesh_survives_a_ctrl_c_that_is_caught(script, wait):
    controller = script(f"""{BUSY}
        config.configure(stop_timeout="500ms")
        try:
            {wait}
        except KeyboardInterrupt:
            print(workers.slice(gpus=1).bump.call_one().get())
    """)
    controller.read_until("waiting\n")
    os.killpg(controller.pid, signal.SIGINT)
    assert controller.finish() == (0, "1\n", "")


def test_an_error_with_calls_in_flight_is_all_that_is_shown(script):
    code, _, err = script(f"""{BUSY}
        calls = [workers.bump.call() for _ in range(1000)]
        raise LookupError("mine")
    """).finish()
    assert code == 1
    assert err.startswith("Traceback")
    assert err.endswith("LookupError: mine\n")
    assert err.count("Traceback") == 1


def test_an_exit_with_calls_in_flight_keeps_its_code(script):
    assert script(f"""{BUSY}
        config.configure(stop_timeout="500ms")
        calls = [workers.bump.call() for _ in range(1000)]
        sys.exit(42)
    """).finish() == (42, "", "")


def test_actors_clean_up_at_exit(script, journal):
    assert script(f"""
        from pathlib import Path
        journal = Journal(Path({str(journal.path)!r}))
        for procs in (this_host().spawn_procs(), this_proc(), local_proc_mesh(gpus=1)):
            procs.spawn("tidy", AsyncTidy, journal).get()
    """).finish() == (0, "", "")
    assert journal.lines() == ["tidy cleanup NoneType"] * 3


def test_a_script_that_stops_its_mesh_twice_exits_quietly(script):
    assert script("""
        procs = this_host().spawn_procs({"gpus": 2})
        procs.spawn("workers", Worker).bump.call().get()
        procs.stop().get()
        procs.stop().get()
        shutdown_context().get()
    """).finish() == (0, "", "")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_controller_leaves_no_descendant(script, tmp_path, number):
    controller = script(f"""
        from pathlib import Path
        def start_subprocesses():
            for detached in (False, True):
                subprocess.Popen(["sleep", "100"], start_new_session=detached)
            proc_mesh(gpus=1).get()
        owner = proc_mesh(gpus=1).spawn("owner", Owner, Journal(Path({str(tmp_path)!r}) / "j"))
        children = owner.adopt.call_one(Worker, gpus=2).get()
        children.slice(gpus=0).run.call(start_subprocesses).get()
        os.kill(children.slice(gpus=1).pid.call_one().get(), signal.SIGSTOP)
        print("ready", flush=True)
        time.sleep(100)
    """)
    controller.read_until("ready\n")
    pids = descendants(controller.pid)
    assert len(pids) >= 9
    os.kill(controller.pid, number)
    until(lambda: not any(map(running, pids)), timeout_s=10)
    assert controller.finish() == (-number, "", "")


def test_a_killed_owner_leaves_no_descendant(isolated_backend, journal, faults):
    top = this_host().spawn_procs().spawn("top", Owner, journal)
    middle = top.adopt.call_one(Owner, journal).get()
    leaves = middle.adopt.call_one(Worker, gpus=2).get()
    far = top.run.call_one(lambda: proc_mesh(gpus=1).spawn("far", Worker)).get()
    pids = values(middle.pid) + values(leaves.pid) + values(far.pid) + values(far.host_pid)
    kill(top)
    assert faults.take().mesh_name.startswith("top")
    wait_until_dead(isolated_backend, pids)


@pytest.mark.parametrize("end", ["stop", "kill", "kill its host"])
def test_an_actors_subprocesses_end_with_its_proc(real_backend, end):
    procs = real_backend.proc_mesh(gpus=1)
    actor = procs.spawn("worker", Worker)
    [pids] = values(actor.run, start_subprocesses)
    assert all(map(running, pids))
    if end == "stop":
        procs.stop().get()
    else:
        os.kill(values(actor.pid if end == "kill" else actor.host_pid)[0], signal.SIGKILL)
    try:
        until(lambda: not any(map(running, pids)), timeout_s=10)
    finally:
        for pid in filter(running, pids):
            os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize("attempt", range(4))  # the fault hook races with the script's own error
def test_an_uncaught_death_gives_one_traceback_and_status_1(script, attempt):
    code, _, err = script("""
        workers = this_host().spawn_procs({"gpus": 2}).spawn("workers", Worker)
        workers.run.call(lambda: os._exit(3)).get()
    """).finish()
    assert code == 1
    assert err.count("Traceback (most recent call last)") == 1
    assert "SupervisionError" in err
    assert "KeyboardInterrupt" not in err


def test_a_death_that_no_call_meets_gives_status_1_too(script):
    code, _, err = script("""
        this_host().spawn_procs().spawn("worker", Worker).run.broadcast(lambda: os._exit(3))
        time.sleep(60)
    """).finish()
    assert code == 1
    assert err.count("Traceback (most recent call last)") == 1
    assert "exited with code 3" in err
