"""Moves bytes by the fastest route that works: one-sided if it can, or else as messages."""

import asyncio
import math
import warnings
from collections.abc import Callable
from typing import Any, Final

from monarch.rdma._owner import Loans
from monarch.rdma._regions import Memory
from monarch.rdma._requests import Handle, Requests
from monarch.rdma._warnings import (
    RDMAReadTransferWarning,
    RDMATcpFallbackWarning,
    RDMAWriteTransferWarning,
)
from monarch.runtime.proc import Future, Instance, Mapped, Proc, Promise, failed, on_done, resolved
from monarch.runtime.seam import RemoteMemory
from monarch.runtime.settings import MESSAGES, RDMA_ROUTES
from monarch.runtime.util import allocate

# A longer copy would be felt by an event loop, so there it gets a thread.
_INLINE_IN_LOOP_BYTES_MAX: Final = 8 << 20
_USERS_FRAME: Final = 4


def check_timeout(timeout: float | None) -> None:
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
        raise ValueError(f"timeout must be a number of seconds above 0, or None; got {timeout!r}")


class Transfers:
    """One proc's RDMA."""

    def __init__(self, proc: Proc) -> None:
        self._proc = proc
        self._loans = Loans(proc)
        self._requests = Requests(proc)

    def lend(self, owner: Instance, memory: Memory) -> Handle:
        proc, exposure = self._proc, None
        if (remote := self._one_sided()) and memory.size and not memory.staged:
            fastest = proc.settings.rdma_route
            exposure = remote.expose(memory, fastest if fastest in RDMA_ROUTES else RDMA_ROUTES[0])
        memory.pin()
        with proc.mailbox.lock:
            number = self._loans.add(owner, memory, exposure)
        ticket = None if exposure is None else exposure.ticket
        return Handle(proc.id, owner.id, str(owner), number, memory.size, memory.writable, ticket)

    def route(self, handle: Handle) -> str:
        remote = self._one_sided()
        return (remote and handle.ticket and remote.route(handle.ticket)) or MESSAGES

    def read(
        self, handle: Handle, offset: int, size: int, into: Memory, timeout: float | None
    ) -> Future[int]:
        if not into.staged:
            return self._move(handle, offset, into.load(0, size), into.pin, size, timeout)
        if into.on_gpu:
            text = "reads into GPU memory go through host memory, which is slower"
            warnings.warn(text, RDMAReadTransferWarning, _USERS_FRAME)
        staging = allocate(size)

        def unstage(arrived: Future[int]) -> int:
            arrived.get()
            into.store(0, staging)
            return size

        return Mapped(self._move(handle, offset, staging, into.pin, size, timeout), unstage)

    def write(
        self, handle: Handle, offset: int, source: Memory, timeout: float | None
    ) -> Future[None]:
        if source.on_gpu:
            text = "writes from GPU memory go through host memory, which is slower"
            warnings.warn(text, RDMAWriteTransferWarning, _USERS_FRAME)
        return self._move(handle, offset, source.load(0, source.size), source.pin, None, timeout)

    def drop(self, handle: Handle) -> Future[None]:
        if handle.ticket and (remote := self._proc.backend.remote_memory):
            remote.forget(handle.ticket)
        return self._requests.drop(handle)

    def _one_sided(self) -> RemoteMemory | None:
        proc = self._proc
        return None if proc.settings.rdma_route == MESSAGES else proc.backend.remote_memory

    def _move(
        self,
        handle: Handle,
        offset: int,
        local: memoryview,
        pin: Callable[[], object],
        result: int | None,
        timeout: float | None,
    ) -> Future[Any]:
        """A read has a `result`, and a write has none. What outlasts this call must `pin`."""
        write = result is None
        proc, ticket = self._proc, handle.ticket
        remote = self._one_sided()
        if observer := proc.backend.observer:
            observer.transferred("write" if write else "read", self.route(handle), len(local))

        def by_message() -> Future[Any]:
            if remote and ticket and remote.route(ticket) == MESSAGES:
                text = f"the system bars direct access to {handle.description}; using its sockets"
                warnings.warn(text, RDMATcpFallbackWarning, _USERS_FRAME + 2)
            pin()
            if result is None:
                return self._requests.write(handle, offset, local, timeout)
            return self._requests.read(handle, offset, local, result, timeout)

        if remote is None or ticket is None or proc.mailbox.fate(handle.proc):
            return by_message()
        if len(local) <= _INLINE_IN_LOOP_BYTES_MAX or asyncio.events._get_running_loop() is None:
            done = remote.transfer(ticket, offset, local, write)
            return resolved(proc.backend, result) if done else by_message()
        promise: Promise[Any] = Promise(proc.backend, f"a transfer with {handle}")

        def in_background() -> None:
            try:
                done = remote.transfer(ticket, offset, local, write)
                outcome = resolved(proc.backend, result) if done else by_message()
            except Exception as error:
                outcome = failed(proc.backend, error)
            with proc.mailbox.lock:
                on_done(outcome, lambda: promise.resolve(outcome.get))

        pin()
        proc.backend.start_thread("rdma", in_background)
        return promise
