"""Rank 0 calls a checkpoint complete after a broadcast, as if that had waited for every rank.

With --fixed the ranks meet in a barrier first.
"""

import os
import sys
import tempfile
import time
import uuid
from pathlib import Path

import torch
import torch.distributed as dist

from monarch.spmd import torchrun

STEPS, RANKS = 3, 4


def write_whole(path: Path, text: str) -> None:
    draft = path.with_name(f"{uuid.uuid4().hex}.draft")
    draft.write_text(text)
    draft.replace(path)


def train(folder: Path, fixed: bool) -> None:
    dist.init_process_group("gloo")
    rank, latest = dist.get_rank(), folder / "latest"
    saved = int(latest.read_text()) if latest.exists() else 0
    if saved:
        assert (folder / f"{saved}-{rank}.shard").exists(), "the checkpoint lacks a shard"
    for step in range(saved + 1, STEPS + 1):
        dist.all_reduce(torch.ones(1))
        time.sleep(0.2 * (rank == RANKS - 1))  # the last stage has the largest shard
        write_whole(folder / f"{step}-{rank}.shard", "weights")
        if fixed:
            dist.barrier()
        dist.broadcast(learning_rate := torch.tensor(1 / step), src=0)
        if rank == 0:
            print(f"saved step {step}; the learning rate is {learning_rate:.2f}")
            write_whole(latest, str(step))
    dist.destroy_process_group()


def main(fixed: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        torchrun([__file__, folder, *["--fixed"] * fixed], nproc_per_node=RANKS, max_restarts=3)
    print("ok")


if __name__ == "__main__":
    if "RANK" in os.environ:
        train(Path(sys.argv[1]), fixed="--fixed" in sys.argv)
    else:
        main(fixed="--fixed" in sys.argv)
