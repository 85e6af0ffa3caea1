"""Each rank holds half of a model, and skips its update if its own gradient is not finite. After a
NaN on one rank, the halves have taken different steps.

With --fixed all ranks skip a step if any has a bad gradient.
"""

import os
import sys

import torch
import torch.distributed as dist

from monarch.spmd import torchrun

STEPS = 4


def train(fixed: bool) -> None:
    dist.init_process_group("gloo")
    shard = torch.nn.Parameter(torch.ones(4))
    optimizer, updates = torch.optim.SGD([shard], lr=0.1), 0
    for _ in range(STEPS):
        optimizer.zero_grad()
        shard.square().sum().backward()
        is_finite = shard.grad.isfinite().all().int()
        if fixed:
            dist.all_reduce(is_finite, dist.ReduceOp.MIN)
        if is_finite:
            optimizer.step()
            updates += 1
    counts = [0] * dist.get_world_size()
    dist.all_gather_object(counts, updates)
    assert len(set(counts)) == 1, f"the shards have had {counts} updates"
    dist.destroy_process_group()


def main(fixed: bool) -> None:
    torchrun([__file__, *["--fixed"] * fixed], nproc_per_node=2)
    print("ok")


if __name__ == "__main__":
    if "RANK" in os.environ:
        train(fixed="--fixed" in sys.argv)
    else:
        main(fixed="--fixed" in sys.argv)
