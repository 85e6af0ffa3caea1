"""Reductions and transfers, the same way on NCCL, gloo and the simulator's groups.

Buffers are always flat and contiguous, as gloo reduces the wrong elements of a strided one. Data
that is only moved goes as bytes, which every backend takes. A rank whose input has failed still
takes part, with zeros. One that cannot take part ends the engine.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Final

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import AllreduceOptions, BroadcastOptions, ReduceScatterOptions

from monarch.tensor_engine._rank.groups import members_along, stranding
from monarch.tensor_engine._rank.stream import StreamRunner
from monarch.tensor_engine._rank.tensors import device_for
from monarch.tensor_engine._rank.turns import fan_outs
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
def _for_peers(members: tuple[int, ...]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if len(members) == 1:
            raise
        raise stranding(error) from error


def _communicate(
    stream: StreamRunner,
    purpose: str,
    members: tuple[int, ...],
    cuda: bool,
    launch: Callable[[Any], Any],
) -> None:
    """`launch` is given the group, and returns its work. On a GPU, only the device waits."""
    with _for_peers(members):
        with stream.turn(cuda):
            groups = stream.groups
            work = launch(groups.on_gpu(members) if cuda else groups.on_cpu(purpose, members))
        work.wait()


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
            with stream.device.meeting(name, command.seq):
                source = _reduce(stream, command, members, source)
        result = source.view(command.made.shape)
        if healthy and outputs:
            stream.keep(name, outputs, [result])
        elif healthy:
            operands[1].copy_(result)
    except Exception as error:
        stream.fail(command, error, mutated)


def _reduce(stream: StreamRunner, command: Reduce, members: tuple[int, ...], flat: Any) -> Any:
    size, dtype, reduction, scatter = len(members), flat.dtype, command.reduction, command.scatter
    is_exact = not (dtype.is_floating_point or dtype.is_complex)
    with _for_peers(members):
        if reduction == "avg" and (is_exact or dtype is torch.float16):
            flat = flat.to(torch.int64 if is_exact else torch.float32)  # the sum may not fit
        native_ops = ("sum", "avg") if scatter and _SCATTER_ONLY_SUMS else _NATIVE_OPS
        if is_native := reduction in native_ops and flat.dtype in _NATIVE_DTYPES:
            result = flat.new_empty(len(flat) // size) if scatter else flat
        else:
            result = flat.new_empty(len(flat) * (1 if scatter else size))

    def launch(group: Any) -> Any:
        if not is_native and scatter:
            return group.alltoall_base(_bytes(result), _bytes(flat), [], [])
        if not is_native:
            return group._allgather_base(_bytes(result), _bytes(flat))
        options = ReduceScatterOptions() if scatter else AllreduceOptions()
        options.reduceOp = getattr(dist.ReduceOp, _NATIVE_OPS[reduction])
        if scatter:
            return group._reduce_scatter_base(result, flat, options)
        return group.allreduce([result], options)

    _communicate(stream, f"stream {stream.name}", members, command.given.cuda, launch)
    if not is_native:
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
    for source, targets in fan_outs(route.source, route.target).get(rank, ()):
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
    """The first of `members` sends."""
    route, cuda, root = command.route, command.layout.cuda, members[0]
    if len(members) > 1 and flat.numel():
        if cuda:  # so that all directions share a group
            members = tuple(sorted(members))
        options = BroadcastOptions()
        options.rootRank = members.index(root)
        with stream.device.meeting(name, command.seq):
            _communicate(
                stream,
                f"to_mesh {route.sending}>{route.receiving}",
                members,
                cuda,
                lambda group: group.broadcast([_bytes(flat)], options),
            )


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
