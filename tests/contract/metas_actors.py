"""The actors of test_metas_forms.py, apart so that their procs need not import pytest."""

import asyncio

from monarch.actor import Actor, concurrent_endpoint, endpoint, this_proc


class Probe(Actor):
    @endpoint
    def run(self, function, *args):
        return function(*args)

    @endpoint
    def kind(self):
        return type(self).__name__

    @endpoint
    def kind_of_child(self):
        return this_proc().spawn("child", Probe).kind.call_one().get()


class StandIn(Probe):
    pass


class Gate(Actor):
    def __init__(self):
        self.opened = asyncio.Event()

    @endpoint
    async def wait(self):
        await self.opened.wait()

    @concurrent_endpoint
    async def wait_aside(self):
        await self.opened.wait()

    @endpoint
    async def open(self):
        self.opened.set()
