"""Workers import this, so it leaves pytest out."""

import ctypes
import logging
import os
import signal
import subprocess
import sys

from lifecycle.actors import wait_at_gate

from monarch.actor import Actor, concurrent_endpoint, current_rank, endpoint
from monarch.runtime.proc import context


class Stepper(Actor):
    @endpoint
    def step(self, arrived):
        if current_rank().rank == 2:
            wait_at_gate(arrived).get()  # the odd one out
        else:
            wait_at_gate(arrived).get()  # the rest

    @endpoint
    def keep_the_gil(self, path):
        descriptor = os.open(path, os.O_RDONLY)
        ctypes.PyDLL(None).read(descriptor, ctypes.create_string_buffer(1), 1)  # holds the GIL

    @endpoint
    def start_thread(self, arrived):
        def body():
            wait_at_gate(arrived).get()  # in a thread

        def idle():
            context.threads().doorbell().wait(60, None)  # idle

        context.threads().start_thread("idle stream", idle)
        context.threads().start_thread("stream[0]", body)


class Server(Actor):
    @concurrent_endpoint
    async def serve(self, arrived):
        await self._inner(arrived)

    async def _inner(self, arrived):
        await wait_at_gate(arrived)  # in a task


def speak():
    rank = current_rank().rank
    print("hello from", rank)
    print("no end", end="", flush=True)
    print("oh", file=sys.stderr)


def log_some():
    logger, quiet = logging.getLogger("train"), logging.getLogger("quiet library")
    quiet.setLevel(logging.ERROR)
    logger.debug("too low")
    quiet.warning("turned down")
    logger.info("step %d", 7)


def flood_and_die():
    for number in range(50_000):
        print(number)
    os.kill(os.getpid(), signal.SIGKILL)


def below_python():
    os.write(1, b"from C \xff\n")
    subprocess.run(["echo", "from a child"], check=True)
