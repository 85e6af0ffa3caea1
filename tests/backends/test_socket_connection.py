"""What a real connection promises about the memory that it is given."""

import socket

import pytest

from monarch.backends.net.connection import SocketConnection
from monarch.backends.system.io_loop import IoLoop

SIZE = 8 << 20  # far more than a socket holds


class Deaf:
    def received(self, data):
        pass


@pytest.fixture
def io():
    io = IoLoop()
    io.start_thread()
    yield io
    io.stop_thread()


def test_memory_may_change_once_what_is_unsent_has_been_copied(io):
    ours, theirs = socket.socketpair()
    connection = SocketConnection(io, ours, None, lambda _: Deaf(), lambda *_: None)
    io.call_soon(connection.start)
    memory = bytearray(b"a" * SIZE)
    with theirs, theirs.makefile("rb") as stream:
        connection.write(memoryview(memory))
        first = stream.read(1)
        connection.copy_unsent()
        memory[:] = b"b" * SIZE
        connection.write(b"c")
        rest = stream.read(SIZE)
        connection.close()
    assert (first, rest.count(b"a"), rest[-1:]) == (b"a", SIZE - 1, b"c")
