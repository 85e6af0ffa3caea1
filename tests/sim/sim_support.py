"""What the simulator's tests share. It imports no torch, so helper interpreters start quickly."""

import asyncio
import contextlib
import inspect
import os
import signal
import subprocess
import sys
import textwrap
import time

from monarch.actor import Actor, endpoint, proc_mesh


class Worker(Actor):
    def __init__(self):
        self.count = 0

    @endpoint
    def bump(self):
        self.count += 1
        return self.count

    @endpoint
    def nap(self, seconds):
        time.sleep(seconds)
        return time.monotonic()

    @endpoint
    def run(self, function, *args):
        return function(*args)


class AsyncWorker(Actor):
    @endpoint
    async def run(self, function, *args):
        return await function(*args)

    @endpoint
    async def nap(self, seconds):
        await asyncio.sleep(seconds)
        return time.monotonic()


def workers(kind=Worker, *, gpus=1, hosts=1, **options):
    """Started, so that what follows is not timed with their launch."""
    mesh = proc_mesh(gpus=gpus, hosts=hosts, **options).spawn("workers", kind)
    mesh.nap.call(0).get()
    return mesh


def values(method, *args):
    return list(method.call(*args).get().values())


def in_actor(function, *args):
    kind = AsyncWorker if inspect.iscoroutinefunction(function) else Worker
    return workers(kind).run.call_one(function, *args).get()


def write(path, source):
    path.write_text(textwrap.dedent(source))
    return path


def python(*arguments, cwd, env=None):
    """In a process group of its own, so that a run that hangs leaves nothing behind."""
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        try:
            out, err = process.communicate(timeout=60)
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)
