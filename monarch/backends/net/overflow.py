"""Turns callers away, with the reason, when a listener has no descriptor to accept them with.

They would otherwise wait in its backlog for ever. So a listener keeps one descriptor in reserve,
and sends a notice in place of its greeting. Anyone could send that, so it may explain a failure to
connect, and must never end a peer sooner than silence would.
"""

import contextlib
import os
import socket
import struct
from typing import Final

from monarch.backends.net import handover
from monarch.runtime.util import open_files, warn

_MARK: Final = b"NOFILE"
# Its fields fit in a worker's banner, and the whole is as long as a node's greeting.
_NOTICE: Final = struct.Struct("<6sI14x")
_CALLERS_MAX: Final = 64  # in one turn of the loop


def notice(error: OSError) -> bytes:
    """Empty unless the error is a lack of descriptors."""
    limit = open_files.limit_met(error)
    return b"" if limit is None else _NOTICE.pack(_MARK, min(limit, 2**32 - 1))


def reason(greeting: bytes, address: str) -> str:
    """Empty unless the greeting is a notice."""
    mark, limit = _NOTICE.unpack_from(greeting.ljust(_NOTICE.size))
    return open_files.explain(f"the process at {address}", limit) if mark == _MARK else ""


class Reserve:
    def __init__(self) -> None:
        self._descriptor: int | None = None
        self._last_warning = ""
        self.refill()

    def turn_away(self, listener: socket.socket, error: OSError) -> bool:
        """For an error in accepting. Whether the callers were told, and so wait no longer."""
        warning = f"cannot accept a connection: {open_files.shortage(error) or error}"
        if warning != self._last_warning:
            self._last_warning = warning
            warn(warning)
        if not (words := notice(error)):
            return False
        self.close()
        try:
            for _ in range(_CALLERS_MAX):
                with contextlib.suppress(ConnectionError), handover.accept(listener) as caller:
                    caller.send(words)
        except OSError as last:  # another thread may have taken the descriptor
            return isinstance(last, BlockingIOError)
        finally:
            self.refill()
        return True

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def refill(self) -> None:
        if self._descriptor is None:
            with contextlib.suppress(OSError):
                self._descriptor = os.open(os.devnull, os.O_RDONLY)
