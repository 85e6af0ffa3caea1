"""Opening channels."""

from typing import Generic, TypeVar

from monarch._public import public
from monarch.actor import _backend_choice
from monarch.actor._endpoint import Endpoint
from monarch.runtime.proc import context
from monarch.runtime.proc.calling import Port, PortReceiver

R = TypeVar("R")


@public("monarch.actor")
class Channel(Generic[R]):
    """A channel carries values from any number of senders to one receiver. `Channel.open()` gives
    its two ends, a `Port` and a `PortReceiver`.
    """

    @staticmethod
    def open(once: bool = False) -> tuple[Port[R], PortReceiver[R]]:
        """Opens a channel whose receiving end is in the caller's proc.

        Args:
            once: Whether the channel carries only a single message.

        Returns:
            The `Port`, which can be sent to other actors, and the `PortReceiver`, which cannot.
        """
        return _backend_choice.latest().proc.ports.open(once)

    @staticmethod
    def open_ranked(once: bool = False) -> tuple[Port[R], PortReceiver[tuple[int, R]]]:
        """Opens a channel for endpoint replies, whose receiver gives each as `(rank, value)`.

        Args:
            once: Whether the channel carries only a single message.

        Returns:
            The `Port`, to pass to `send`, and the `PortReceiver`.
        """
        sender, receiver = Channel[R].open(once)
        return sender, receiver.ranked()


def port(endpoint: Endpoint[..., R], once: bool = False) -> tuple[Port[R], PortReceiver[R]]:
    """Opens a channel for the replies of an endpoint. It is the older form of `Channel.open`.

    Args:
        endpoint: An endpoint of a spawned mesh. The channel belongs to that mesh's job.
        once: Whether the channel carries only a single message.

    Returns:
        The `Port`, to pass to `send`, and the `PortReceiver`.
    """
    return context.speaker(endpoint._home).proc.ports.open(once)


def ranked_port(
    endpoint: Endpoint[..., R], once: bool = False
) -> tuple[Port[R], PortReceiver[tuple[int, R]]]:
    """Opens a channel that gives the replies of an endpoint as `(rank, value)`. It is the older
    form of `Channel.open_ranked`.

    Args:
        endpoint: An endpoint of a spawned mesh. The channel belongs to that mesh's job.
        once: Whether the channel carries only a single message.

    Returns:
        The `Port`, to pass to `send`, and the `PortReceiver`.
    """
    sender, receiver = port(endpoint, once)
    return sender, receiver.ranked()
