"""Which commands communicate on the GPU, and so take turns.

NCCL needs all ranks to launch their collectives in one order, even those of different groups. The
streams of a rank run at their own pace, so as commands are dealt out, each launch adds its stream's
name to `Rank.turns`. A stream launches only when its name is first. A command waits only for
earlier ones, so this cannot deadlock.

Gloo has no such need, and each stream has gloo groups of its own.
"""

from functools import lru_cache

from monarch.shape import Shape
from monarch.tensor_engine._rank.groups import members_along
from monarch.tensor_engine._rank.rank import Rank
from monarch.tensor_engine._wire.commands import PROBE, CallFunction, OpenGate, Reduce, Transfer


def streams_in_turn(command: object, stream: str, rank: Rank) -> list[str]:
    """The stream of each launch that this rank makes for a command which was sent to `stream`."""
    if isinstance(command, Reduce):
        if command.given.cuda and command.given.numel:
            return [stream] * (len(members_along(command.shape, command.dims, rank.number)) > 1)
    elif isinstance(command, Transfer):
        route = command.route
        if command.layout.cuda and command.layout.numel:
            return [
                route.sending if source == rank.number else route.receiving
                for source, targets in fan_outs(route.source, route.target).get(rank.number, ())
                if targets != (source,)
            ]
    elif isinstance(command, CallFunction | OpenGate):
        return [stream] * may_launch(command, rank)
    return []


def may_launch(command: CallFunction | OpenGate, rank: Rank) -> bool:
    """Whether a user's code is given a group that it may use on the GPU."""
    task = command.task
    if not task.groups or (isinstance(command, CallFunction) and command.purpose == PROBE):
        return False
    return rank.devices.has_gpus or any(layout and layout.cuda for layout in task.inputs)


@lru_cache(maxsize=256)
def fan_outs(source: Shape, target: Shape) -> dict[int, list[tuple[int, tuple[int, ...]]]]:
    """By rank: each sender that concerns it, with that sender's receivers."""
    by_rank: dict[int, list[tuple[int, tuple[int, ...]]]] = {}
    for sender in source.ndslice:
        receivers = tuple(target.index(**source.coordinates(sender)).ndslice)
        for rank in dict.fromkeys((sender, *receivers)):
            by_rank.setdefault(rank, []).append((sender, receivers))
    return by_rank
