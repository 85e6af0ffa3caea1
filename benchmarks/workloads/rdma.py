"""RDMA reads by one actor from another on the same machine, for us and for torchmonarch alike."""

import os
import socket
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import measure

import monarch
from monarch.actor import Actor, endpoint, this_host

LARGE_BYTES = 256 * 2**20
SMALL_BYTES = 4096
PAIRS = 9


class Side(Actor):
    def __init__(self, size: int) -> None:
        import torch

        torch.set_num_threads(1)
        self.data = torch.zeros(size, dtype=torch.uint8)

    @endpoint
    def lend(self) -> Any:
        from monarch.rdma import RDMABuffer

        self.buffer = RDMABuffer(self.data.fill_(7))
        return self.buffer

    @endpoint
    def read_s(self, buffer: Any) -> float:
        seconds = measure.median_s(lambda: buffer.read_into(self.data).get())
        measure.expect((int(self.data.min()), int(self.data.max())), (7, 7))
        return seconds

    @endpoint
    def against_copy(self, buffer: Any) -> float:
        source = self.data.clone()
        return share_of(lambda: self.data.copy_(source), lambda: buffer.read_into(self.data).get())

    @endpoint
    def against_socket(self, buffer: Any) -> float:
        measure.expect(buffer.backend, "tcp")
        with bare_sender(len(self.data)) as sock:
            view = memoryview(self.data.numpy())

            def bare() -> None:
                sock.sendall(b".")
                done = 0
                while done < len(view):
                    done += sock.recv_into(view[done:])

            return share_of(bare, lambda: buffer.read_into(self.data).get())


def share_of(limit: Callable[[], object], ours: Callable[[], object]) -> float:
    """Our speed as a share of the limit's, from alternating runs."""

    def seconds(operation: Callable[[], object]) -> float:
        start = measure.now_s()
        operation()
        return measure.now_s() - start

    return statistics.median(seconds(limit) / seconds(ours) for _ in range(PAIRS))


@contextmanager
def bare_sender(size: int) -> Iterator[socket.socket]:
    """A process that answers each byte with `size` of them."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        if (pid := os.fork()) == 0:
            data, sock = b"\7" * size, listener.accept()[0]
            while sock.recv(1):
                sock.sendall(data)
            os._exit(0)
        with socket.create_connection(listener.getsockname()) as sock:
            yield sock
    os.waitpid(pid, 0)


def on_reader(endpoint_name: str, size: int) -> float:
    procs = this_host().spawn_procs(per_host={"gpus": 2})
    sides = procs.spawn("sides", Side, size)
    buffer = sides.slice(gpus=0).lend.call_one().get()
    result = getattr(sides.slice(gpus=1), endpoint_name).call_one(buffer).get()
    procs.stop().get()
    return result


def rdma_large() -> float:
    return LARGE_BYTES / on_reader("read_s", LARGE_BYTES)


def rdma_small() -> float:
    return on_reader("read_s", SMALL_BYTES)


def rdma_against_copy() -> float:
    return on_reader("against_copy", LARGE_BYTES)


def rdma_against_socket() -> float:
    with monarch.configured(rdma_route="tcp"):
        return on_reader("against_socket", LARGE_BYTES)


if __name__ == "__main__":
    measure.main(monarch, [rdma_large, rdma_small, rdma_against_copy, rdma_against_socket])
