"""The part of the seam that lets one proc reach into another's memory without its help."""

from typing import Any, Protocol

Ticket = tuple[Any, ...]  # plain data, which only a backend understands


class Region(Protocol):
    size: int

    def share(self) -> tuple[int, int] | None:
        """Moves it into a shared segment if it can: gives the descriptor, and the offset there."""

    def pin(self) -> int | None:
        """Its address, if it can be kept from ever moving."""

    def hold_in_place(self) -> None: ...


class Exposure(Protocol):
    ticket: Ticket

    def revoke(self) -> bool:
        """No transfer starts from now on. Ask again until True: then none is running either."""


class RemoteMemory(Protocol):
    def expose(self, region: Region, fastest: str) -> Exposure | None: ...

    def route(self, ticket: Ticket) -> str | None:
        """How `transfer` would go; MESSAGES if it is barred, None if the owner is not here."""

    def transfer(self, ticket: Ticket, offset: int, local: memoryview, write: bool) -> bool:
        """Blocks for the copy. False leaves it to messages, which also know what went wrong."""

    def forget(self, ticket: Ticket) -> None:
        """Lets go of what was kept for that memory."""
