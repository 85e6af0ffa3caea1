"""A store of weights for the ranks of a torchrun job, through which a state dict moves by RDMA.

    torchrun --standalone --nproc-per-node 2 weight_store.py
    monarch sim --nnodes 2 --nproc-per-node 2 weight_store.py

Rank 0 starts a shelf on each machine, and sends their handle to every rank. Each rank trains one
expert of a model and puts it on its machine's shelf. Then each loads all of them.
"""

import os

import torch
import torch.distributed as dist
from torch import nn

from monarch.actor import Actor, endpoint
from monarch.job.spmd import StoreJob
from monarch.rdma import TensorBuffer

WIDTH = 64


class Shelf(Actor):
    """It keeps its own copy of what it is given, so the giver can go on training, or die."""

    def __init__(self) -> None:
        self.weights: dict[str, TensorBuffer] = {}

    @endpoint
    async def put(self, name: str, weights: TensorBuffer) -> None:
        self.weights[name] = TensorBuffer(await weights.read())

    @endpoint
    async def contents(self) -> dict[str, TensorBuffer]:
        return self.weights


class WeightStore:
    """Only handles pass through calls. The tensors' bytes go by RDMA."""

    def __init__(self, shelves: Shelf) -> None:
        self.shelves = shelves

    def put(self, name: str, module: nn.Module) -> None:
        lent = TensorBuffer(module.state_dict())
        nearest = self.shelves.slice(hosts=int(os.environ["GROUP_RANK"]))
        nearest.put.call_one(name, lent).get()
        lent.drop().get()

    def load(self, modules: dict[str, nn.Module]) -> int:
        """Fills the modules in place, and returns the number of bytes that moved."""
        found = {}
        for contents in self.shelves.contents.call().get().values():
            found |= contents
        for read in [found[name].read_into(it.state_dict()) for name, it in modules.items()]:
            read.get()
        return sum(found[name].size() for name in modules)


def train(expert: nn.Module, factor: int) -> None:
    """Teaches it to multiply by `factor`."""
    for _ in range(100):
        inputs = torch.randn(4 * WIDTH, WIDTH)
        (expert(inputs) - factor * inputs).square().sum(dim=1).mean().backward()
        with torch.no_grad():
            for parameter in expert.parameters():
                parameter -= 0.1 * parameter.grad
        expert.zero_grad()


def main() -> None:
    store, rank, size = next(dist.rendezvous("env://"))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)

    job = StoreJob.from_store(store, name="machines", transport="tcp")
    handle = [job and job.state().machines.spawn_procs().spawn("shelves", Shelf)]
    dist.broadcast_object_list(handle)
    weights = WeightStore(handle[0])

    experts = {f"expert{number}": nn.Linear(WIDTH, WIDTH) for number in range(size)}
    train(experts[f"expert{rank}"], factor=rank + 1)
    weights.put(f"expert{rank}", experts[f"expert{rank}"])
    dist.barrier()
    moved = weights.load(experts)
    factors = [round(it(torch.ones(WIDTH)).mean().item(), 2) for it in experts.values()]
    print(f"rank {rank} loaded {moved} bytes; its experts multiply by {factors}\n", end="")

    dist.barrier()  # until every rank has finished with the shelves
    if job is not None:
        job.kill()
    dist.barrier()  # a machine's worker ends with its first rank
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
