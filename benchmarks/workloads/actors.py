"""The actor workloads, for this checkout and for torchmonarch alike.

No numpy or torch at the top level: they would be counted in a proc's start time and memory.
"""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import measure

import monarch
from monarch.actor import Actor, endpoint, this_host


class Worker(Actor):
    def __init__(self) -> None:
        self.notes = 0

    @endpoint
    def echo(self, value: int) -> int:
        return value

    @endpoint
    def note(self, value: int) -> None:
        self.notes += value

    @endpoint
    def take_notes(self) -> int:
        notes, self.notes = self.notes, 0
        return notes

    @endpoint
    def sum_every(self, data: Any, stride: int) -> int:
        sample = data[::stride]
        return sum(sample) if isinstance(sample, bytes) else int(sample.sum())

    @endpoint
    def pid(self) -> int:
        return os.getpid()

    @endpoint
    def origin(self) -> str | None:
        return sys.modules["monarch"].__file__


@contextmanager
def spawned(count: int) -> Iterator[Any]:
    procs = this_host().spawn_procs(per_host={"gpus": count})
    workers = procs.spawn("workers", Worker)
    # No `finally`: a stop that hangs would bury the first error, and the harness cleans up.
    yield workers
    # The procs, like the driver, must have imported this contender's own `monarch`.
    measure.expect(set(workers.origin.call().get().values()), {monarch.__file__})
    procs.stop().get()


def round_trip(statistic: Any = measure.median_s) -> float:
    with spawned(1) as worker:
        measure.expect(worker.echo.call_one(1).get(), 1)
        return statistic(lambda: worker.echo.call_one(1).get())


def round_trip_p99() -> float:
    return round_trip(measure.p99_s)


def in_flight() -> float:
    values = list(range(measure.IN_FLIGHT))
    with spawned(1) as worker:

        def burst() -> None:
            futures = [worker.echo.call_one(value) for value in values]
            measure.expect([future.get() for future in futures], values)

        worker.echo.call_one(1).get()
        return measure.IN_FLIGHT / measure.median_s(burst)


def one_way() -> float:
    with spawned(1) as worker:

        def burst() -> None:
            for _ in range(measure.ONE_WAY_BATCH):
                worker.note.broadcast(1)
            # Delivery is ordered, so this stops the clock when all are handled, not just sent.
            measure.expect(worker.take_notes.call_one().get(), measure.ONE_WAY_BATCH)

        worker.echo.call_one(1).get()
        return measure.ONE_WAY_BATCH / measure.median_s(burst)


def call_8(statistic: Any = measure.median_s) -> float:
    with spawned(8) as workers:
        measure.expect(list(workers.echo.call(1).get().values()), [1] * 8)
        return statistic(lambda: workers.echo.call(1).get())


def call_8_p99() -> float:
    return call_8(measure.p99_s)


def start_8() -> float:
    """From an imported but unused runtime to the first `call` that all eight have answered."""
    start = time.perf_counter()
    with spawned(8) as workers:
        workers.echo.call(1).get()
        return time.perf_counter() - start


def idle_memory() -> float:
    with spawned(1) as worker:
        return measure.idle_resident_bytes(worker.pid.call_one().get())


def big_argument(payload: Any) -> float:
    with spawned(1) as worker:
        return measure.bytes_per_s(payload, lambda *args: worker.sum_every.call_one(*args).get())


def big_bytes() -> float:
    return big_argument(measure.bytes_payload())


def big_array() -> float:
    return big_argument(measure.array_payload())


def big_tensor() -> float:
    return big_argument(measure.tensor_payload())


if __name__ == "__main__":
    calls = [round_trip, round_trip_p99, in_flight, one_way, call_8, call_8_p99]
    measure.main(monarch, [*calls, start_8, idle_memory, big_bytes, big_array, big_tensor])
