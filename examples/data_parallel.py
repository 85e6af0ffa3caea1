"""Data-parallel training that survives the death of any worker, on any backend.

Each trainer holds a replica of the model. At every step the controller collects their gradients,
averages them and sends the average back. When a trainer dies, the controller replaces it and
rolls all of them back to the last checkpoint.

A run that recovered is equal, bit for bit, to one that never failed, because a batch depends only
on its step and rank, gradients are summed in rank order, and a checkpoint holds all other state.

Only the controller touches the disk, so the workers need not share a file system with it.
"""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from byte_lm import ByteLM, sample_windows
from torch import Tensor

from monarch.actor import Actor, HostMesh, ProcMesh, SupervisionError, current_rank, endpoint

State = dict[str, Any]


@dataclass(frozen=True)
class Config:
    steps: int = 120
    checkpoint_every_steps: int = 25
    restarts_max: int = 3
    width: int = 64
    windows_per_batch: int = 16  # for each trainer
    windows_to_evaluate: int = 128  # for each trainer
    learning_rate: float = 1e-2
    seed: int = 0


@dataclass(frozen=True)
class Restart:
    error: SupervisionError
    steps_done: int
    resumed_from: int


@dataclass(frozen=True)
class Result:
    losses: list[float]  # of each step's batch
    final_loss: float  # of the trained model, on a larger sample of the text
    restarts: list[Restart]


class Trainer(Actor):
    def __init__(self, text: bytes, config: Config) -> None:
        torch.set_num_threads(1)  # sums round differently when split among other thread counts
        self.text = text
        self.config = config
        self.rank = current_rank().rank
        self.model, self.optimizer = _build(config)

    @endpoint
    def restore(self, state: State) -> None:
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])

    @endpoint
    def snapshot(self) -> State:
        return _state_of(self.model, self.optimizer)

    @endpoint
    def compute_gradient(self, step: int) -> tuple[float, Tensor]:
        """The loss on this rank's batch, and the gradients of all parameters end to end."""
        loss = self._loss(self.config.windows_per_batch, f"step {step}")
        gradients = torch.autograd.grad(loss, list(self.model.parameters()))
        return loss.item(), torch.cat([gradient.flatten() for gradient in gradients])

    @endpoint
    def apply_gradient(self, gradient: Tensor) -> None:
        parameters = list(self.model.parameters())
        parts = gradient.split([parameter.numel() for parameter in parameters])
        for parameter, part in zip(parameters, parts, strict=True):
            parameter.grad = part.view_as(parameter)
        self.optimizer.step()

    @endpoint
    def evaluate(self) -> float:
        with torch.no_grad():
            return self._loss(self.config.windows_to_evaluate, "evaluation").item()

    def _loss(self, windows: int, batch_name: str) -> Tensor:
        seed = f"{self.config.seed}, rank {self.rank}, {batch_name}"
        return self.model(sample_windows(self.text, windows, seed))


def train(
    procs: ProcMesh,
    text: bytes,
    checkpoint_path: Path,
    config: Config,
    on_step: Callable[[int, float], None] = lambda steps_done, loss: None,
    on_restart: Callable[[Restart], None] = lambda restart: None,
    spares: HostMesh | None = None,
) -> Result:
    """Trains one replica on each proc, continuing from `checkpoint_path` if it exists.

    Raises the SupervisionError that comes after `config.restarts_max` restarts. Failures are
    handled here, so `procs` must not escalate them: pass `escalate=False` to `spawn_procs`.
    The trainers of a host that is lost move to one of `spares`.
    """
    if not checkpoint_path.exists():
        _save(checkpoint_path, _initial_state(config), losses=[])
    restarts: list[Restart] = []
    checkpoint = torch.load(checkpoint_path)
    trainers = procs.flatten("rank").spawn("trainers", Trainer, text, config)
    try:
        while True:
            losses = checkpoint["losses"]
            try:
                # Inside the `try`, because a worker can die during recovery too.
                if restarts:
                    trainers = trainers.replace_failed(spares).get()
                # The survivors as well: they have run ahead of the checkpoint.
                trainers.restore.call(checkpoint["state"]).get()
                for step in range(checkpoint["step"] + 1, config.steps + 1):
                    losses.append(_take_step(trainers, step))
                    if step % config.checkpoint_every_steps == 0 or step == config.steps:
                        state = trainers.slice(rank=0).snapshot.call_one().get()
                        _save(checkpoint_path, state, losses)
                    on_step(step, losses[-1])
                return Result(losses, _mean(trainers.evaluate.call().get().values()), restarts)
            except SupervisionError as error:
                if len(restarts) == config.restarts_max:
                    error.add_note(f"Training gave up after {len(restarts)} restarts.")
                    raise
                checkpoint = torch.load(checkpoint_path)
                restarts.append(Restart(error, len(losses), checkpoint["step"]))
                on_restart(restarts[-1])
    finally:
        trainers.stop().get()


def _take_step(trainers: Trainer, step: int) -> float:
    # `call` gives results in rank order, however they arrived.
    losses, gradients = zip(*trainers.compute_gradient.call(step).get().values(), strict=True)
    trainers.apply_gradient.call(_mean(gradients)).get()
    return _mean(losses)


def _mean(values: Iterable[Any]) -> Any:
    terms = list(values)
    return sum(terms) / len(terms)


def _build(config: Config) -> tuple[ByteLM, torch.optim.Optimizer]:
    model = ByteLM(config.width)
    return model, torch.optim.AdamW(model.parameters(), lr=config.learning_rate)


def _state_of(model: ByteLM, optimizer: torch.optim.Optimizer) -> State:
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def _initial_state(config: Config) -> State:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(config.seed)
        return _state_of(*_build(config))


def _save(path: Path, state: State, losses: list[float]) -> None:
    """Whenever this is interrupted, `path` holds a whole checkpoint: the old one or the new."""
    partial = path.with_name(f"{path.name}.partial")
    with partial.open("wb") as file:
        torch.save({"step": len(losses), "state": state, "losses": losses}, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
