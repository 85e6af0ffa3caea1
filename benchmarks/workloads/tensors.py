"""The tensor engine's workloads, for this checkout and for torchmonarch alike."""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import measure
import torch

import monarch
from monarch.actor import this_host

OPS = 500
STEPS = 10
WIDTH, LAYERS, BATCH = 256, 4, 64


@functools.cache
def procs() -> Any:
    torch.set_num_threads(1)
    return this_host().spawn_procs(per_host={"gpus": 1}, bootstrap=_one_thread)


def _one_thread() -> None:
    torch.set_num_threads(1)


def read(tensor: Any) -> float:
    """Waits for the workers, so that the clock stops when the work is done and not just sent."""
    local = monarch.fetch_shard(tensor).result()
    with monarch.no_mesh.activate():
        return float(local.flatten()[0])


def tensor_op() -> float:
    def burst() -> None:
        x = torch.zeros(16, 16)
        for _ in range(OPS):
            x = x + 1
        measure.expect(read(x), OPS)

    with procs().activate():
        return measure.median_s(burst) / OPS


def _sgd() -> Callable[[], Any]:
    layers = [m for _ in range(LAYERS) for m in (torch.nn.Linear(WIDTH, WIDTH), torch.nn.ReLU())]
    model = torch.nn.Sequential(*layers[:-1])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    x, y = torch.randn(BATCH, WIDTH), torch.randn(BATCH, WIDTH)

    def step() -> Any:
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def _step_s(step: Callable[[], Any], value: Callable[[Any], float]) -> float:
    losses = []

    def burst() -> None:
        losses.append(value([step() for _ in range(STEPS)][-1]))

    seconds = measure.median_s(burst) / STEPS
    measure.expect(losses[-1] < losses[0], True)
    return seconds


def _remote_step_s(wrap: Callable[[Any], Any] = lambda step: step) -> float:
    with procs().activate():
        return _step_s(wrap(_sgd()), read)


def sgd_step() -> float:
    return _remote_step_s()


def sgd_against_eager(wrap: Callable[[Any], Any] = lambda step: step) -> float:
    return statistics.median(_remote_step_s(wrap) / _step_s(_sgd(), float) for _ in range(3))


def replay_against_eager() -> float:
    return sgd_against_eager(monarch.compile)


if __name__ == "__main__":
    measure.main(monarch, [tensor_op, sgd_step, sgd_against_eager, replay_against_eager])
    procs().stop().get()
