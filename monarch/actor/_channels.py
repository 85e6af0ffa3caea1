"""Opening channels."""

from typing import Generic, TypeVar

from monarch.actor import _backend_choice
from monarch.actor._endpoint import Endpoint
from monarch.runtime.proc import context
from monarch.runtime.proc.calling import Port, PortReceiver

R = TypeVar("R")


class Channel(Generic[R]):
    """Opens a `Port`, which can travel, and the `PortReceiver` that gets its messages."""

    @staticmethod
    def open(once: bool = False) -> tuple[Port[R], PortReceiver[R]]:
        """A port that can be sent to anyone, and its receiver. `once` allows a single message."""
        return _backend_choice.latest().proc.ports.open(once)

    @staticmethod
    def open_ranked(once: bool = False) -> tuple[Port[R], PortReceiver[tuple[int, R]]]:
        sender, receiver = Channel[R].open(once)
        return sender, receiver.ranked()


def port(endpoint: Endpoint[..., R], once: bool = False) -> tuple[Port[R], PortReceiver[R]]:
    """A channel for that endpoint's replies."""
    return context.speaker(endpoint._home).proc.ports.open(once)


def ranked_port(
    endpoint: Endpoint[..., R], once: bool = False
) -> tuple[Port[R], PortReceiver[tuple[int, R]]]:
    """Like `port`, but each reply comes as `(rank, value)`."""
    sender, receiver = port(endpoint, once)
    return sender, receiver.ranked()
