"""The ways to run a worker, and the addresses that it can have."""

import os
import subprocess
import sys

import pytest
from lifecycle.support import Script, descendants, until

from monarch.actor import attach_to_workers, start_worker_loop_forever
from monarch.sim import Simulation
from workers.support import PATIENCE_S, on_each


def test_the_worker_loops_end_in_their_own_ways(real_backend, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = Script(
        tmp_path / "worker.py",
        """
        from monarch.actor import run_worker_loop_forever, run_worker_loop_until_shutdown
        from monarch.actor import start_worker_loop_forever
        print(start_worker_loop_forever(address="ipc://0.sock").get())
        print(run_worker_loop_until_shutdown(ca="trust_all_connections", address="ipc://1.sock"))
        run_worker_loop_forever(ca="trust_all_connections", address="ipc://2.sock")
        print("not reached")
        """,
    )
    try:
        for number in range(3):
            until((tmp_path / f"{number}.sock").exists)
            hosts = attach_to_workers(workers=[f"ipc://{tmp_path}/{number}.sock"])
            hosts.get(PATIENCE_S).shutdown().get(PATIENCE_S)
        assert script.finish() == (0, "None\nNone\n", "")
    finally:
        script.close()
    assert not list(tmp_path.glob("*.sock"))


def test_a_killed_clients_procs_end_and_the_next_is_served(real_backend, start_worker, tmp_path):
    worker = start_worker(
        "--token-stdin", listen="tcp://localhost:0@tcp://127.0.0.1:0", env={"MONARCH_TOKEN": "no"}
    )
    as_windows_saves_it = f"{os.environ['MONARCH_TOKEN']}\r\n".encode("utf-16")
    os.write(worker.process.stdin.fileno(), as_windows_saves_it)
    assert worker.address.startswith("tcp://localhost:")
    script = Script(
        tmp_path / "client.py",
        f"""
        monarch.actor.attach_to_workers(workers=[{worker.address!r}]).spawn_procs().get()
        print("ready", flush=True)
        input()
        """,
    )
    try:
        script.read_until("ready\n")
        assert len(descendants(worker.process.pid)) == 3  # the agent, the template and the proc
    finally:
        script.close()
    until(lambda: not descendants(worker.process.pid))
    assert on_each(attach_to_workers(workers=[worker.address]), int, "2") == [2]


def test_a_taken_address_is_named(start_worker):
    address = start_worker().address
    command = [sys.executable, "-m", "monarch", "worker", "--listen", address]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    assert (done.returncode, done.stdout) == (1, "")
    assert "in use" in done.stderr and address in done.stderr and "Traceback" not in done.stderr


def test_a_simulation_needs_no_worker():
    with Simulation(), pytest.raises(RuntimeError, match="gives simulated hosts"):
        start_worker_loop_forever(address="tcp://127.0.0.1:0")
