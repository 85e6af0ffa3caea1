"""Supervises 2,048 hosts through 54 days and 419 failures, as the training of Llama 3 had.

`Host` and `Supervisor` are ordinary actor code, which knows nothing of the simulator. A failure
stops the job, which loses its work since the last checkpoint. `replace_failed` then restarts a
crashed proc, or moves a lost host's rank to a spare. Only those ranks are touched, and the steps
themselves are a wait. The share of useful time is compared with Daly's model, as in daly.py:

    python examples/llama3_failures.py
"""

import argparse
import asyncio
import math
import random
import socket
import time
from typing import NamedTuple

from monarch.actor import (
    Actor,
    HostMesh,
    MeshFailure,
    SupervisionError,
    current_rank,
    endpoint,
    local_host_mesh,
    this_proc,
)
from monarch.sim import Crash, HostLoss, Simulation

MINUTE_S = 60
DAY_S = 86400
INTERVAL_S = 15 * MINUTE_S  # of work between checkpoints
CHECKPOINT_S = 40
RESTORE_S = 8 * MINUTE_S
HOST_LOSS_SHARE = 0.78  # of the failures. The rest only crash a proc.


class Host(Actor):
    """Runs one host's share of the job."""

    is_ready = False

    @endpoint
    def restore(self, checkpoint: int) -> None:
        if checkpoint:
            time.sleep(RESTORE_S)
        self.is_ready = True

    @endpoint
    def report(self) -> tuple[int, str, bool]:
        return current_rank().rank, socket.gethostname(), self.is_ready


class Outcome(NamedTuple):
    failures: int
    moved: int  # ranks that end on another host than they began on
    useful_s: float


class Supervisor(Actor):
    def __init__(self, hosts: HostMesh, spares: HostMesh) -> None:
        self.spares = spares
        self.mesh = hosts.spawn_procs(name="job").spawn("hosts", Host)
        self.checkpoints = 0
        self.failures = 0
        self.unready: set[int] = set()  # ranks
        self.alarm = asyncio.Event()

    def __supervise__(self, failure: MeshFailure) -> bool:
        self.failures += 1
        self.unready.update(failure.crashed_ranks)
        self.alarm.set()
        return True

    @endpoint
    async def run(self, seconds: float) -> Outcome:
        end_s = time.monotonic() + seconds
        await self.mesh.restore.call(self.checkpoints)
        before = await self.roll_call()
        while time.monotonic() < end_s:
            try:
                await asyncio.wait_for(self.alarm.wait(), INTERVAL_S + CHECKPOINT_S)
            except TimeoutError:
                self.checkpoints += 1
            else:
                await self.recover()
        moved = sum(old != new for old, new in zip(before, await self.roll_call(), strict=True))
        return Outcome(self.failures, moved, self.checkpoints * INTERVAL_S)

    async def recover(self) -> None:
        """More can fail meanwhile, replacements included."""
        while self.alarm.is_set():
            self.alarm.clear()
            ranks, self.unready = sorted(self.unready), set()
            try:
                self.mesh = await self.mesh.replace_failed(spares=self.spares)
                fresh = [self.mesh.slice(hosts=rank) for rank in ranks]
                await asyncio.gather(*(it.restore.call_one(self.checkpoints) for it in fresh))
            except SupervisionError:
                self.unready.update(ranks)
                self.alarm.set()

    async def roll_call(self) -> list[str]:
        """Returns each rank's host, and requires that all are ready and none shares one."""
        ranks, names, are_ready = zip(*(await self.mesh.report.call()).values(), strict=True)
        assert list(ranks) == list(range(len(set(names)))) and all(are_ready)
        return list(names)


def supervise(hosts: int, spares: int, seconds: float) -> Outcome:
    machines = local_host_mesh(hosts), local_host_mesh(spares)
    return this_proc().spawn("supervisor", Supervisor, *machines).run.call_one(seconds).get()


def model_share(mtbf_s: float) -> float:
    """By Daly's model."""
    each_s = (
        mtbf_s * math.exp(RESTORE_S / mtbf_s) * math.expm1((INTERVAL_S + CHECKPOINT_S) / mtbf_s)
    )
    return INTERVAL_S / each_s


def simulate(hosts: int, days: float, failures: int, seed: int = 0) -> Outcome:
    draw, seconds = random.Random(seed), days * DAY_S
    kinds = [HostLoss if draw.random() < HOST_LOSS_SHARE else Crash for _ in range(failures)]
    times_s = sorted(draw.uniform(MINUTE_S, seconds - INTERVAL_S) for _ in kinds)
    faults = [
        kind({"hosts": draw.randrange(hosts)}, at=at, mesh="job")
        for kind, at in zip(kinds, times_s, strict=True)
    ]
    spares = kinds.count(HostLoss) + 1
    return Simulation(seed, faults=faults).run(supervise, hosts, spares, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description="Supervises a large job through many failures.")
    parser.add_argument("--hosts", type=int, default=2048)
    parser.add_argument("--days", type=float, default=54)
    parser.add_argument("--failures", type=int, default=419)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if min(options.hosts, options.days, options.failures) < 1:
        parser.error("--hosts, --days and --failures must be at least 1")
    found, seconds = simulate(**vars(options)), options.days * DAY_S
    print(f"{options.hosts:,} hosts, {options.days:g} days, {found.failures} failures")
    print(f"{found.moved} ranks ended on a spare")
    print(
        f"{found.useful_s / seconds:.1%} of the time was useful;"
        f" Daly's model gives {model_share(seconds / options.failures):.1%}"
    )
    print(f"The simulation took {time.process_time():.0f} s of CPU")


if __name__ == "__main__":
    main()
