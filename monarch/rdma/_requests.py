"""The peer's side of transfers that travel as messages."""

from collections.abc import Callable
from typing import Any, NamedTuple

from monarch.rdma._owner import BROKEN, DONE, OWNER_ENDED, as_payload
from monarch.runtime import ids
from monarch.runtime.errors import Cause, SupervisionError
from monarch.runtime.messages import RdmaDone, RdmaDrop, RdmaRead, RdmaWrite
from monarch.runtime.proc import Future, Proc, Promise, raising
from monarch.runtime.seam import Cancellable, Ticket
from monarch.runtime.transport import Borrowed, Placement


class Handle(NamedTuple):
    """All that an RDMABuffer carries."""

    proc: str
    owner: str
    description: str  # of the owner
    number: int
    size: int
    writable: bool
    ticket: Ticket | None

    def __str__(self) -> str:
        return f"the RDMABuffer of {self.size} bytes owned by {self.description}"


def dropped_error(handle: Handle) -> RuntimeError:
    return RuntimeError(f"{handle} has been dropped")


class _Request(NamedTuple):
    handle: Handle
    promise: Promise[Any]
    result: int | None
    placement: Placement  # where a read's data goes
    timer: Cancellable | None
    is_drop: bool
    source: object  # a write's payload


class Requests:
    def __init__(self, proc: Proc) -> None:
        self._proc = proc
        self._mailbox = proc.mailbox
        self._pending: dict[int, _Request] = {}
        proc.mailbox.on(RdmaDone, self._on_done)
        proc.mailbox.place(RdmaDone, self._place)
        proc.mailbox.on_gone.append(self._on_gone)

    def read(
        self, handle: Handle, offset: int, into: memoryview, result: int, timeout_s: float | None
    ) -> Future[int]:
        port = next(self._proc.port_numbers)
        request = RdmaRead(port, handle.number, handle.owner, offset, len(into))
        return self._start(handle, request, result, timeout_s, into)

    def write(
        self, handle: Handle, offset: int, source: memoryview, timeout_s: float | None
    ) -> Future[None]:
        port, payload = next(self._proc.port_numbers), as_payload(source)
        request = RdmaWrite(port, handle.number, handle.owner, offset, len(source), payload)
        return self._start(handle, request, None, timeout_s)

    def drop(self, handle: Handle) -> Future[None]:
        return self._start(handle, RdmaDrop(next(self._proc.port_numbers), handle.number))

    def _start(
        self,
        handle: Handle,
        request: RdmaRead | RdmaWrite | RdmaDrop,
        result: int | None = None,
        timeout_s: float | None = None,
        destination: memoryview | None = None,
    ) -> Future[Any]:
        mailbox, port = self._mailbox, request.port
        promise: Promise[Any] = Promise(mailbox.backend, f"a transfer with {handle}")
        placement = Placement([] if destination is None else [destination])

        def time_out() -> None:
            error = TimeoutError(f"a transfer with {handle} did not finish within {timeout_s} s")
            if isinstance(source := self._pending[port].source, Borrowed):
                mailbox.recall(handle.proc, source)
            self._finish(port, raising(error))

        with mailbox.lock:
            timer = None if timeout_s is None else mailbox.call_later(timeout_s, time_out)
            source = request.payload if isinstance(request, RdmaWrite) else None
            is_drop = isinstance(request, RdmaDrop)
            self._pending[port] = _Request(
                handle, promise, result, placement, timer, is_drop, source
            )
            # One lane per buffer: its transfers and its drop stay in order, and hold up no call.
            if not mailbox.send(handle.proc, request, handle.number):
                self._lose(port, mailbox.fate(handle.proc))
        return promise

    def _place(self, peer: str, answer: RdmaDone) -> Placement:
        if request := self._pending.get(answer.port):
            return request.placement
        return Placement(None)

    def _on_done(self, peer: str, answer: RdmaDone) -> None:
        port, status, payload = answer
        request = self._pending.get(port)
        if request is None:
            return
        if status == DONE and request.placement.open:  # else the owner recalled it
            if isinstance(payload, bytes) and payload:
                request.placement.buffers[0][:] = payload
            self._finish(port, lambda: request.result)
        elif status == OWNER_ENDED:
            self._lose(port, None)
        elif status == BROKEN:
            text = f"{request.handle} could not be served: {payload.decode()}"
            self._finish(port, raising(RuntimeError(text)))
        else:
            self._finish(port, raising(dropped_error(request.handle)))

    def _on_gone(self, id: str, cause: Cause) -> None:
        for port, request in list(self._pending.items()):
            if ids.contains(id, request.handle.proc):
                self._lose(port, cause)

    def _lose(self, port: int, cause: Cause | None) -> None:
        request = self._pending[port]
        if request.is_drop:
            self._finish(port, lambda: None)  # the memory is gone either way
            return
        why = "" if cause is None else f": {cause}"
        error = SupervisionError(f"{request.handle} is gone, since its owner has ended{why}")
        if cause is not None:
            error.host, error.pid = cause.host, cause.pid
            error.exit_code, error.signal = cause.exit_code, cause.signal
        self._finish(port, raising(error))

    def _finish(self, port: int, outcome: Callable[[], Any]) -> None:
        request = self._pending.pop(port)
        request.placement.open = False
        if request.timer is not None:
            request.timer.cancel()
        request.promise.resolve(outcome)
