"""A new worker copies the saved weights to its GPU on a second stream, and trains without waiting.

With --fixed the default stream waits for that one. On real processes it needs a GPU.
"""

import sys

import torch

from monarch.actor import Actor, SupervisionError, endpoint, local_host_mesh, proc_mesh

STEPS = 5


class Worker(Actor):
    def __init__(self, fixed: bool) -> None:
        self.fixed = fixed
        self.weights = torch.zeros(4, device="cuda")
        self.steps = 0

    def restore(self, saved: torch.Tensor) -> None:
        copies = torch.cuda.Stream()
        copies.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(copies):
            self.weights.copy_(saved.pin_memory(), non_blocking=True)
        if self.fixed:
            torch.cuda.current_stream().wait_stream(copies)

    @endpoint
    def train(self, step: int, saved: torch.Tensor) -> torch.Tensor:
        if self.steps != step:
            self.restore(saved)
        self.weights = self.weights + 1
        self.steps = step + 1
        return self.weights.cpu()


def main(fixed: bool) -> None:
    worker = proc_mesh(gpus=1).spawn("worker", Worker, fixed)
    spares = local_host_mesh(3)
    step, saved = 0, torch.zeros(4)
    while step < STEPS:
        try:
            worker = worker.replace_failed(spares).get()
            saved = worker.train.call_one(step, saved).get()
            step += 1
        except SupervisionError:
            print(f"the worker died; retrying step {step}")
    assert saved.tolist() == [STEPS] * 4, saved
    print("ok")


if __name__ == "__main__":
    main(fixed="--fixed" in sys.argv)
