"""Whether time and memory grow faster than the work, from the usual size to ten times that.

Each workload makes a function that does so many units of work. Memory is the peak, over the
controller and its proc, above what they held before; the usual size counts as at least 4 MB.
"""

import asyncio
import gc
import os
import re
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import measure
from actors import Worker

import monarch
from monarch import config
from monarch.actor import Channel, proc_mesh, this_host
from monarch.sim import Simulation

Work = tuple[Callable[[int], object], int, list[int]]  # with the usual size and the procs' pids

_MEMORY_FLOOR_BYTES = 4e6


def _one_proc() -> tuple[Any, Any, list[int]]:
    procs = this_host().spawn_procs({"gpus": 1})
    worker = procs.spawn("worker", Worker)
    return procs, worker, [worker.pid.call_one().get()]


def calls() -> Work:
    _, worker, pids = _one_proc()
    return lambda n: [f.get() for f in [worker.echo.call_one(i) for i in range(n)]], 1_000, pids


def actors() -> Work:
    procs, _, pids = _one_proc()

    def work(count: int) -> None:
        meshes = [procs.spawn("more", Worker) for _ in range(count)]
        for futures in ([m.echo.call_one(1) for m in meshes], meshes):
            for it in futures:
                it.get()
        for stopping in [mesh.stop() for mesh in meshes]:
            stopping.get()

    return work, 50, pids


def payload() -> Work:
    _, worker, pids = _one_proc()
    data = {size: b"\1" * size for size in (measure.PAYLOAD_BYTES, 10 * measure.PAYLOAD_BYTES)}
    return lambda n: worker.sum_every.call_one(data[n], 4096).get(), measure.PAYLOAD_BYTES, pids


def ops() -> Work:
    import torch

    procs, _, pids = _one_proc()

    def work(count: int) -> None:
        with procs.activate():
            x = torch.zeros(16, 16)
            for _ in range(count):
                x = x + 1
            measure.expect(monarch.inspect(x[0, 0]).item(), count)

    return work, 10_000, pids


def virtual() -> Work:
    def work(seconds: int) -> None:
        with Simulation(carrier="greenlet") as sim:
            worker = proc_mesh(gpus=1).spawn("worker", Worker)
            for _ in range(seconds):
                worker.echo.call_one(1).get()
                sim.sleep(1)

    return work, 3_600, []


def meshes() -> Work:
    def work(count: int) -> None:
        with Simulation(carrier="greenlet"):
            meshes = [this_host().spawn_procs() for _ in range(count)]
            for worker in [procs.spawn("worker", Worker) for procs in meshes]:
                worker.initialized.get()
            for stopping in [procs.stop() for procs in meshes]:
                stopping.get()

    return work, 100, []


def failures() -> Work:
    def work(count: int) -> None:
        with Simulation(carrier="greenlet", call_time=3600) as sim:
            procs = proc_mesh(gpus=count)
            workers = procs.spawn("workers", Worker)
            calls = [workers.slice(gpus=rank).echo.call_one(1) for rank in range(count)]
            sim.sleep(1)
            sim.kill(procs)
            measure.expect(sum(call.exception() is not None for call in calls), count)

    return work, 200, []


def waiters() -> Work:
    port, receiver = Channel[int].open()

    async def work(count: int) -> None:
        waiting = [asyncio.ensure_future(receiver.recv()) for _ in range(count)]
        await asyncio.sleep(0)
        for number, waiter in enumerate(waiting):
            port.send(number)
            measure.expect(await waiter, number)

    return lambda count: asyncio.run(work(count)), 500, []


def duration() -> Work:
    return lambda count: config.configure(stop_timeout="1s" * count), 10_000, []


def _resident_bytes(pids: list[int], field: str) -> int:
    statuses = [Path(f"/proc/{pid}/status").read_text() for pid in pids]
    return sum(int(re.findall(rf"{field}:\s+(\d+)", status)[0]) * 1024 for status in statuses)


def _seconds(work: Callable[[int], object], size: int) -> float:
    start_s = measure.now_s()
    work(size)
    return measure.now_s() - start_s


def _time_growth(make: Callable[[], Work]) -> float:
    work, size, _ = make()
    work(10 * size)  # a virtual machine's first touch of a page costs many times a later one
    return statistics.median(
        _seconds(work, 10 * size) / sum(_seconds(work, size) for _ in range(10)) for _ in range(3)
    )


def _memory_growth(make: Callable[[], Work]) -> float:
    work, size, pids = make()
    pids = [os.getpid(), *pids]
    if make is ops:
        work(1)  # the proc imports torch
    gc.collect()
    before = _resident_bytes(pids, "VmRSS")
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # forgets the peak so far
    peaks = []
    for units in (size, 10 * size):
        work(units)
        peaks.append(_resident_bytes(pids, "VmHWM") - before)
    return peaks[1] / (10 * max(peaks[0], _MEMORY_FLOOR_BYTES))


def _named(name: str, growth: Callable[[Any], float], make: Any) -> Callable[[], float]:
    def workload() -> float:
        return growth(make)

    workload.__name__ = name
    return workload


if __name__ == "__main__":
    measure.main(
        monarch,
        [
            _named(f"{make.__name__}_{what}", growth, make)
            for make in (calls, actors, payload, ops, virtual, meshes, failures, waiters, duration)
            for what, growth in (("time", _time_growth), ("memory", _memory_growth))
        ],
    )
