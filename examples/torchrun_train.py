"""A plain torchrun script with a checkpoint bug. It knows nothing of Monarch.

    torchrun --nproc-per-node 2 --max-restarts 1 examples/torchrun_train.py
    monarch explore --nproc-per-node 2 --max-restarts 1 --scratch out examples/torchrun_train.py

The checkpoint is written in place, so a crash during a save leaves a file that no restart can load.
With `--atomic` it is written under another name and then renamed, and the search finds nothing.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

STEPS = 6
CHECKPOINT_EVERY_STEPS = 2

parser = argparse.ArgumentParser()
parser.add_argument("--out", type=Path, default=Path("out"))
parser.add_argument("--atomic", action="store_true")
options = parser.parse_args()
options.out.mkdir(exist_ok=True)
checkpoint = options.out / "checkpoint.pt"

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.8)
done = 0
if checkpoint.exists():
    state = torch.load(checkpoint)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    done = state["step"]
ddp = DistributedDataParallel(model)

for step in range(done + 1, STEPS + 1):
    inputs = torch.randn(32, 8, generator=torch.Generator().manual_seed(1000 * step + rank))
    optimizer.zero_grad()
    nn.functional.mse_loss(ddp(inputs), inputs.sum(1, keepdim=True).sin()).backward()
    optimizer.step()
    if step % CHECKPOINT_EVERY_STEPS == 0:
        if rank == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            if options.atomic:
                torch.save(state, checkpoint.with_suffix(".partial"))
                checkpoint.with_suffix(".partial").replace(checkpoint)
            else:
                torch.save(state, checkpoint)
        dist.barrier()

if rank == 0:
    (options.out / "result.txt").write_text(f"{model(torch.ones(8)).item():.6f}\n")
dist.barrier()
dist.destroy_process_group()
