"""What the tests of SSHJob and SlurmJob share."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

from monarch import config
from monarch.actor import Actor, endpoint, proc_mesh
from monarch.sim import Simulation

AWKWARD = "a b'c\"d $(touch injected); touch injected #%j"


class Where(Actor):
    @endpoint
    def name(self):
        return socket.gethostname()


def names(hosts):
    procs = hosts.spawn_procs()
    try:
        return procs.spawn("where", Where).name.call().get().values()
    finally:
        procs.stop().get()


def python(*arguments, status=0):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert done.returncode == status, done.stderr
    return done


def awkward_python(folder):
    path = folder / AWKWARD
    path.write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    path.chmod(0o755)
    return str(path)


def command_lines(machine):
    lines = []
    for pid in machine.pids():
        with contextlib.suppress(OSError):
            lines.append(Path(f"/proc/{machine.pid}/root/proc/{pid}/cmdline").read_text())
    return lines


def has_worker(machine):
    return any("\0worker\0--listen" in line for line in command_lines(machine))


def assert_token_is_hidden(cluster, folder):
    token = os.environ["MONARCH_TOKEN"]
    lines = [line for machine in cluster.hosts for line in command_lines(machine)]
    files = [path for path in folder.rglob("*") if path.is_file() and path.stat().st_mode & 0o044]
    assert lines and files
    assert [line for line in lines if token in line] == []
    assert [path for path in files if token.encode() in path.read_bytes()] == []


def assert_training_survives(job, lose_host, folder):
    """`job` has two trainers and a spare. `lose_host` takes away the second trainer's host."""
    from data_parallel import Config, train
    from train_lm import read_text

    text = read_text(None)
    short = Config(steps=8, checkpoint_every_steps=3, width=8, windows_per_batch=2)
    with Simulation():
        expected = train(proc_mesh(gpus=2), text, folder / "expected.pt", short)
    steps = []

    def on_step(step, _loss):
        steps.append(step)
        if steps == [1, 2, 3, 4, 5]:
            lose_host()

    config.configure(host_liveness_timeout="6s")
    state = job.state()
    procs = state.trainers.spawn_procs(escalate=False)
    result = train(procs, text, folder / "checkpoint.pt", short, on_step, spares=state.spares)

    [restart] = result.restarts
    assert "node1" in str(restart.error) or "10.77.0.3" in str(restart.error)
    assert steps == [1, 2, 3, 4, 5, 4, 5, 6, 7, 8]
    assert (result.losses, result.final_loss) == (expected.losses, expected.final_loss)


def pull_plug(cluster, machine):
    """Its peers hear nothing, not even a reset."""
    cluster.partition(machine)
    machine.close()
