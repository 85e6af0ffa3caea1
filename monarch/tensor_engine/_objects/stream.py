"""Streams: ops on one run in order, and different ones run side by side."""

from typing import Any, cast

from monarch._public import public
from monarch.tensor_engine._values.borrows import Borrow, lend
from monarch.tensor_engine._values.state import Activation, state


@public("monarch")
class Stream:
    """An order of work on each rank. Different streams may overlap."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a Stream's name is a string, not {name!r}")
        self.name = name

    def activate(self) -> Activation:
        """Takes effect at once, even without `with`."""
        return Activation("stream", self)

    def deactivate(self) -> None:
        Activation.newest("stream", self).deactivate()

    def borrow(self, t: Any, mutable: bool = False) -> tuple[Any, Borrow]:
        """The same memory as a Tensor on this stream, and the borrow whose `drop` returns it."""
        return lend(t, self, mutable)

    def __repr__(self) -> str:
        return f"<Stream {self.name!r}>"


MAIN = type(state).stream = Stream("main")


def get_active_stream() -> Stream:
    """The stream that ops now go to."""
    return cast(Stream, state.stream)
