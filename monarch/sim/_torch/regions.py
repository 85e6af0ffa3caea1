"""The bytes of a storage that an op touches, so that streams can share one buffer by parts."""

import sys
from typing import Any, ClassVar, Final

import torch
from torch import Tensor

from monarch.sim._torch import labels

Steps = tuple[tuple[int, int], ...]  # a stride in bytes and a count, the longest stride first

_TRIES_MAX: Final = 100_000


class Region:
    """`start + sum(stride * i)`, for each `i` below its count."""

    __slots__ = ("end", "is_sample", "start", "steps")
    WHOLE: ClassVar["Region"]

    def __init__(self, start: int, steps: Steps, is_sample: bool = False) -> None:
        self.start, self.steps = start, steps
        self.end = start + sum(stride * (count - 1) for stride, count in steps) + 1
        self.is_sample = is_sample  # an unknown part of it is touched, as by an index

    @classmethod
    def of(cls, tensor: Tensor, is_sample: bool = False) -> "Region | None":
        """None if it has no elements."""
        with torch._C.DisableTorchFunction():
            tensor = labels.innermost(tensor)
            if not tensor.numel():
                return None
            if tensor.layout is not torch.strided or tensor.is_nested:
                return cls(0, cls.WHOLE.steps, is_sample=True)
            size = tensor.element_size()
            start = tensor.storage_offset() * size
            if tensor.is_contiguous():
                return cls(start, ((1, tensor.numel() * size),), is_sample)
            return cls(start, _steps(size, tensor.stride(), tensor.shape), is_sample)

    def covers(self, other: "Region") -> bool:
        if len(self.steps) == 1 and not self.is_sample:
            return self.start <= other.start and other.end <= self.end
        is_same = (self.start, self.steps) == (other.start, other.steps)
        return is_same and (other.is_sample or not self.is_sample)

    def overlaps(self, other: "Region") -> bool:
        """Only if that is certain."""
        if self.end <= other.start or other.end <= self.start:
            return False
        if self.is_sample or other.is_sample:
            sample, rest = (self, other) if self.is_sample else (other, self)
            return not rest.is_sample and rest.covers(sample)
        # Counting the other's bytes from its end makes every term positive.
        counts: dict[int, int] = {}
        for stride, count in (*self.steps, *other.steps):
            counts[stride] = counts.get(stride, 1) + count - 1
        return _can_sum(other.end - 1 - self.start, sorted(counts.items(), reverse=True))


Region.WHOLE = Region(0, ((1, sys.maxsize),))


def _steps(size: int, strides: Any, shape: Any) -> Steps:
    steps = [(1, size)]
    for stride, count in sorted(zip(strides, shape, strict=True)):
        last_stride, last_count = steps[-1]
        if stride * size == last_stride * last_count:
            steps[-1] = last_stride, last_count * count
        elif stride and count > 1:
            steps.append((stride * size, count))
    return tuple(reversed(steps))


def _can_sum(total: int, steps: list[tuple[int, int]]) -> bool:
    remainders = {total}
    for place, (stride, count) in enumerate(steps):
        reach = sum(stride * (count - 1) for stride, count in steps[place + 1 :])
        following: set[int] = set()
        for left in remainders:
            fewest, most = max(0, -((reach - left) // stride)), min(count - 1, left // stride)
            choices = range(left - fewest * stride, left - most * stride - 1, -stride)
            following.update(choices[: _TRIES_MAX - len(following)])
        remainders = following
    return 0 in remainders
