"""Reductions and transfers, the same way on NCCL, gloo and the simulator's groups.

Buffers are always flat and contiguous, as gloo reduces the wrong elements of a strided one. Data
that is only moved goes as bytes, which every backend takes. A rank whose input has failed still
takes part, with zeros.
"""

import contextlib
import functools
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, Final

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import AllreduceOptions, BroadcastOptions, ReduceScatterOptions

from monarch.runtime.errors import headline
from monarch.shape import Shape
from monarch.tensor_engine._rank.groups import members_along
from monarch.tensor_engine._rank.stream import PeersStranded, StreamRunner
from monarch.tensor_engine._rank.tensors import device_for
from monarch.tensor_engine._wire.commands import Reduce, Transfer, Work
from monarch.tensor_engine._wire.layout import Layout

# What both NCCL and gloo reduce by themselves. The rest is gathered, and reduced by each rank.
_NATIVE_OPS: Final = {"sum": "SUM", "avg": "SUM", "product": "PRODUCT", "min": "MIN", "max": "MAX"}
_SCATTER_ONLY_SUMS: Final = torch.__version__ < "2.11"  # in 2.6, gloo's ignores the op
_NATIVE_DTYPES: Final = frozenset(
    getattr(torch, name)
    for name in ["float16", "bfloat16", "float32", "float64", "int8", "uint8", "int32", "int64"]
)
_COMBINE: Final = {
    "sum": torch.add,
    "avg": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


@contextlib.contextmanager
def _for_peers(members: tuple[int, ...], kind: type[Exception] = Exception) -> Iterator[None]:
    try:
        yield
    except kind as error:
        if len(members) == 1:
            raise
        raise PeersStranded(f"it could not join a collective: {headline(error)}") from error


def reduce(stream: StreamRunner, command: Reduce) -> None:
    inputs, outputs, given = command.inputs, command.outputs, command.given
    operands: list[Any] = [stream.values.get(ref) for ref in inputs]
    mutated = range(1, len(inputs))
    name = f"reduce {command.reduction} over {', '.join(command.dims)}"
    healthy = _begin(stream, command, "reduce", operands, mutated)
    try:
        members = members_along(command.shape, command.dims, stream.rank.number)
        with _for_peers(members):
            source = _flat_copy(stream, operands[0] if healthy else None, given)
        if len(members) > 1 and source.numel():
            with (
                stream.device.meeting(name, command.seq),
                _for_peers(members, torch.OutOfMemoryError),
            ):
                group = stream.groups.of(f"stream {stream.name}", members, given.cuda)
                source = _reduce(group, len(members), source, command.reduction, command.scatter)
        result = source.view(command.made.shape)
        if healthy and outputs:
            stream.keep(name, outputs, [result])
        elif healthy:
            operands[1].copy_(result)
    except Exception as error:
        stream.fail(command, error, mutated)


def _reduce(group: Any, size: int, flat: Any, reduction: str, scatter: bool) -> Any:
    dtype = flat.dtype
    is_exact = not (dtype.is_floating_point or dtype.is_complex)
    if reduction == "avg" and (is_exact or dtype is torch.float16):
        flat = flat.to(torch.int64 if is_exact else torch.float32)  # the sum may not fit
    is_native = reduction in (("sum", "avg") if scatter and _SCATTER_ONLY_SUMS else _NATIVE_OPS)
    if is_native and flat.dtype in _NATIVE_DTYPES:
        options = ReduceScatterOptions() if scatter else AllreduceOptions()
        options.reduceOp = getattr(dist.ReduceOp, _NATIVE_OPS[reduction])
        result = flat.new_empty(len(flat) // size) if scatter else flat
        if scatter:
            group._reduce_scatter_base(result, flat, options).wait()
        else:
            group.allreduce([result], options).wait()
    else:
        result = flat.new_empty(len(flat) * (1 if scatter else size))
        if scatter:
            group.alltoall_base(_bytes(result), _bytes(flat), [], []).wait()
        else:
            group._allgather_base(_bytes(result), _bytes(flat)).wait()
        if reduction == "stack":
            return result
        rows = result.view(size, -1)
        wide = rows.float() if rows.dtype.is_floating_point else rows  # float8 has no arithmetic
        result = functools.reduce(_COMBINE[reduction], wide)
    if reduction == "avg":
        result = torch.div(result, size, rounding_mode="trunc" if is_exact else None)
    return result.to(dtype)


def transfer(stream: StreamRunner, command: Transfer) -> None:
    """All ranks take the senders in one order, so that no two wait for each other."""
    route, layout, sends, receives = command.route, command.layout, command.sends, command.receives
    rank, (ref,) = stream.rank.number, command.outputs
    for source, targets in _fan_outs(route.source, route.target).get(rank, ()):
        members = (source, *(target for target in targets if target != source))
        is_sender, is_receiver = sends and source == rank, receives and rank in targets
        flat = None
        try:
            if is_sender:
                flat = _send(stream, command, members)
            elif is_receiver and source == rank:
                flat = stream.take(ref, "a Tensor from another stream")
                stream.device.adopt(flat)
            elif is_receiver:
                with _for_peers(members):
                    flat = _flat(stream, layout)
                _broadcast(stream, command, f"receive from rank {source}", flat, members)
            if is_receiver and flat is not None:
                stream.keep("to_mesh", [ref], [flat.view(layout.shape)])
        except Exception as error:
            stream.fail(command, error, ())
        if is_sender and rank in targets and not receives:
            stream.give(ref, flat)


def _send(stream: StreamRunner, command: Transfer, members: tuple[int, ...]) -> Any:
    """Returns the copy that it sent, or None if that was only zeros."""
    operand = stream.values.get(command.inputs[0])
    healthy = _begin(stream, command, "to_mesh", [operand], ())
    with _for_peers(members):
        flat = _flat_copy(stream, operand if healthy else None, command.layout)
    _broadcast(stream, command, f"send to ranks {list(members[1:])}", flat, members)
    return flat if healthy else None


def _broadcast(
    stream: StreamRunner, command: Transfer, name: str, flat: Any, members: tuple[int, ...]
) -> None:
    route, layout = command.route, command.layout
    if len(members) > 1 and flat.numel():
        with stream.device.meeting(name, command.seq):
            options = BroadcastOptions()
            options.rootRank = 0
            group = stream.groups.of(f"to_mesh {route.streams}", members, layout.cuda)
            group.broadcast([_bytes(flat)], options).wait()


@lru_cache(maxsize=256)
def _fan_outs(source: Shape, target: Shape) -> dict[int, list[tuple[int, tuple[int, ...]]]]:
    """By rank: each sender that concerns it, with that sender's receivers."""
    by_rank: dict[int, list[tuple[int, tuple[int, ...]]]] = {}
    for sender in source.ndslice:
        receivers = tuple(target.index(**source.coordinates(sender)).ndslice)
        for rank in dict.fromkeys((sender, *receivers)):
            by_rank.setdefault(rank, []).append((sender, receivers))
    return by_rank


def _begin(
    stream: StreamRunner, command: Work, name: str, operands: list[Any], mutated: Any
) -> bool:
    """False if this rank has nothing to give."""
    try:
        stream.meet_faults(name)
    except Exception as error:
        stream.fail(command, error, mutated)
        return False
    if any(operand is None for operand in operands):
        stream.fail(command, None, mutated)
        return False
    return True


def _flat(stream: StreamRunner, layout: Layout) -> Any:
    return torch.empty(layout.numel, dtype=layout.dtype, device=device_for(layout, stream.device))


def _flat_copy(stream: StreamRunner, tensor: Any, layout: Layout) -> Any:
    flat = _flat(stream, layout)
    if tensor is None:
        return flat.zero_()
    flat.view(layout.shape).copy_(tensor)
    return flat


def _bytes(flat: Any) -> Any:
    return flat.view(torch.uint8)
