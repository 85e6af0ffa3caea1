"""The byte streams that a backend supplies, and the receivers that it feeds."""

from typing import Protocol, runtime_checkable

from monarch.runtime.util import Buffer


class Connection(Protocol):
    """An authenticated, ordered byte stream that may be reset at any moment."""

    def write(self, data: Buffer) -> None:
        """Never blocks. The data stays as it is until `copy_unsent`, so it need not be copied."""

    def copy_unsent(self) -> None:
        """Only for a connection that keeps views of what it was given."""
        return None

    def close(self) -> None:
        """Later, the receivers at both ends are told."""


class Receiver(Protocol):
    def received(self, data: Buffer) -> None:
        """`data` is valid only during the call."""

    def closed(self, refused: bool, why: str = "") -> None:
        """`refused` means that nothing of this job listens at the address that was dialled.

        `why` explains a dial that failed though the peer may be well, as for lack of open files.
        """


@runtime_checkable
class PlacingReceiver(Receiver, Protocol):
    """A backend may use this to save a copy."""

    in_chunk: bool

    def destination(self) -> memoryview | None:
        """While `in_chunk`: where the next bytes belong."""

    def received(self, data: Buffer, in_destination: int = 0) -> None:
        """So many bytes were read into the destination, and `data` came after them."""
