"""The phases that each repeat one thing, beside a proc that lives through them all."""

import gc
import os
import random
import signal
import time
import zlib

from monarch.actor import Actor, SupervisionError, endpoint, this_host
from soak import processes
from soak.measure import CACHED_IDS, Usage, eventually, everyone, require, require_no_orphans
from soak.watchdog import expect_progress

MIB = 2**20
PAYLOAD_TIMEOUT_S = 300
CALLS_IN_FLIGHT = 500
ENDINGS = ("stop", "stop actors first", "kill", "exit", "raise", "kill and replace")


class Worker(Actor):
    @endpoint
    def echo(self, value):
        return value

    @endpoint
    def pids(self):
        return os.getpid(), os.getppid()

    @endpoint
    def collect(self):
        gc.collect()

    @endpoint
    def ask(self, peers):
        return peers.echo.call("hello").get().values()

    @endpoint
    def exit(self):
        os._exit(3)

    @endpoint
    def boom(self):
        raise ValueError("boom")


class Wear:
    def __init__(self, seed, growth):
        self.random = random.Random(seed)
        self.growth = growth
        self.procs = this_host().spawn_procs()
        self.veteran = self.procs.spawn("veteran", Worker)
        worker, template = self.veteran.pids.call_one().get()
        self.pids = {
            "controller": os.getpid(),
            "template": template,
            "agent": processes.parent(template),
            "worker": worker,
        }
        self.residents = everyone()

    def run(self, actors, cycles, calls, payload_mib):
        batches = -(-calls // CALLS_IN_FLIGHT)
        self.phase(f"{actors} actors", self.actor_cycle, actors, min(actors, CACHED_IDS))
        # A cycle ends at least three ids: two procs and their launch.
        self.phase(f"{cycles} cycles", self.proc_cycle, cycles, min(cycles, CACHED_IDS // 3))
        self.phase(f"{calls} calls", self.batch_of_calls, batches, min(batches, 20))
        if payload_mib:
            self.large_payload(payload_mib)

    def usage(self):
        self.veteran.collect.call_one().get()
        gc.collect()
        return {name: Usage.of(pid) for name, pid in self.pids.items()}

    def phase(self, name, step, count, warm_up):
        def repeat(times):
            for _ in range(times):
                expect_progress()
                step()

        if not count:
            return
        repeat(warm_up)
        before, started_s = self.usage(), time.monotonic()
        repeat(count)
        print(f"{name}: {time.monotonic() - started_s:.1f} s")
        self.growth.compare(name, before, self.usage)

    def actor_cycle(self):
        actor = self.procs.spawn("brief", Worker)
        require(actor.echo.call_one(1).get() == 1, "a wrong reply")
        actor.stop().get()

    def proc_cycle(self):
        ending = self.random.choice(ENDINGS)
        procs = this_host().spawn_procs({"gpus": 2}, escalate=False)
        workers = procs.spawn("workers", Worker)
        victim = workers.slice(gpus=self.random.randrange(2))
        pid, _ = victim.pids.call_one().get()
        require(self.veteran.ask.call_one(workers).get() == ["hello"] * 2, "a wrong reply")
        in_flight = [workers.echo.call(number) for number in range(10)]
        if ending == "stop actors first":
            workers.stop().get()
        elif ending == "exit":
            victim.exit.broadcast()
        elif ending == "raise":
            victim.boom.broadcast()
        elif ending.startswith("kill"):
            os.kill(pid, signal.SIGKILL)
        if ending != "stop":
            while (error := victim.echo.call_one(0).exception()) is None:
                pass  # a signal takes a moment to land
            require(isinstance(error, SupervisionError), f"after {ending!r}: {error!r}")
        if ending == "kill and replace":
            replies = workers.replace_failed().get().echo.call(1).get().values()
            require(replies == [1, 1], "a wrong reply")
        procs.stop().get()
        for call in in_flight:
            error = call.exception()
            require(isinstance(error, SupervisionError | None), f"after {ending!r}: {error!r}")
        require_no_orphans(self.residents, repr(ending), patience_s=0)

    def batch_of_calls(self):
        calls = [self.veteran.echo.call_one(number) for number in range(CALLS_IN_FLIGHT)]
        require([call.get() for call in calls] == list(range(CALLS_IN_FLIGHT)), "a wrong reply")

    def echo(self, size_mib):
        expect_progress(PAYLOAD_TIMEOUT_S)
        # A period of odd length, so that chunks out of place change the checksum.
        payload = self.random.randbytes(MIB + 1) * size_mib
        expected = (len(payload), zlib.crc32(payload))
        call = self.veteran.echo.call_one(payload)
        del payload
        reply = call.get()
        require((len(reply), zlib.crc32(reply)) == expected, "the payload came back changed")

    def large_payload(self, size_mib):
        def retained():
            return [
                f"payload: the {process} keeps {kept_kib} KiB"
                for process, usage in self.usage().items()
                if (kept_kib := usage.memory_kib - before[process].memory_kib) > allowed_kib
            ]

        allowed_kib = max(size_mib / 10, 64) * 1024
        before, started_s = self.usage(), time.monotonic()
        self.echo(size_mib)
        print(f"echo of {size_mib} MiB: {time.monotonic() - started_s:.1f} s")
        self.growth.leaks += eventually(retained)
