"""Actors that many tests share. Workers import this module, so it leaves pytest out."""

import asyncio
import os
import subprocess
import sys
import textwrap

from monarch.actor import Actor, current_rank, endpoint

PATIENCE_S = 60


class Probe(Actor):
    """Runs whatever it is sent, with no event loop."""

    @endpoint
    def run(self, function, *args):
        return function(*args)

    @endpoint
    def on_self(self, function, *args):
        return function(self, *args)

    @endpoint
    def echo(self, value):
        return value

    @endpoint
    def rank(self):
        return current_rank().rank


class AsyncProbe(Actor):
    @endpoint
    async def run(self, function, *args):
        return await function(*args)


class Log(Actor):
    def __init__(self, *entries):
        self.entries = list(entries)

    @endpoint
    def add(self, entry):
        self.entries.append(entry)
        return entry

    @endpoint
    def read(self):
        return self.entries


class Gate(Actor):
    """Calls of `wait` stay pending until `open`. It needs interleaving."""

    def __init__(self):
        self.opened = asyncio.Event()

    @endpoint
    async def wait(self):
        await self.opened.wait()
        if isinstance(self.outcome, Exception):
            raise self.outcome
        return self.outcome

    @endpoint
    async def open(self, outcome):
        self.outcome = outcome
        self.opened.set()


def run_python(*arguments, cwd=None, env=None, stdin=None):
    """Runs a fresh interpreter, which must succeed with nothing on stderr. Returns its stdout."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        input=stdin,
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    return done.stdout


def run_code(code, *arguments, **options):
    return run_python("-c", textwrap.dedent(code), *arguments, **options)
