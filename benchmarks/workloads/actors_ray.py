"""The workloads of `actors.py`, on Ray. It has no one-way message: every call has a result."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import measure
import ray


# No CPU is reserved, so that eight actors fit on a machine with fewer cores.
@ray.remote(num_cpus=0)
class Worker:
    def echo(self, value: int) -> int:
        return value

    def sum_every(self, data: Any, stride: int) -> int:
        sample = data[::stride]
        return sum(sample) if isinstance(sample, bytes) else int(sample.sum())

    def pid(self) -> int:
        return os.getpid()


@contextmanager
def spawned(count: int) -> Iterator[list[Any]]:
    if not ray.is_initialized():
        # "local" never joins a cluster that happens to be running.
        ray.init(address="local", include_dashboard=False)
    workers = [Worker.remote() for _ in range(count)]
    yield workers
    for worker in workers:
        ray.kill(worker)


def call(workers: list[Any]) -> Any:
    return ray.get([worker.echo.remote(1) for worker in workers])


def round_trip(statistic: Any = measure.median_s) -> float:
    with spawned(1) as [worker]:
        measure.expect(ray.get(worker.echo.remote(1)), 1)
        return statistic(lambda: ray.get(worker.echo.remote(1)))


def round_trip_p99() -> float:
    return round_trip(measure.p99_s)


def in_flight() -> float:
    values = list(range(measure.IN_FLIGHT))
    with spawned(1) as [worker]:

        def burst() -> None:
            measure.expect(ray.get([worker.echo.remote(value) for value in values]), values)

        ray.get(worker.echo.remote(1))
        return measure.IN_FLIGHT / measure.median_s(burst)


def call_8(statistic: Any = measure.median_s) -> float:
    with spawned(8) as workers:
        measure.expect(call(workers), [1] * 8)
        return statistic(lambda: call(workers))


def call_8_p99() -> float:
    return call_8(measure.p99_s)


def start_8() -> float:
    """Includes `ray.init`, as the others' figures include starting their runtimes."""
    start = time.perf_counter()
    with spawned(8) as workers:
        call(workers)
        return time.perf_counter() - start


def idle_memory() -> float:
    with spawned(1) as [worker]:
        return measure.idle_resident_bytes(ray.get(worker.pid.remote()))


def big_argument(payload: Any, warm_up_s: float = measure.PAYLOAD_WARM_UP_S) -> float:
    with spawned(1) as [worker]:
        return measure.bytes_per_s(
            payload, lambda *args: ray.get(worker.sum_every.remote(*args)), warm_up_s
        )


def big_bytes() -> float:
    return big_argument(measure.bytes_payload())


def big_array() -> float:
    # For the first few seconds, many of these calls take ten times their steady time.
    return big_argument(measure.array_payload(), warm_up_s=3.0)


def big_tensor() -> float:
    return big_argument(measure.tensor_payload())


if __name__ == "__main__":
    calls = [round_trip, round_trip_p99, in_flight, call_8, call_8_p99]
    measure.main(ray, [*calls, start_8, idle_memory, big_bytes, big_array, big_tensor])
