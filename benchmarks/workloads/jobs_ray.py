"""The workloads of `jobs.py`, on Ray. Its arrays are read-only, and a state dict is put once."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Iterator
from typing import Any

import measure
import ray
import torch

AWAITS = 200


@dataclasses.dataclass
class Sample:
    step: int
    reward: float
    tokens: list[int]


@ray.remote(num_cpus=0)
class Trainer:
    def ready(self) -> int:
        return int(torch.ones(1).sum()) * os.getpid()

    def step_of(self, sample: Sample) -> int:
        return sample.step

    def load(self, state: dict[str, Any]) -> int:
        return measure.touch_pages(state)

    def echo(self, value: int) -> int:
        return value


@ray.remote(num_cpus=0)
class Peer:
    async def echo(self, value: int) -> int:
        return value

    async def ask(self, other: Any) -> int:
        return sum([await other.echo.remote(1) for _ in range(AWAITS)])


@contextlib.contextmanager
def spawned(count: int, cls: Any = Trainer) -> Iterator[list[Any]]:
    if not ray.is_initialized():
        ray.init(address="local", include_dashboard=False)
    actors = [cls.remote() for _ in range(count)]
    yield actors
    for actor in actors:
        ray.kill(actor)


def ready(trainers: list[Any]) -> Any:
    return ray.get([trainer.ready.remote() for trainer in trainers])


def torch_start_8() -> float:
    start = time.perf_counter()
    with spawned(8) as trainers:
        ready(trainers)
        return time.perf_counter() - start


def torch_start_8_again() -> float:
    with spawned(8) as first:
        ready(first)
        return torch_start_8()


def torch_memory_8() -> float:
    with spawned(8) as trainers:
        return measure.proportional_bytes(ready(trainers))


def async_await() -> float:
    with spawned(2, Peer) as [asker, other]:
        ask = lambda: measure.expect(ray.get(asker.ask.remote(other)), AWAITS)  # noqa: E731
        ask()
        return measure.median_s(ask) / AWAITS


def dataclass_trip() -> float:
    sample = Sample(7, 0.5, [1, 2, 3])
    with spawned(1) as [trainer]:
        measure.expect(ray.get(trainer.step_of.remote(sample)), 7)
        return measure.median_s(lambda: ray.get(trainer.step_of.remote(sample)))


def state_dict_8() -> float:
    state, pages = measure.state_dict(), [measure.PAYLOAD_BYTES // measure.PAGE_BYTES] * 8
    with spawned(8) as trainers:

        def send() -> None:
            stored = ray.put(state)
            measure.expect(ray.get([trainer.load.remote(stored) for trainer in trainers]), pages)

        ready(trainers)
        return measure.median_s(send, measure.PAYLOAD_WARM_UP_S)


def busy_round_trip() -> float:
    with spawned(1) as [trainer]:
        ready([trainer])
        with measure.cores_busy():
            return measure.mean_s(lambda: ray.get(trainer.echo.remote(1)))


def busy_work_kept() -> float:
    with spawned(1) as [trainer]:
        ready([trainer])
        return measure.work_kept(lambda: ray.get(trainer.echo.remote(1)))


if __name__ == "__main__":
    calls = [async_await, dataclass_trip, state_dict_8, busy_round_trip, busy_work_kept]
    measure.main(ray, [torch_start_8, torch_start_8_again, torch_memory_8, *calls])
