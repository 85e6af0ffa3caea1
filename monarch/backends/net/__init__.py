"""Sockets: their addresses, listening and dialling, and heartbeats between hosts.

Threads: any thread dials and writes. The I/O thread accepts, reads and runs heartbeats.

Lock: the mailbox's may be held by a writer, so nothing here blocks. Each connection has a lock of
its own for writes, which is taken after the mailbox's and never before it.
"""

from monarch.backends.net import (
    addresses,
    admission,
    blocking,
    gateway,
    handover,
    heartbeat,
    overflow,
)
from monarch.backends.net.connection import SocketConnection
from monarch.backends.net.heartbeat import BEATS_PER_TIMEOUT, Echo, Heartbeat, OutsidersBeats
from monarch.backends.net.network import HANDSHAKE_TIMEOUT_S, HANDSHAKES_MAX, Accept, Network

__all__ = [
    "BEATS_PER_TIMEOUT",
    "HANDSHAKES_MAX",
    "HANDSHAKE_TIMEOUT_S",
    "Accept",
    "Echo",
    "Heartbeat",
    "Network",
    "OutsidersBeats",
    "SocketConnection",
    "addresses",
    "admission",
    "blocking",
    "gateway",
    "handover",
    "heartbeat",
    "overflow",
]
