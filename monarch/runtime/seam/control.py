"""How a command in another terminal talks to a running controller. Only real ones have a door."""

from collections.abc import Callable
from typing import Any, Protocol


class Visit(Protocol):
    """Either end of one authenticated conversation. Messages are what msgpack can carry."""

    def send(self, message: object) -> None:
        """From any thread. Once the other end has left, it does nothing."""

    def receive(self, timeout_s: float | None = None) -> Any:
        """Blocks. Raises TimeoutError, or EOFError once the visit is over. Lists come as tuples."""

    def close(self) -> None: ...


# By the name that a visitor asks for. Each visit runs its service on a new thread, as the
# controller, and ends when that returns. What the service raises, the visitor is told.
services: dict[str, Callable[[Visit], None]] = {}


class ControlServer(Protocol):
    def open_port(self, service: str, host: str, port: int) -> int:
        """Also offers one service there, to holders of the user's token. Returns the port."""
