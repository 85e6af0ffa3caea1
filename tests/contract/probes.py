"""Actors that many tests share. Workers import this module, so it leaves pytest out."""

import asyncio
import os
import random
import subprocess
import sys
import textwrap

from monarch.actor import Actor, concurrent_endpoint, current_rank, endpoint, send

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


def mixed_traffic(logs, sender, count):
    """Sends over random slices and adverbs. Returns what each rank should have received."""
    chance = random.Random(sender)
    flat, ranks = logs.flatten("rank"), range(len(logs))
    expected = [[] for _ in ranks]
    for n in range(count):
        start = chance.choice(ranks)
        spans = [(None,), (1, None), (start, start + 1), (start, None), (start % 2, None, 2)]
        span = slice(*chance.choice(spans))
        add = flat.slice(rank=span).add
        adverbs = [add.call, add.broadcast, add.stream, lambda *args, add=add: send(add, args, {})]
        if len(ranks[span]) == 1:
            adverbs += [add.call_one, add.choose]
        padding = bytes(300_000 if chance.random() < 0.05 else 0)
        chance.choice(adverbs)(sender, n, padding)
        for rank in ranks[span]:
            expected[rank].append(n)
    assert flat.read.call(sender).get().values() == expected
    return sum(map(len, expected))


class Inbox(Actor):
    def __init__(self):
        self.by_sender = {}

    @endpoint
    def add(self, sender, n, padding):
        self.by_sender.setdefault(sender, []).append(n)

    @endpoint
    def read(self, sender):
        return self.by_sender.get(sender, [])


class Stepper(Actor):
    def __init__(self):
        self.events = []
        self.released = asyncio.Event()

    @endpoint
    async def step(self, name):
        self.events.append(f"{name}<")
        try:
            await asyncio.wait_for(self.released.wait(), 0.2)
        except TimeoutError:
            pass
        self.events.append(f"{name}>")

    @endpoint
    async def wait(self, name):
        self.events.append(name)
        await self.released.wait()

    @concurrent_endpoint
    async def park(self, name):
        self.events.append(name)
        await self.released.wait()
        return name

    @concurrent_endpoint(explicit_response_port=True)
    async def park_with_port(self, port):
        await self.released.wait()
        port.send("by port")

    @concurrent_endpoint
    async def fail(self):
        raise KeyError("in a task")

    @endpoint
    def release(self):
        self.released.set()
        return self.events
