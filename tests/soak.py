"""Wears a real job down, looking for a hang, an orphan or a leak. `make soak` runs it.

Each phase is measured twice: once after a warm-up that fills the runtime's bounded caches, and
once at its end. Growth in between, in any process that lives through the phase, is a leak.
It needs Linux, and about 10 GiB of memory for the default payload.
"""

import argparse
import faulthandler
import gc
import os
import random
import signal
import sys
import time
import zlib
from pathlib import Path
from typing import NamedTuple

from monarch.actor import Actor, SupervisionError, endpoint, shutdown_context, this_host
from monarch.backends.system.processes import adopt_orphans

MIB = 2**20
STEP_TIMEOUT_S = 60
PAYLOAD_TIMEOUT_S = 300
SETTLE_S = 10
CACHED_IDS = 1024  # a proc remembers this many ended actors, and as many ended procs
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


class Usage(NamedTuple):
    memory_kib: int
    descriptors: int
    threads: int

    @staticmethod
    def of(pid):
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        status = dict(line.split(":", 1) for line in lines)
        descriptors = len(os.listdir(f"/proc/{pid}/fd"))
        return Usage(int(status["VmRSS"].split()[0]), descriptors, int(status["Threads"]))


# What an allocator keeps for itself, and a connection or thread that is still closing.
GROWTH_ALLOWED = Usage(memory_kib=4096, descriptors=2, threads=1)


def require(condition, problem):
    if not condition:
        sys.exit(f"soak failed: {problem}")


def expect_progress(within_s=STEP_TIMEOUT_S):
    """Unless called again in time, prints every thread's stack and exits with code 1."""
    faulthandler.dump_traceback_later(within_s, exit=True)


def eventually(problems):
    """Waits for `problems()` to be empty, and gives what is left of them."""
    deadline_s = time.monotonic() + SETTLE_S
    while (found := problems()) and time.monotonic() < deadline_s:
        time.sleep(0.05)
    return found


def children(pid):
    found = set()
    for task in Path(f"/proc/{pid}/task").glob("*/children"):
        try:
            found.update(map(int, task.read_text().split()))
        except OSError:
            pass  # that thread has just ended
    return found


def descendants(pid):
    return {each for child in children(pid) for each in (child, *descendants(child))}


class Soak:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.leaks = []
        self.procs = this_host().spawn_procs()
        self.veteran = self.procs.spawn("veteran", Worker)
        worker, template = self.veteran.pids.call_one().get()
        [agent] = [pid for pid in children(os.getpid()) if template in children(pid)]
        self.pids = {
            "controller": os.getpid(),
            "template": template,
            "agent": agent,
            "worker": worker,
        }
        self.residents = descendants(os.getpid())

    def usage(self):
        self.veteran.collect.call_one().get()
        gc.collect()
        return {name: Usage.of(pid) for name, pid in self.pids.items()}

    def phase(self, name, step, count, warm_up):
        def repeat(times):
            for _ in range(times):
                expect_progress()
                step()

        def growth():
            return [
                f"{name}: the {process}'s {measure} grew from {old} to {new}"
                for process, usage in self.usage().items()
                for measure, old, new, allowed in zip(
                    Usage._fields, before[process], usage, GROWTH_ALLOWED, strict=True
                )
                if new - old > allowed
            ]

        if not count:
            return
        repeat(warm_up)
        before, started_s = self.usage(), time.monotonic()
        repeat(count)
        print(f"{name}: {time.monotonic() - started_s:.1f} s")
        self.leaks += eventually(growth)
        for process, after in self.usage().items():
            changes = zip(Usage._fields, before[process], after, strict=True)
            print(f"  {process:10}", *(f" {what} {old} -> {new}" for what, old, new in changes))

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
        orphans = descendants(os.getpid()) - self.residents
        require(not orphans, f"pids {sorted(orphans)} are left after {ending!r}")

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
        self.leaks += eventually(retained)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cycles", type=int, default=500, help="of spawn, call, kill or stop")
    parser.add_argument("--actors", type=int, default=5000, help="spawned on one long-lived proc")
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--payload-mib", type=int, default=2100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)

    adopt_orphans()  # so that an orphan is still a descendant, and is found
    expect_progress()
    soak = Soak(options.seed)
    actors, cycles, batches = options.actors, options.cycles, -(-options.calls // CALLS_IN_FLIGHT)
    soak.phase(f"{actors} actors", soak.actor_cycle, actors, warm_up=min(actors, CACHED_IDS))
    # A cycle ends at least three ids: two procs and their launch.
    soak.phase(f"{cycles} cycles", soak.proc_cycle, cycles, warm_up=min(cycles, CACHED_IDS // 3))
    soak.phase(f"{options.calls} calls", soak.batch_of_calls, batches, warm_up=min(batches, 20))
    if options.payload_mib:
        soak.large_payload(options.payload_mib)
    expect_progress()
    shutdown_context().get()
    orphans = descendants(os.getpid())
    require(not orphans, f"pids {sorted(orphans)} outlived shutdown_context()")
    require(not soak.leaks, "\n".join(["leaks", *soak.leaks]))
    print("soak passed")


if __name__ == "__main__":
    main()
