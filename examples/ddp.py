"""A stock DistributedDataParallel trainer that restarts from its checkpoint after any failure.

    python examples/ddp.py                                  # NCCL with two GPUs, else gloo
    monarch explore --kinds crash,hang examples/ddp.py      # under faults, in the simulator
    monarch run --faults plan.json examples/ddp.py          # under faults, on real processes

It fails unless it ends with the loss that one undisturbed process would reach.
"""

import math
import os
import tempfile
import uuid
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from monarch.actor import Actor, ActorError, SupervisionError, endpoint, proc_mesh
from monarch.spmd import setup_torch_elastic_env

RANKS = 2
STEPS = 12
CHECKPOINT_EVERY_STEPS = 4
RESTARTS_MAX = 10
SILENCE_MAX = timedelta(seconds=60)  # a rank that keeps the others waiting longer has failed


def build(device: torch.device) -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1)).to(device)
    return model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.8)


def loss_on_batch(model: nn.Module, step: int, rank: int) -> torch.Tensor:
    inputs = torch.randn(32, 8, generator=torch.Generator().manual_seed(step * RANKS + rank))
    inputs = inputs.to(next(model.parameters()).device)
    return nn.functional.mse_loss(model(inputs), inputs[:, :3].sum(1, keepdim=True).sin())


class Trainer(Actor):
    @endpoint
    def resume(self, checkpoint: Path) -> int:
        """Returns how many steps have been done."""
        local_rank = int(os.environ["LOCAL_RANK"])
        on_gpu = torch.cuda.device_count() >= RANKS
        device = torch.device("cuda", local_rank) if on_gpu else torch.device("cpu")
        if on_gpu:
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if on_gpu else "gloo", timeout=SILENCE_MAX)
        self.model, self.optimizer = build(device)
        self.checkpoint, self.step = checkpoint, 0
        # One rank reads for all, so that they agree even if an old rank 0 is still writing.
        saved = [None]
        if dist.get_rank() == 0 and checkpoint.exists():
            saved = [torch.load(checkpoint, map_location="cpu")]
        dist.broadcast_object_list(saved)
        if state := saved[0]:
            self.model.load_state_dict(state["model"])
            self.optimizer.load_state_dict(state["optimizer"])
            self.step = state["step"]
        self.ddp = DistributedDataParallel(self.model, device_ids=[local_rank] if on_gpu else None)
        return self.step

    @endpoint
    def train(self, until_step: int) -> None:
        while self.step < until_step:
            self.optimizer.zero_grad()
            loss_on_batch(self.ddp, self.step, dist.get_rank()).backward()
            self.optimizer.step()
            self.step += 1
        if dist.get_rank() == 0:
            self._save()

    @endpoint
    def finish(self) -> float:
        with torch.no_grad():
            loss = loss_on_batch(self.model, STEPS, dist.get_rank())
        dist.all_reduce(loss)
        dist.destroy_process_group()
        return float(loss) / RANKS

    def _save(self) -> None:
        """Whenever this is cut short, the checkpoint is whole: the old one or the new."""
        state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        partial = self.checkpoint.with_suffix(f".{uuid.uuid4().hex}")
        with partial.open("wb") as file:
            torch.save({**state, "step": self.step}, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self.checkpoint)


def attempt(checkpoint: Path) -> float:
    """As under torchrun, each attempt has new processes and a new process group."""
    procs = proc_mesh(gpus=RANKS)
    try:
        setup_torch_elastic_env(procs)
        trainers = procs.spawn("trainers", Trainer)
        step = trainers.resume.call(checkpoint).get().values()[0]
        print(f"starting from step {step}")
        while step < STEPS:
            step = min(step + CHECKPOINT_EVERY_STEPS, STEPS)
            trainers.train.call(step).get()
        return trainers.finish.call().get().values()[0]
    finally:
        procs.stop().get()


def train(checkpoint: Path) -> float:
    for _ in range(RESTARTS_MAX):
        try:
            return attempt(checkpoint)
        except (ActorError, SupervisionError) as error:
            print(f"restarting: {str(error).splitlines()[0]}")
    return attempt(checkpoint)


def train_in_one_process() -> float:
    model, optimizer = build(torch.device("cpu"))

    def mean_loss(step: int) -> torch.Tensor:
        return torch.stack([loss_on_batch(model, step, rank) for rank in range(RANKS)]).mean()

    for step in range(STEPS):
        optimizer.zero_grad()
        mean_loss(step).backward()
        optimizer.step()
    return mean_loss(STEPS).item()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        loss = train(Path(folder, "checkpoint.pt"))
    print(f"final loss {loss!r}")
    expected = train_in_one_process()
    assert math.isclose(loss, expected, rel_tol=1e-4), f"one process reaches {expected!r}"


if __name__ == "__main__":
    main()
