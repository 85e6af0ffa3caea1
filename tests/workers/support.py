"""Workers in processes of their own, and an actor to run on them."""

import importlib
import os
import select
import subprocess
import sys
from functools import cached_property

from monarch.actor import Actor, attach_to_workers, endpoint

PATIENCE_S = 60


class Runner(Actor):
    def __init__(self):
        self.log = []

    @endpoint
    def run(self, function, *args):
        return function(*args)

    @endpoint
    def add(self, entry):
        self.log.append(entry)
        return entry

    @endpoint
    def read(self):
        return self.log


def on_each(hosts, function, *args, **options):
    """What `function` returns, in a fresh proc on each host."""
    procs = hosts.spawn_procs(**options)
    values = procs.spawn("runner", Runner).run.call(function, *args).get(PATIENCE_S).values()
    procs.stop().get(PATIENCE_S)
    return values


def tls_options(files):
    return ["--ca", files["ca"], "--private-key", files["private_key"]]


class Worker:
    """`monarch worker`; on a `machine` of the cluster tests, if one is given."""

    def __init__(self, *options, listen="tcp://127.0.0.1:0", env=None, machine=None, cwd=None):
        command = [sys.executable, "-m", "monarch", "worker", "--listen", listen, *options]
        self.process = (machine.popen if machine else subprocess.Popen)(
            command,
            cwd=cwd,
            env=os.environ | (env or {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    @cached_property
    def address(self):
        """Waits until it listens."""
        assert select.select([self.process.stdout], [], [], PATIENCE_S)[0]
        line = self.process.stdout.readline()
        assert line.startswith("monarch worker listening at "), line
        return line.split()[-1]

    def close(self):
        with self.process:
            self.process.kill()


def ask(peer, value):
    return peer.add.call_one(value).get()


class Attacher(Actor):
    @endpoint
    def attach(self, workers):
        return on_each(attach_to_workers(workers=workers), int, "7")


def read(module, attribute):
    return getattr(importlib.import_module(module), attribute)
