"""One training step of a 7-billion-parameter transformer on 64 simulated ranks, with fake tensors.

Every rank holds the whole model in bfloat16, with its gradients and AdamW's state, and gradients
are averaged over all ranks. Prints the time taken and the peak memory of this process.
"""

import resource
import sys
import time
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import monarch
from monarch.actor import proc_mesh
from monarch.sim import Simulation


class Size(NamedTuple):
    layers: int = 32
    width: int = 4096
    hidden: int = 12288
    heads: int = 32
    vocabulary: int = 32000
    tokens: int = 2048  # for each rank
    hosts: int = 8
    gpus: int = 8


class Result(NamedTuple):
    parameters: int
    virtual_s: float


class Layer(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.heads = size.heads
        self.before_attention, self.before_mlp = nn.RMSNorm(size.width), nn.RMSNorm(size.width)
        self.qkv = nn.Linear(size.width, 3 * size.width, bias=False)
        self.out = nn.Linear(size.width, size.width, bias=False)
        self.up = nn.Linear(size.width, 2 * size.hidden, bias=False)
        self.down = nn.Linear(size.hidden, size.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.before_attention(x)).unflatten(-1, (3, self.heads, -1))
        attended = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, up = self.up(self.before_mlp(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


def transformer(size: Size) -> nn.Module:
    return nn.Sequential(
        nn.Embedding(size.vocabulary, size.width),
        *(Layer(size) for _ in range(size.layers)),
        nn.RMSNorm(size.width),
        nn.Linear(size.width, size.vocabulary, bias=False),
    )


def training_step(size: Size) -> Result:
    with Simulation(tensors="fake") as sim:
        with proc_mesh(hosts=size.hosts, gpus=size.gpus).activate() as mesh:
            with torch.device("cuda"):
                model = transformer(size).bfloat16()
                tokens = torch.randint(size.vocabulary, (1, size.tokens + 1))
            optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
            F.cross_entropy(model(tokens[:, :-1])[0].float(), tokens[0, 1:]).backward()
            monarch.reduce_([it.grad for it in model.parameters()], ("hosts", "gpus"), "avg")
            optimizer.step()
        mesh.exit()  # waits for every rank, and raises if any op failed
        return Result(sum(it.numel() for it in model.parameters()), sim.now)


def main() -> None:
    size, start_s = Size(), time.perf_counter()
    parameters, virtual_s = training_step(size)
    usage = resource.getrusage(resource.RUSAGE_SELF)
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{parameters / 1e9:.2f} billion parameters on each of {size.hosts * size.gpus} ranks")
    print(f"{virtual_s:.2f} s of virtual time, {time.perf_counter() - start_s:.0f} s of real time")
    print(f"{usage.ru_utime + usage.ru_stime:.0f} s of CPU, {peak_bytes / 1e6:.0f} MB at the peak")


if __name__ == "__main__":
    main()
