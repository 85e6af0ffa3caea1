"""The kernels of `SyncBatchNorm`, which torch has only for CUDA."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from monarch.sim._torch.stand_ins import replace


def _across_channels(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.dim() - 2))


def _all_but_channels(tensor: Tensor) -> list[int]:
    return [0, *range(2, tensor.dim())]


def stats(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    variance, mean = torch.var_mean(wide, _all_but_channels(input), correction=0)
    return mean, (variance + eps).rsqrt()


def gather_stats_with_counts(
    input: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    total = counts.sum()
    shares = counts[:, None] / total
    mean = (shares * means).sum(0)
    variance = (shares * (invstds**-2 - eps + (means - mean) ** 2)).sum(0)
    for running, value in (running_mean, mean), (running_var, variance * total / (total - 1)):
        if running is not None:
            running.lerp_(value.to(running.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def elemt(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    invstd: Tensor,
    _: float,
) -> Tensor:
    scale = invstd if weight is None else invstd * weight
    output = (input - _across_channels(mean, input)) * _across_channels(scale, input)
    return (output if bias is None else output + _across_channels(bias, input)).to(input.dtype)


def backward_reduce(
    grad: Tensor, input: Tensor, mean: Tensor, invstd: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    grad, dims = grad.to(mean.dtype), _all_but_channels(input)
    sum_dy_xmu = (grad * (input - _across_channels(mean, input))).sum(dims)
    return grad.sum(dims), sum_dy_xmu, sum_dy_xmu * invstd, grad.sum(dims)


def backward_elemt(
    grad: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    slope = _across_channels(invstd**2 * sum_dy_xmu / total, input)
    centred = grad - _across_channels(sum_dy / total, input)
    centred = centred - (input - _across_channels(mean, input)) * slope
    scale = invstd if weight is None else invstd * weight
    return (centred * _across_channels(scale, input)).to(input.dtype)


def _in_place_of_the_original(kernel: Callable[..., Any]) -> Callable[..., Any]:
    return lambda proc, original, *args: kernel(*args)


def install() -> None:
    for kernel in (stats, gather_stats_with_counts, elemt, backward_reduce, backward_elemt):
        replace(torch, f"batch_norm_{kernel.__name__}", _in_place_of_the_original(kernel))
