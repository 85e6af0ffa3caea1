"""When a rank dies, each survivor resumes from its own state, as if all had failed in the same
step. But a collective can succeed on some ranks and fail on others.

With --fixed they all resume from one survivor's state.
"""

import contextlib
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from monarch.actor import Actor, SupervisionError, endpoint, proc_mesh
from monarch.spmd import setup_torch_elastic_env

STEPS, RANKS = 4, 3


class Trainer(Actor):
    @endpoint
    def train(self, step: int) -> int:
        """Returns the step that it reached."""
        with contextlib.suppress(RuntimeError):  # a peer is lost
            dist.init_process_group("gloo", timeout=timedelta(seconds=60))
            steps = [torch.tensor(0) for _ in range(RANKS)]
            dist.all_gather(steps, torch.tensor(step))
            assert min(steps) == max(steps), f"the ranks resume from different steps: {steps}"
            while step < STEPS:
                dist.all_reduce(torch.ones(1000))
                step += 1
        return step


def attempt(steps: list[int]) -> dict[int, int]:
    """Returns each survivor's step."""
    procs, reached = proc_mesh(hosts=RANKS, gpus=1, escalate=False), {}
    with contextlib.suppress(SupervisionError):
        setup_torch_elastic_env(procs)
        trainers = procs.spawn("trainers", Trainer)
        calls = [trainers.slice(hosts=r).train.call_one(steps[r]) for r in range(RANKS)]
        for rank, call in enumerate(calls):
            with contextlib.suppress(SupervisionError):
                reached[rank] = call.get()
    procs.stop().get()
    return reached


def main(fixed: bool) -> None:
    steps = [0] * RANKS
    while min(steps) < STEPS:
        reached = attempt(steps)
        newest = max(reached.values(), default=max(steps))
        steps = [newest if fixed else reached.get(rank, newest) for rank in range(RANKS)]
    print("ok")


if __name__ == "__main__":
    main(fixed="--fixed" in sys.argv)
