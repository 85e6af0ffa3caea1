"""Data-parallel and tensor-parallel training, written as one script with no actors.

    python examples/tensor_parallel.py
    monarch sim examples/tensor_parallel.py

The mesh has two dimensions. Along `dp`, each rank takes its own part of the batch. Along `tp`,
each holds its own part of the hidden units of every block. The losses are those of one process
that trains the whole model on the whole batch.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import monarch
from monarch.actor import proc_mesh

WIDTH, HIDDEN, BLOCKS, BATCH = 16, 32, 2, 16


class EnterShards(torch.autograd.Function):
    """Every rank along `tp` uses the same input, so its gradient is the sum of theirs."""

    @staticmethod
    def forward(ctx: object, x: monarch.Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: object, grad: monarch.Tensor) -> Tensor:
        return grad.reduce("tp")


class LeaveShards(torch.autograd.Function):
    """Each rank along `tp` has one term of the output, and each term gets the whole gradient."""

    @staticmethod
    def forward(ctx: object, x: monarch.Tensor) -> Tensor:
        return x.reduce("tp")

    @staticmethod
    def backward(ctx: object, grad: monarch.Tensor) -> Tensor:
        return grad


class Block(nn.Module):
    """Both weights have a row for each hidden unit."""

    def __init__(self, up: Tensor, down: Tensor) -> None:
        super().__init__()
        self.up, self.down = nn.Parameter(up), nn.Parameter(down)

    def branch(self, x: Tensor) -> Tensor:
        return F.gelu(x @ self.up.t()) @ self.down

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)


class ShardedBlock(Block):
    def branch(self, x: Tensor) -> Tensor:
        return LeaveShards.apply(super().branch(EnterShards.apply(x)))


def draw(seed: int, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def initial_weights() -> Tensor:
    return draw(0, BLOCKS, 2, HIDDEN, WIDTH) / HIDDEN**0.5


def batch(step: int) -> Tensor:
    return draw(1 + step, BATCH, WIDTH)


def train(
    model: nn.Module, steps: int, inputs: Callable[[int], Tensor], average: Callable[[list], object]
) -> Tensor:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    losses = []
    for step in range(steps):
        x = inputs(step)
        loss = F.mse_loss(model(x), x.sin())
        optimizer.zero_grad()
        loss.backward()
        losses.append(loss.detach())
        average([losses[-1], *(parameter.grad for parameter in model.parameters())])
        optimizer.step()
    return torch.stack(losses)


def train_alone(steps: int) -> list[float]:
    model = nn.Sequential(*(Block(up, down) for up, down in initial_weights()))
    return train(model, steps, batch, lambda tensors: None).tolist()


@monarch.remote
def part_of(
    make: Callable[..., Tensor], dim: int, rank: Tensor, size: int, *args: Tensor
) -> Tensor:
    """Runs on the workers, so no data passes through the controller."""
    return make(*map(int, args)).chunk(size, dim)[int(rank)].clone()


def train_on(mesh: monarch.DeviceMesh, steps: int, device: str = "cpu") -> list[float]:
    """`mesh` has the dimensions `dp` and `tp`."""
    if BATCH % mesh.size("dp") or HIDDEN % mesh.size("tp"):
        raise ValueError(f"{BATCH} examples and {HIDDEN} hidden units do not divide over {mesh}")

    def inputs(step: int) -> Tensor:
        # As a Tensor, the step does not make each call a new form to learn the result of.
        return part_of(batch, 0, mesh.rank("dp"), mesh.size("dp"), torch.tensor(step)).to(device)

    with mesh.activate():
        weights = part_of(initial_weights, 2, mesh.rank("tp"), mesh.size("tp")).to(device)
        model = nn.Sequential(*(ShardedBlock(up.clone(), down.clone()) for up, down in weights))
        losses = train(model, steps, inputs, lambda tensors: monarch.reduce_(tensors, "dp", "avg"))
    return monarch.inspect(losses).tolist()


def main(steps: int = 20) -> None:
    mesh = monarch.spawn_tensor_engine(proc_mesh(gpus=4))
    mesh = mesh.flatten("all").split(all=("dp", "tp"), tp=2)
    sharded = train_on(mesh, steps, "cuda" if torch.cuda.device_count() >= len(mesh) else "cpu")
    mesh.exit()
    print("step  on the mesh  in one process")
    for step, (ours, theirs) in enumerate(zip(sharded, train_alone(steps), strict=True)):
        print(f"{step:4}  {ours:11.6f}  {theirs:14.6f}")


if __name__ == "__main__":
    main()
