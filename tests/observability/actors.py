"""Workers import this, so it leaves pytest out."""

import ctypes
import os

from lifecycle.actors import wait_at_gate

from monarch.actor import Actor, concurrent_endpoint, current_rank, endpoint
from monarch.runtime import context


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
