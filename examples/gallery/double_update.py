"""A step is retried when its worker dies, although the worker may already have sent its update.

With --fixed the parameter server ignores an update for a step that it has applied.
"""

import sys

from monarch.actor import Actor, SupervisionError, endpoint, local_host_mesh, proc_mesh, this_proc

STEPS = 5


class ParameterServer(Actor):
    def __init__(self, fixed: bool) -> None:
        self.fixed = fixed
        self.applied: set[int] = set()
        self.weight = 0

    @endpoint
    def update(self, step: int, gradient: int) -> None:
        if self.fixed and step in self.applied:
            return
        self.applied.add(step)
        self.weight += gradient

    @endpoint
    def read(self) -> int:
        return self.weight


class Worker(Actor):
    def __init__(self, server: ParameterServer) -> None:
        self.server = server

    @endpoint
    def train(self, step: int) -> None:
        self.server.update.call_one(step, gradient=1).get()


def main(fixed: bool) -> None:
    server = this_proc().spawn("server", ParameterServer, fixed)
    worker = proc_mesh(gpus=1).spawn("worker", Worker, server)
    spares = local_host_mesh(3)
    step = 0
    while step < STEPS:
        try:
            worker = worker.replace_failed(spares).get()
            worker.train.call_one(step).get()
            step += 1
        except SupervisionError:
            print(f"the worker died; retrying step {step}")
    weight = server.read.call_one().get()
    assert weight == STEPS, f"{STEPS} steps made {weight} updates"
    print("ok")


if __name__ == "__main__":
    main(fixed="--fixed" in sys.argv)
