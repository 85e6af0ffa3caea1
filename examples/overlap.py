"""Reduces each gradient on a second stream while the backward pass goes on.

    python examples/overlap.py [FOLDER]

It estimates one data-parallel step on 2 x 8 H100s, with and without `grad_generator`, and writes
the two timelines, which ui.perfetto.dev opens. It needs no GPU.
"""

import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor, nn

import monarch
from monarch.gradient import grad_generator, gradient_execution_order

COMMUNICATION = monarch.Stream("communication")
Backward = Callable[[Tensor, list[Tensor]], Iterable[Tensor]]


def average_gradients(loss: Tensor, parameters: list[Tensor], backward: Backward) -> None:
    """Sets each parameter's `.grad` to its average over the mesh."""
    parameters = [parameters[i] for i in gradient_execution_order(loss, parameters)]
    borrows = []
    for parameter, gradient in zip(parameters, backward(loss, parameters), strict=True):
        parameter.grad = gradient
        lent, borrow = COMMUNICATION.borrow(gradient, mutable=True)
        with COMMUNICATION.activate():
            lent.reduce_(lent.mesh.names, "avg")
        borrows.append(borrow)
    for borrow in borrows:
        borrow.drop()  # only here does the main stream wait


def estimate(backward: Backward, trace: Path, gpus: int, layers: int) -> float:
    with monarch.Simulator(
        2, gpus, device="H100", trace_path=trace, group_workers=True
    ) as simulator:
        with simulator.mesh.activate():
            options = {"device": "cuda", "dtype": torch.bfloat16}
            model = nn.Sequential(*(nn.Linear(4096, 4096, False, **options) for _ in range(layers)))
            x = torch.empty(16384, 4096, **options)
            simulator.step()  # building the model is no part of the estimate
            with monarch.set_meta("forward"):
                loss = model(x).mean()
            with monarch.set_meta("backward"):
                average_gradients(loss, list(model.parameters()), backward)
        return simulator.step().seconds


def main(folder: Path, gpus: int = 8, layers: int = 12) -> None:
    for name, backward in (("plain", torch.autograd.grad), ("generator", grad_generator)):
        seconds = estimate(backward, folder / name / "trace.json", gpus, layers)
        print(f"{name:9}  {seconds * 1e3:5.1f} ms  {folder / name / 'trace_1.json'}")


if __name__ == "__main__":
    main(Path((*sys.argv, "overlap")[1]))
