"""What a training or RL job does, for this checkout and for torchmonarch alike."""

import contextlib
import dataclasses
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import measure
import torch

import monarch
from monarch.actor import Actor, endpoint, this_host

AWAITS = 200


@dataclasses.dataclass
class Sample:
    step: int
    reward: float
    tokens: list[int]


class Trainer(Actor):
    @endpoint
    def ready(self) -> int:
        return int(torch.ones(1).sum()) * os.getpid()

    @endpoint
    def step_of(self, sample: Sample) -> int:
        return sample.step

    @endpoint
    def load(self, state: dict[str, Any]) -> int:
        return measure.touch_pages(state)

    @endpoint
    def echo(self, value: int) -> int:
        return value


class Peer(Actor):
    @endpoint
    async def echo(self, value: int) -> int:
        return value

    @endpoint
    async def ask(self, other: Any) -> int:
        return sum([await other.echo.call_one(1) for _ in range(AWAITS)])


@contextlib.contextmanager
def spawned(count: int, cls: type = Trainer) -> Iterator[Any]:
    procs = this_host().spawn_procs(per_host={"gpus": count})
    yield procs.spawn("actors", cls)
    procs.stop().get()


def torch_start_8() -> float:
    start = time.perf_counter()
    with spawned(8) as trainers:
        trainers.ready.call().get()
        return time.perf_counter() - start


def torch_start_8_again() -> float:
    with spawned(8) as first:
        first.ready.call().get()
        return torch_start_8()


def torch_memory_8() -> float:
    with spawned(8) as trainers:
        pids = list(trainers.ready.call().get().values())
        return measure.proportional_bytes(pids)


def async_await() -> float:
    with spawned(2, Peer) as peers:
        asker, other = peers.slice(gpus=0), peers.slice(gpus=1)
        ask = lambda: measure.expect(asker.ask.call_one(other).get(), AWAITS)  # noqa: E731
        ask()
        return measure.median_s(ask) / AWAITS


def dataclass_trip() -> float:
    sample = Sample(7, 0.5, [1, 2, 3])
    with spawned(1) as trainer:
        measure.expect(trainer.step_of.call_one(sample).get(), 7)
        return measure.median_s(lambda: trainer.step_of.call_one(sample).get())


def state_dict_8() -> float:
    state, pages = measure.state_dict(), [measure.PAYLOAD_BYTES // measure.PAGE_BYTES] * 8
    with spawned(8) as trainers:
        trainers.ready.call().get()
        return measure.median_s(
            lambda: measure.expect(list(trainers.load.call(state).get().values()), pages),
            measure.PAYLOAD_WARM_UP_S,
        )


def busy_round_trip() -> float:
    with spawned(1) as trainer:
        trainer.ready.call_one().get()
        with measure.cores_busy():
            return measure.mean_s(lambda: trainer.echo.call_one(1).get())


def busy_work_kept() -> float:
    with spawned(1) as trainer:
        trainer.ready.call_one().get()
        return measure.work_kept(lambda: trainer.echo.call_one(1).get())


def recovery_share() -> float:
    """From the kill of one of eight to its replacement's first reply, over one import of torch."""
    code = "import time; s = time.perf_counter(); import torch; print(time.perf_counter() - s)"
    import_s = float(subprocess.check_output([sys.executable, "-c", code]))
    procs = this_host().spawn_procs(per_host={"gpus": 8}, escalate=False)
    meshes = [procs.spawn("actors", Trainer)]

    def recover() -> None:
        victim = meshes[0].slice(gpus=3)
        os.kill(victim.ready.call_one().get(), signal.SIGKILL)
        measure.expect(victim.ready.call_one().exception() is None, False)
        meshes[0] = meshes[0].replace_failed().get()
        meshes[0].slice(gpus=3).ready.call_one().get()

    meshes[0].ready.call().get()
    seconds = measure.median_s(recover)
    procs.stop().get()
    return seconds / import_s


if __name__ == "__main__":
    starts = [torch_start_8, torch_start_8_again, torch_memory_8, recovery_share]
    calls = [async_await, dataclass_trip, state_dict_8, busy_round_trip, busy_work_kept]
    measure.main(monarch, [*starts, *calls])
