"""A rank whose disk is full skips its shard and trains on. Rank 0 never hears of it, and calls that
checkpoint the latest.

With --fixed a checkpoint counts only if every rank says that it wrote its shard.
"""

import os
import sys
import tempfile
import uuid
from pathlib import Path

import torch
import torch.distributed as dist

from monarch.spmd import torchrun

STEPS = 3


def write_whole(path: Path, text: str) -> None:
    draft = path.with_name(f"{uuid.uuid4().hex}.draft")
    draft.write_text(text)
    draft.replace(path)


def train(folder: Path, fixed: bool) -> None:
    dist.init_process_group("gloo")
    rank, latest = dist.get_rank(), folder / "latest"
    for step in range(int(latest.read_text()) + 1 if latest.exists() else 1, STEPS + 1):
        written = torch.tensor(1)
        try:
            torch.save(torch.full((2000,), step), folder / f"{step}-{rank}.pt")
        except RuntimeError as error:
            print(f"cannot save step {step}: {error}")
            written.zero_()
        if fixed:
            dist.all_reduce(written, dist.ReduceOp.MIN)
        if rank == 0 and written:
            write_whole(latest, str(step))
        dist.barrier()
    if latest.exists():
        evaluated = torch.load(folder / f"{latest.read_text()}-{rank}.pt")
        assert evaluated[0] == int(latest.read_text())
    dist.destroy_process_group()


def main(fixed: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        torchrun([__file__, folder, *["--fixed"] * fixed], nnodes=2, max_restarts=3)
    print("ok")


if __name__ == "__main__":
    if "RANK" in os.environ:
        train(Path(sys.argv[1]), fixed="--fixed" in sys.argv)
    else:
        main(fixed="--fixed" in sys.argv)
