"""The part of the seam that lets a large payload reach this machine's nodes without a socket."""

from collections.abc import Sequence
from typing import Protocol

from monarch.runtime.seam.remote_memory import Ticket
from monarch.runtime.util import Buffer


class SharedPayload(list[Buffer]):
    """Buffers that lie in one segment of shared memory, which stays as it is while they live."""

    ticket: Ticket


class OutOfReach(Exception):
    """That node's segments cannot be opened from here, as it is on another machine."""


class Segments(Protocol):
    """Sizes are as `bulk.describe` gives them. None means that there is no room just now."""

    def copy_in(self, buffers: Sequence[memoryview], sizes: Sequence[int]) -> SharedPayload | None:
        """Blocks for the copy."""

    def make_room(self, sizes: Sequence[int]) -> tuple[SharedPayload, list[memoryview]] | None:
        """A payload, and the means to fill it."""

    def open(self, ticket: Ticket, sizes: Sequence[int], to_pass_on: bool) -> list[Buffer] | None:
        """A private copy of another node's payload. Raises OutOfReach."""
