"""What the tests build on the workers. It is apart so that they need not import pytest."""

import torch
from torch import nn

WIDTH = 4


def seeded(module, seed):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.copy_(torch.randn(parameter.shape, generator=generator) / 2)
    return module


class Layer(nn.Module):
    """It fails on an input above 100."""

    def __init__(self, seed=0, checked=False, device="cpu"):
        super().__init__()
        self.linear = seeded(nn.Linear(WIDTH, WIDTH), seed).to(device)
        self.checked = checked

    def forward(self, input_tensor):
        if self.checked and input_tensor.max() > 100:
            raise ArithmeticError("planted")
        return self.linear(input_tensor).tanh()

    def grads(self):
        return [parameter.grad for parameter in self.parameters()]


class Awkward(nn.Module):
    """Has frozen and unused parameters, and outputs that are repeated, exact or its own input."""

    def __init__(self):
        super().__init__()
        self.used, self.frozen, self.unused = (nn.Parameter(torch.ones(WIDTH)) for _ in range(3))
        seeded(self, 0).frozen.requires_grad_(False)

    def forward(self, x, *, extras):
        y = x * self.used * self.frozen + extras["shift"] * extras["scale"]
        return {"y": y, "again": y, "best": y.argmax(-1), "cut": y.detach(), "x": x}


class Counter:
    def __init__(self, start=0):
        self.total = start

    def add(self, tensor, times=1):
        self.total += tensor.sum().item() * times
        return torch.tensor(float(self.total))

    def read(self):
        return self.total


def sgd(weight_decay, learning_rate, betas, device_type, name, parameters):
    assert (device_type, name) == ("cpu", "sgd")
    return torch.optim.SGD(parameters, learning_rate, betas[0], weight_decay=weight_decay)
