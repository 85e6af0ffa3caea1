"""Ways to wait, to break things, and to run a controller in a process of its own."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from lifecycle.actors import PATIENCE_S
from monarch.actor import Channel, SupervisionError

# For a timeout that must expire for the faulty and not for the healthy. On a busy machine a real
# host can take seconds to start, and any process can lose a second.
SHORT_TIMEOUT_S = 4

_PRELUDE = """\
import asyncio, atexit, os, signal, subprocess, sys, time
import monarch.actor
from lifecycle.actors import *
from monarch.actor import *
from monarch import config
"""


def until(condition, timeout_s=PATIENCE_S):
    deadline_s = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline_s, f"still waiting after {timeout_s} s"
        time.sleep(0.01)
    return result


def printed(descriptor):
    """What `capfd` holds so far. To poll `readouterr` would lose what is written as it clears."""
    return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")


def wait_for_output(backend, condition):
    """A real node waits only briefly for its printing thread, which a busy machine may overrun."""
    if not backend.sim:
        until(lambda: condition(printed(1), printed(2)))


def exists(pid):
    """A zombie does."""
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def running(pid):
    """For real processes that have lost their parent, which init may be slow to reap."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_until_dead(backend, pids):
    until(lambda: not any(map(exists if backend.sim else running, pids)), timeout_s=10)


def children(pid):
    found = []
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it has ended
        for task in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # that thread has
                found += map(int, Path(f"/proc/{pid}/task/{task}/children").read_text().split())
    return found


def descendants(pid):
    return [further for child in children(pid) for further in (child, *descendants(child))]


def values(endpoint, *args):
    return endpoint.call(*args).get(PATIENCE_S).values()


def lost(future):
    """The SupervisionError that the future must end with."""
    with pytest.raises(SupervisionError) as caught:
        future.get(PATIENCE_S)
    return caught.value


def crash(actor):
    """Fails one actor, and returns once that is known here."""
    actor.boom.broadcast()
    return lost(actor.pid.call_one())


def kill(actor):
    """Kills one actor's process, and returns once that is known here."""
    pid = actor.pid.call_one().get(PATIENCE_S)
    os.kill(pid, signal.SIGKILL)
    until(lambda: not exists(pid))
    return lost(actor.pid.call_one())


def enter(endpoint):
    """Calls `hold`, `hang` or `linger`. Gives the call's future, and what it sent on arriving."""
    port, arrivals = Channel.open()
    future = endpoint.call_one(port)
    return future, arrivals.recv().get(PATIENCE_S)


def signal_host(backend, host_pid, number):
    """A real host is a process group, which holds its template and its agent."""
    if backend.sim:
        os.kill(host_pid, number)
    else:
        group = os.getpgid(host_pid)
        assert group != os.getpgrp()
        os.killpg(group, number)


class Script:
    """A controller that leads its own process group. Its workers share its pipes."""

    def __init__(self, path, source):
        path.write_text(_PRELUDE + textwrap.dedent(source))
        tests = Path(__file__).parent.parent
        env = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
        self.process = subprocess.Popen(
            [sys.executable, path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=env | {"PYTHONPATH": os.pathsep.join(map(str, (tests, tests.parent)))},
            start_new_session=True,
            bufsize=0,
        )
        self.pid = self.process.pid

    def read_until(self, end="\n"):
        text, pipe = b"", self.process.stdout
        while not text.endswith(end.encode()):
            assert select.select([pipe], [], [], PATIENCE_S)[0], f"only got {text!r}"
            byte = pipe.read(1)
            assert byte, self.finish()
            text += byte
        return text.decode()

    def finish(self):
        """(exit code, stdout, stderr), once every process has let go of the pipes."""
        out, err = self.process.communicate(timeout=PATIENCE_S)
        return self.process.returncode, out.decode(), err.decode()

    def close(self):
        with self.process, contextlib.suppress(ProcessLookupError):
            self.process.kill()
