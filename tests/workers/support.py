"""Workers in processes of their own, and an actor to run on them."""

import contextlib
import importlib
import os
import select
import socket
import subprocess
import sys
import threading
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


class Tunnel:
    """Forwards a loopback port to a worker, as `ssh -L` does."""

    def __init__(self, worker):
        self.worker = worker
        self.is_down = False
        self._sockets = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def drop(self):
        """Ends the connections that it carries, and loses what was on its way."""
        while self._sockets:
            with contextlib.suppress(OSError):
                self._sockets.pop().shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.drop()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                threading.Thread(target=self._carry, args=[near], daemon=True).start()

    def _carry(self, near):
        with near, contextlib.suppress(OSError), socket.socket() as far:
            if not self.is_down:
                far.connect(("127.0.0.1", int(self.worker.rpartition(":")[2])))
                self._sockets += [near, far]
                back = threading.Thread(target=self._copy, args=[far, near], daemon=True)
                back.start()
                self._copy(near, far)
                back.join()

    @staticmethod
    def _copy(source, sink):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
