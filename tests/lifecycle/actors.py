"""The actors that these tests share. Workers and scripts import it, so it leaves pytest out."""

import asyncio
import atexit
import gc
import logging
import os
import subprocess
import threading
import time

from monarch.actor import (
    Actor,
    Channel,
    SupervisionError,
    concurrent_endpoint,
    context,
    current_rank,
    endpoint,
    this_host,
)

PATIENCE_S = 30


class Journal:
    """A file, since ports keep no order between senders."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def note(self, line):
        with self.path.open("a") as file:
            file.write(f"{line}\n")

    def lines(self):
        return self.path.read_text().splitlines()


def wait_at_gate(arrived):
    """Sends the port that will let this thread go on."""
    gate, opened = Channel.open()
    arrived.send(gate)
    return opened.recv()


class Worker(Actor):
    def __init__(self, count=0):
        self.count = count

    @endpoint
    def bump(self):
        self.count += 1
        return self.count

    @endpoint
    def echo(self, value):
        return value

    @endpoint
    def run(self, function, *args):
        return function(*args)

    @endpoint
    def pid(self):
        return os.getpid()

    @endpoint
    def host_pid(self):
        return os.getppid()

    @endpoint
    def boom(self):
        raise ValueError("boom")

    @endpoint
    def hold(self, arrived):
        return wait_at_gate(arrived).get()

    @endpoint
    def hang(self, arrived):
        arrived.send(os.getpid())
        time.sleep(1000)


class BadInit(Worker):
    def __init__(self, bad_rank):
        super().__init__()
        if current_rank().rank == bad_rank:
            raise ValueError("no such checkpoint")


class Tidy(Worker):
    def __init__(self, journal, name="tidy"):
        super().__init__()
        self.journal = journal
        self.name = name

    def __cleanup__(self, exc):
        self.journal.note(f"{self.name} cleanup {type(exc).__name__}")


class AsyncTidy(Tidy):
    async def __cleanup__(self, exc):
        await asyncio.sleep(0)
        super().__cleanup__(exc)

    @concurrent_endpoint
    async def linger(self, arrived):
        self.background = asyncio.create_task(self._wait("background"))
        await asyncio.sleep(0)
        arrived.send(None)
        await self._wait("endpoint")

    async def _wait(self, name):
        try:
            await asyncio.Event().wait()
        finally:
            self.journal.note(f"{name} cancelled")


class Owner(Tidy):
    """Has no `__supervise__`."""

    @endpoint
    def adopt(self, Class, *args, procs=None, gpus=1):
        self.procs = this_host().spawn_procs({"gpus": gpus}) if procs is None else procs
        self.child = self.procs.spawn("child", Class, *args)
        self.child.initialized.get()
        return self.child

    @endpoint
    def stop_child(self):
        self.child.stop().get()

    @endpoint
    def child_survives(self, name, *args):
        try:
            getattr(self.child, name).call(*args).get()
        except SupervisionError:
            return False
        return True


class Supervisor(Owner):
    def __init__(self, journal, heard, verdict=True):
        super().__init__(journal, "supervisor")
        self.heard = heard
        self.verdict = verdict
        self.failures = 0

    def __supervise__(self, failure):
        self.failures += 1
        self.heard.send(failure)
        if isinstance(self.verdict, Exception):
            raise self.verdict
        return self.verdict

    @endpoint
    def failure_count(self):
        return self.failures


class AsyncSupervisor(Supervisor):
    async def __supervise__(self, failure):
        self.journal.note("enter")
        await asyncio.sleep(0.01)
        self.journal.note("leave")
        return super().__supervise__(failure)

    @endpoint
    async def hold(self, arrived):
        return await wait_at_gate(arrived)


def abort():
    context().actor_instance.abort("out of patience")


class Unborn(Tidy):
    def __init__(self, journal):
        super().__init__(journal)
        raise ValueError("half built")


class Clumsy(Worker):
    def __cleanup__(self, exc):
        raise OSError("disk full")


class Slow(Worker):
    def __cleanup__(self, exc):
        time.sleep(1000)


class Reporter(Worker):
    def __init__(self, peer):
        self.peer = peer

    def __cleanup__(self, exc):
        self.peer.bump.call_one().get()


class Writer(Tidy):
    def __init__(self, journal, path):
        super().__init__(journal)
        self.file = path.open("w")
        self.file.write("unflushed")
        atexit.register(journal.note, "atexit")


class Sink(Worker):
    def __init__(self, delay_s=0.0):
        self.delay_s = delay_s
        self.numbers = []

    @endpoint
    def take(self, number, padding):
        time.sleep(self.delay_s)
        self.numbers.append(number)

    @endpoint
    def taken(self):
        return self.numbers


def footprint():
    gc.collect()
    return len(gc.get_objects()), len(os.listdir("/proc/self/fd")), threading.active_count()


def logged(*message):
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(handler.format(record))
    logger = logging.Logger("test")
    logger.addHandler(handler)
    logger.warning(*message)
    return lines


def start_subprocesses():
    return [subprocess.Popen(["sleep", "100"], start_new_session=new).pid for new in (False, True)]


class Picky(Worker):
    def __init__(self, veto):
        super().__init__()
        if veto.exists():
            raise ValueError("not now")


class Healer(Supervisor):
    def __supervise__(self, failure):
        self.child = self.child.replace_failed().get()
        return super().__supervise__(failure)

    @endpoint
    def children(self):
        return self.child
