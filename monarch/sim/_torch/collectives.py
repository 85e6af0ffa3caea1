"""What each collective computes and what it costs. Nothing here knows of time or of faults."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple, TypeAlias

import torch
from torch import Tensor

_COMBINE: Final[dict[str, Callable[[Tensor, Tensor], Tensor]]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PREMUL_SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


class Mismatch(Exception):
    """The members agree on the collective, but not on its arguments."""


class Op(NamedTuple):
    name: str
    factor: float | Tensor | None  # of PREMUL_SUM


@dataclasses.dataclass
class Part:
    """One member's share of a collective."""

    kind: str
    inputs: Sequence[Tensor] = ()
    outputs: Sequence[Tensor] = ()
    root: int | None = None
    op: Op | None = None
    holder: Any = None  # has the data, if the tensors here only stand for another process's
    backend: str = "gloo"  # or "nccl": whose ways it has
    ready_ns: int | None = None  # when its stream gets to it, if streams keep time

    @property
    def op_name(self) -> str | None:
        return None if self.op is None else self.op.name

    def __str__(self) -> str:
        tensors = self.inputs or self.outputs
        details = [_describe(tensors[0])] if tensors else []
        if self.op is not None:
            details.append(f"op={self.op_name}")
        if self.root is not None:
            details.append(f"root={self.root}")
        return f"{self.kind}({', '.join(details)})"


Compute: TypeAlias = Callable[[Sequence[Part]], Sequence[Sequence[Tensor]]]  # as `results` is


class Traffic(NamedTuple):
    size_bytes: float  # through the busiest link
    hops: int


def check(parts: Sequence[Part]) -> None:
    """`parts` are by rank, and all of one kind. A send and its recv come in that order."""
    first = parts[0]
    for part in parts:
        if (part.root, part.op_name) != (first.root, first.op_name):
            raise Mismatch(f"one rank called {first}, and another {part}")
    if first.kind == "all_to_all":
        for source, sender in enumerate(parts):
            for target, receiver in enumerate(parts):
                sent, expected = sender.inputs[target], receiver.outputs[source]
                if _signature(sent) != _signature(expected):
                    raise Mismatch(
                        f"rank {source} sends {_describe(sent)} to rank {target},"
                        f" which expects {_describe(expected)}"
                    )
    elif first.kind == "all_gather" and len(first.outputs) > 1:  # sizes may differ by rank
        _require_alike([part.outputs for part in parts] + [[part.inputs[0] for part in parts]])
    elif first.kind in ("gather", "scatter"):
        _require_alike([[t] for part in parts for t in (*part.inputs, *part.outputs)])
    else:
        _require_alike([part.inputs or part.outputs for part in parts])


def whole_bytes(parts: Sequence[Part]) -> int:
    return max(max(_bytes(part.inputs), _bytes(part.outputs)) for part in parts)


def traffic(parts: Sequence[Part]) -> Traffic:
    """As a ring would move it."""
    n, kind, size_bytes = len(parts), parts[0].kind, whole_bytes(parts)
    if kind in ("all_reduce", "barrier"):
        return Traffic(2 * (n - 1) / n * size_bytes, 2 * (n - 1))
    if kind in ("broadcast", "reduce", "send"):
        return Traffic(size_bytes if n > 1 else 0, n - 1)
    return Traffic((n - 1) / n * size_bytes, n - 1)


def share_bytes(part: Part) -> int:
    """What passes between this rank and the root."""
    return _bytes(part.outputs or part.inputs)


def carry_out(parts: Sequence[Part], compute: Compute) -> None:
    """Writes every member's outputs."""
    for part, values in zip(parts, compute(parts), strict=True):
        for output, value in zip(part.outputs, values, strict=False):
            if output.is_sparse:
                output.copy_(value)
            else:  # `.data`, as a real collective leaves the version counter alone
                output.data.copy_(value.reshape(output.shape))


def results(parts: Sequence[Part]) -> Sequence[Sequence[Tensor]]:
    """By rank. None shares memory with an input, which an output may overwrite."""
    first, n = parts[0], len(parts)
    match first.kind:
        case "all_reduce" | "reduce":
            return [_reduce(parts)] * n
        case "reduce_scatter":
            totals = _reduce(parts)
            return [[t] for t in (totals if len(totals) > 1 else totals[0].view(n, -1))]
        case "broadcast" | "send":
            return [[t.clone() for t in parts[first.root or 0].inputs]] * n
        case "scatter":
            return [[t.clone()] for t in parts[first.root or 0].inputs]
        case "all_gather" | "gather":
            pieces = [part.inputs[0].flatten() for part in parts]
            whole = torch.cat(pieces)
            split = whole.split([len(piece) for piece in pieces])
            return [split if len(part.outputs) > 1 else [whole] for part in parts]
        case "all_to_all":
            return [[part.inputs[rank].clone() for part in parts] for rank in range(n)]
    return [[]] * n


def _reduce(parts: Sequence[Part]) -> list[Tensor]:
    name = parts[0].op_name or "SUM"
    totals = []
    for column in zip(*(part.inputs for part in parts), strict=True):
        terms = [t if t.is_sparse else t.reshape(-1) for t in column]
        for rank, part in enumerate(parts):
            if part.op is not None and part.op.factor is not None:
                terms[rank] = terms[rank] * part.op.factor
        total = functools.reduce(_COMBINE[name], terms[1:], terms[0].clone())
        if name == "AVG":
            is_integer = not (total.is_floating_point() or total.is_complex())
            total = total.div(len(parts), rounding_mode="trunc" if is_integer else None)
        totals.append(total)
    return totals


def _require_alike(lists: Sequence[Sequence[Tensor]]) -> None:
    expected = list(map(_signature, lists[0]))
    for tensors in lists[1:]:
        if list(map(_signature, tensors)) != expected:
            ours, theirs = (", ".join(map(_describe, ts)) for ts in (lists[0], tensors))
            raise Mismatch(f"the ranks' tensors do not match: {ours} against {theirs}")


def _signature(tensor: Tensor) -> object:
    return tensor.numel(), tensor.dtype, tensor.is_meta


def _describe(tensor: Tensor) -> str:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return f"{'fake ' if tensor.is_meta else ''}{dtype}{list(tensor.shape)}"


def _bytes(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
