"""Reinforcement learning on CartPole that survives the death of any worker, on any backend.

    generators --rollouts--> replay buffer --batches--> learner --weights, by RDMA--> generators

Generators play at their own pace, and read the newest weights straight out of the learner's
memory. Rollouts and batches are small, so they pass through the controller: no worker calls
another, and a call that fails names the one to replace.

A new generator needs only the weights, a new replay buffer fills up again, and a new learner loads
the last checkpoint. The exit status is 1 if the policy did not learn. To search for a crash that
breaks this:

    monarch explore --kinds crash examples/rl.py --short
"""

import argparse
import asyncio
import itertools
import os
import sys
import tempfile
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from monarch.actor import Actor, ProcMesh, SupervisionError, endpoint, this_host
from monarch.rdma import TensorBuffer

Steps = dict[str, Tensor]  # columns, with a row for each step of a cart

BEING_WRITTEN = -1  # in place of a version
ROLLOUTS_TO_AVERAGE = 3


@dataclass(frozen=True)
class Config:
    updates: int = 40
    episode_steps_max: int = 200  # each step earns 1, so this is also the best return
    return_to_reach: float = 150.0  # random play gets about 22
    generators: int = 2
    episodes_per_rollout: int = 32
    rollouts_kept: int = 3
    steps_per_batch: int = 2048
    passes_per_batch: int = 4
    discount: float = 0.98
    learning_rate: float = 1e-2
    checkpoint_every_updates: int = 5
    failures_max: int = 10  # for each role
    seed: int = 0


SHORT = Config(updates=12, episode_steps_max=50, return_to_reach=30.0, episodes_per_rollout=128)


class Rollout(NamedTuple):
    steps: Steps
    mean_return: float
    version: int  # of the weights that played it


def step_carts(carts: Tensor, push_right: Tensor) -> tuple[Tensor, Tensor]:
    """CartPole's dynamics, for a row of carts: their state 20 ms on, and which are still up."""
    _, speed, angle, spin = carts.unbind(1)
    gravity, mass, pole_mass, half_length = 9.8, 1.1, 0.1, 0.5
    sin, cos = angle.sin(), angle.cos()
    push = (torch.where(push_right, 10.0, -10.0) + pole_mass * half_length * spin**2 * sin) / mass
    spin_up = (gravity * sin - cos * push) / (half_length * (4 / 3 - pole_mass * cos**2 / mass))
    speed_up = push - pole_mass * half_length * spin_up * cos / mass
    carts = carts + 0.02 * torch.stack([speed, speed_up, spin, spin_up], 1)
    return carts, (carts[:, 0].abs() < 2.4) & (carts[:, 2].abs() < 0.21)


class Policy(nn.Module):
    """From the state of each cart to the probability of pushing it right."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.layers = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1))
        self.typical_size = torch.tensor([1.0, 1.0, 0.1, 0.5])  # unscaled, the angle is drowned

    def forward(self, carts: Tensor) -> Tensor:
        return self.layers(carts / self.typical_size).squeeze(1).sigmoid()


def likelihood(policy: Policy, carts: Tensor, push_right: Tensor) -> Tensor:
    right = policy(carts)
    return torch.where(push_right, right, 1 - right)


class Weights(NamedTuple):
    """Handles to what the learner publishes. It never waits for readers, so they check."""

    version: TensorBuffer
    tensors: TensorBuffer

    def read(self) -> tuple[int, dict[str, Tensor]]:
        """A sequence lock: the copy is whole if the version was the same before and after."""
        while True:
            version = int(self.version.read().get())
            if version != BEING_WRITTEN:
                tensors = self.tensors.read().get()
                if int(self.version.read().get()) == version:
                    return version, tensors


class Learner(Actor):
    def __init__(self, config: Config, checkpoint_path: Path) -> None:
        torch.set_num_threads(1)
        self.config = config
        self.checkpoint_path = checkpoint_path
        self.policy = Policy(config.seed)
        self.optimizer = torch.optim.Adam(self.policy.parameters(), lr=config.learning_rate)
        self.version = 0
        if checkpoint_path.exists():
            self.version, policy, optimizer = torch.load(checkpoint_path)
            self.policy.load_state_dict(policy)
            self.optimizer.load_state_dict(optimizer)
        # A copy, so that readers are kept out only while it is overwritten, not during training.
        self.published = {name: value.clone() for name, value in self.policy.state_dict().items()}
        self.published_version = torch.tensor(self.version)
        self.handles = Weights(TensorBuffer(self.published_version), TensorBuffer(self.published))

    @endpoint
    def weights(self) -> Weights:
        return self.handles

    @endpoint
    def update(self, batch: Steps) -> int:
        """PPO's clipped objective, which allows for older weights having played the batch."""
        advantage = (batch["value"] - batch["value"].mean()) / (batch["value"].std() + 1e-8)
        for _ in range(self.config.passes_per_batch):
            ratio = likelihood(self.policy, batch["cart"], batch["push_right"]) / batch["chance"]
            gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            self.optimizer.zero_grad()
            (-gain.mean()).backward()
            self.optimizer.step()
        self.version += 1
        self._publish()
        if self.version % self.config.checkpoint_every_updates == 0:
            self._save()
        return self.version

    def _publish(self) -> None:
        self.published_version.fill_(BEING_WRITTEN)
        for name, value in self.policy.state_dict().items():
            self.published[name].copy_(value)
        self.published_version.fill_(self.version)

    def _save(self) -> None:
        """Whenever this is interrupted, the checkpoint is whole: the old one or the new."""
        partial = self.checkpoint_path.with_suffix(".partial")
        with partial.open("wb") as file:
            torch.save((self.version, self.policy.state_dict(), self.optimizer.state_dict()), file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self.checkpoint_path)


class Generator(Actor):
    def __init__(self, config: Config) -> None:
        torch.set_num_threads(1)
        self.config = config
        self.policy = Policy(config.seed).requires_grad_(False)
        self.version = 0

    @endpoint
    def play(self, weights: Weights, seed: int) -> Rollout:
        with suppress(SupervisionError):  # the learner has died: play on with the last weights
            self.version, tensors = weights.read()
            self.policy.load_state_dict(tensors)

        chance = torch.Generator().manual_seed(seed)
        episodes = self.config.episodes_per_rollout
        carts = (torch.rand(episodes, 4, generator=chance) - 0.5) / 10
        playing = torch.ones(episodes, dtype=torch.bool)
        history = []
        while playing.any() and len(history) < self.config.episode_steps_max:
            push_right = torch.rand(episodes, generator=chance) < self.policy(carts)
            history.append((carts, push_right, playing))
            carts, up = step_carts(carts, push_right)
            playing = playing & up

        carts, push_right, played = map(torch.stack, zip(*history, strict=True))
        steps_left = played.sum(0) - torch.arange(len(history))[:, None]
        # In units of the return of never falling, which a cart that outlasts the episode is given.
        value = torch.where(playing, 1.0, 1 - self.config.discount**steps_left)
        steps = {"cart": carts[played], "push_right": push_right[played], "value": value[played]}
        steps["chance"] = likelihood(self.policy, steps["cart"], steps["push_right"])
        return Rollout(steps, int(played.sum()) / episodes, self.version)


class ReplayBuffer(Actor):
    def __init__(self, config: Config) -> None:
        torch.set_num_threads(1)
        self.config = config
        self.rollouts: deque[Steps] = deque(maxlen=config.rollouts_kept)
        self.chance = torch.Generator().manual_seed(config.seed)

    @endpoint
    def add_and_sample(self, steps: Steps) -> Steps:
        """One call, so that even a replacement has something to sample from."""
        self.rollouts.append(steps)
        kept = {name: torch.cat([rollout[name] for rollout in self.rollouts]) for name in steps}
        size = (self.config.steps_per_batch,)
        rows = torch.randint(len(kept["cart"]), size, generator=self.chance)
        return {name: column[rows] for name, column in kept.items()}


class Role:
    """A mesh of actors. A call that fails goes to a replacement, so it may run twice."""

    def __init__(self, name: str, actors: Any, failures_max: int) -> None:
        self._name = name
        self._actors = actors
        self._failures_left = failures_max
        self._replacing = asyncio.Lock()  # only the newest mesh may replace its ranks

    async def call(self, method: str, *args: Any, rank: int = 0) -> Any:
        while True:
            try:
                return await getattr(self._actors.slice(rank=rank), method).call_one(*args)
            except SupervisionError as error:
                if not self._failures_left:
                    error.add_note(f"Training gave up: too many failures of the {self._name}.")
                    raise
                self._failures_left -= 1
                print(f"replacing {self._name} {rank}: {str(error).splitlines()[0]}")
            # Only this caller waits. If the replacement dies too, the next call will say so.
            async with self._replacing:
                with suppress(SupervisionError):
                    self._actors = await self._actors.replace_failed()


async def train(
    procs: dict[str, ProcMesh],
    checkpoint_path: Path,
    config: Config,
    on_update: Callable[[int, int, Rollout], None] = lambda version, rank, rollout: None,
) -> list[float]:
    """Makes one update for each rollout, and gives their mean returns.

    `procs` is as from `start_procs`. Any replacement for the learner must see `checkpoint_path`.
    """

    def spawn(name: str, actor: type[Actor], *args: Any) -> Role:
        return Role(name, procs[name].spawn(name, actor, config, *args), config.failures_max)

    learner = spawn("learner", Learner, checkpoint_path)
    replay = spawn("replay", ReplayBuffer)
    generators = spawn("generator", Generator)
    weights = await learner.call("weights")
    # Bounded, so that generators cannot run far ahead of the learner.
    rollouts: asyncio.Queue[tuple[int, Rollout]] = asyncio.Queue(maxsize=1)
    seeds = itertools.count(config.seed)

    async def generate(rank: int) -> None:
        while True:
            rollout = await generators.call("play", weights, next(seeds), rank=rank)
            await rollouts.put((rank, rollout))

    returns = []
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(generate(rank)) for rank in range(config.generators)]
        version = 0
        while version < config.updates:
            rank, rollout = await rollouts.get()
            batch = await replay.call("add_and_sample", rollout.steps)
            version = await learner.call("update", batch)
            weights = await learner.call("weights")  # a replacement has buffers of its own
            returns.append(rollout.mean_return)
            on_update(version, rank, rollout)
        for task in tasks:
            task.cancel()
    return returns


def start_procs(config: Config) -> dict[str, ProcMesh]:
    """Failures are handled in `Role`, so these do not escalate them."""
    counts = {"learner": 1, "replay": 1, "generator": config.generators}
    return {
        name: this_host().spawn_procs({"rank": count}, name=name, escalate=False)
        for name, count in counts.items()
    }


def show(version: int, rank: int, rollout: Rollout) -> None:
    if version == 1 or version % 5 == 0:
        source = f"generator {rank}, weights {rollout.version:2}"
        bar = "#" * round(rollout.mean_return / 5)
        print(f"update {version:2}  {source}  return {rollout.mean_return:5.1f}  {bar}", flush=True)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="rl.py", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--short", action="store_true", help="fewer updates and shorter episodes")
    config = SHORT if parser.parse_args(argv).short else Config()

    with tempfile.TemporaryDirectory() as directory:
        procs = start_procs(config)
        try:
            returns = asyncio.run(train(procs, Path(directory, "checkpoint.pt"), config, show))
        finally:
            for stopping in [mesh.stop() for mesh in procs.values()]:
                stopping.get()

    final = fmean(returns[-ROLLOUTS_TO_AVERAGE:])
    learned = final >= config.return_to_reach
    verdict = "learned" if learned else f"FAILED to reach {config.return_to_reach:.0f}"
    print(f"{verdict}: the return went from {returns[0]:.1f} to {final:.1f}")
    return 0 if learned else 1


if __name__ == "__main__":
    sys.exit(main())
