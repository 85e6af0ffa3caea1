"""Streams: ops on one run in order, and different ones run side by side."""

from typing import Any, cast

from monarch._public import public
from monarch.tensor_engine._values.borrows import Borrow, lend
from monarch.tensor_engine._values.state import Activation, state


@public("monarch")
class Stream:
    """A queue of tensor ops, which each rank runs in order. Different streams run side by side.

    A stream belongs to no mesh. Each keeps a thread on every rank that has used it, so make them
    once.

    Args:
        name: What errors and traces call it.

    Raises:
        TypeError: `name` is not a string.
    """

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a Stream's name is a string, not {name!r}")
        self.name = name

    def activate(self) -> Activation:
        """Makes this thread's ops go to the stream. It takes effect at once, even without `with`.

        Returns:
            A context manager that gives the stream, and deactivates it at its end.
        """
        return Activation("stream", self)

    def deactivate(self) -> None:
        """Ends this thread's latest activation of the stream, and those of any activated since.

        Raises:
            ValueError: The stream is not active.
        """
        Activation.newest("stream", self).deactivate()

    def borrow(self, t: Any, mutable: bool = False) -> tuple[Any, Borrow]:
        """Lets this stream use a Tensor that belongs to another, without a copy.

        Args:
            t: The Tensor. Its first use here waits for what its own stream had been given.
            mutable: Whether this stream may write it. If so, its owner may not use it meanwhile; if
                not, nobody may write it.

        Returns:
            A Tensor on this stream with the same memory, and the borrow, which ends with its
            `drop()` or its `with` block.

        Raises:
            TypeError: `t` is not a `monarch.Tensor`, or has been dropped.
            RuntimeError: It is already lent, and either borrow is mutable.
        """
        return lend(t, self, mutable)

    def __repr__(self) -> str:
        return f"<Stream {self.name!r}>"


MAIN = type(state).stream = Stream("main")


def get_active_stream() -> Stream:
    """Returns the stream that this thread's ops go to. At first that is the one named `main`."""
    return cast(Stream, state.stream)
