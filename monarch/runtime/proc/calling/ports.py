"""Channels: a picklable `Port` to send on, and the `PortReceiver` that stays where it was made."""

import threading
import weakref
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar, overload

from monarch._public import public
from monarch.runtime import messages
from monarch.runtime.errors import SupervisionError
from monarch.runtime.messages import LINK_QUEUE
from monarch.runtime.proc import context
from monarch.runtime.proc.calling.backpressure import wait_for_room
from monarch.runtime.proc.calling.calls import decode_reply
from monarch.runtime.proc.calling.queue import SPENT, Claim, Queue
from monarch.runtime.proc.future import Future
from monarch.runtime.transport import Gauge
from monarch.runtime.util import Payload, either, held_back, run_held_back

if TYPE_CHECKING:
    from monarch.runtime.proc.proc import Proc

T = TypeVar("T")


@public("monarch.actor")
class Port(Generic[T]):
    """The sending end of a channel, which can be passed to any actor of the job.

    `Channel.open()` gives one, and so does an endpoint with `explicit_response_port=True`. Messages
    from one sender arrive in the order that they were sent.
    """

    def __init__(
        self,
        home: "Proc",
        address: tuple[str, int],
        once: bool = False,
        position: int | None = None,
    ) -> None:
        self._home = home
        self._address = address
        self._once = once
        self._position = position  # of the actor that replies on it; None for a channel's port
        self._used = threading.Lock()  # taken by the one send of a once-port

    @overload
    def send(self, obj: T, /) -> None: ...
    @overload
    def send(self, *, obj: T) -> None: ...
    @overload
    def send(self, kind: str, obj: object, /) -> None: ...

    def send(self, *args: Any, **kwargs: Any) -> None:
        """Sends a copy of a value to the receiver, and returns without waiting for it to be read.

        Args:
            *args: The value. `("result", value)` and `("exception", error)` also work.
            **kwargs: The value may be given as `obj=`.

        Raises:
            RuntimeError: The port was opened with `once=True`, and has been used.
            SupervisionError: The receiver's proc is known to have ended.
            QueueFullError: The receiver is too far behind, and the caller is async code.
        """
        match *args, *(kwargs.values() if kwargs.keys() <= {"obj"} else (None,) * 3):
            case (obj,) | ("result", obj):
                proc = context.speaker(self._home).proc
                self._send(messages.VALUE, proc.serializer.dumps(obj, to=self._address[0]))
            case ("exception", error):
                self.exception(error)
            case _:
                raise TypeError('Port.send takes (obj), ("result", obj) or ("exception", error)')

    def exception(self, obj: Exception | None = None, *, e: Exception | None = None) -> None:
        """Sends an error in place of a value, so that the receiver's wait raises it.

        Args:
            obj: The exception to raise there.
            e: Another name for `obj`.

        Raises:
            TypeError: `obj` is not an `Exception`.
        """
        obj = either("Port.exception", obj=obj, e=e)
        if not isinstance(obj, Exception):
            raise TypeError(f"Port.exception takes an Exception, not {type(obj).__name__}")
        self._send(messages.EXCEPTION, context.speaker(self._home).proc.serializer.dumps_error(obj))

    def _send(self, status: int, payload: Payload) -> None:
        sender = context.speaker(self._home)
        mailbox = sender.proc.mailbox
        proc, number = self._address
        if mailbox.full:
            queues = ((proc, number), (proc, LINK_QUEUE))
            wait_for_room(mailbox, lambda *queue: queue in queues, sender.key, "the port")
        self._use()
        with mailbox.lock:
            reply = (messages.REPLY, number, self._position, status, payload)
            arrives = not number or sender.proc.answers.send(proc, reply, sender.key)
            # A caller that has gone is no fault of the actor that answers it.
            if not arrives and self._position is None:
                raise SupervisionError(f"this port's receiver is gone: {mailbox.fate(proc)}")
        if held_back:
            run_held_back()

    def _use(self) -> None:
        if self._once and not self._used.acquire(blocking=False):
            raise RuntimeError("this port was opened with once=True, and has already been used")

    def __reduce__(self) -> tuple[Any, ...]:
        fields = (self._address, self._once, self._position)
        return _receive_port, (self._home.job, self._used.locked(), *fields)

    def __repr__(self) -> str:
        return f"<Port {self._address[1]} of {self._address[0]}>"


def _receive_port(job: str, used: bool, address: tuple[str, int], *fields: Any) -> Port[Any]:
    port: Port[Any] = Port(context.receiving_proc(job, "this port", address[:1]), address, *fields)
    if used:
        port._use()
    return port


@public("monarch.actor")
class PortReceiver(Generic[T]):
    """The receiving end of a channel, which `Channel.open()` gives with its `Port`.

    It stays in the proc that opened it. Once it is garbage, messages to its port are discarded.
    """

    def __init__(self, lease: "_Lease", ranked: bool = False) -> None:
        self._lease = lease
        self._queue = lease.queue
        self._ranked = ranked

    def recv(self) -> Future[T]:
        """Returns a Future of the next message, which takes one only when it is waited on.

        Raises:
            ValueError: The channel was opened with `once=True`, and its message was received.
        """
        if self._queue.spent:
            raise ValueError(SPENT)
        return Claim(self._queue, self._open)

    def ranked(self) -> "PortReceiver[tuple[int, T]]":
        """Returns a receiver of the same channel that gives each reply as `(rank, value)`."""
        return PortReceiver(self._lease, ranked=True)

    def _open(self, item: tuple[int | None, int, Payload]) -> Any:
        position, status, payload = item
        value = decode_reply(self._queue.proc, status, payload)
        return (position, value) if self._ranked else value

    def __reduce__(self) -> NoReturn:
        raise TypeError("a PortReceiver stays in the proc that opened it; send its Port instead")


class _Lease:
    """Lives as long as some receiver does, and the channel closes with it."""

    def __init__(self, queue: Queue) -> None:
        self.queue = queue


class Ports:
    """The open channels of a proc. A message for one whose receiver was dropped is discarded."""

    def __init__(self, proc: "Proc") -> None:
        self._proc = proc
        self._open: dict[int, tuple[Queue, Gauge]] = {}

    def open(self, once: bool) -> tuple[Port[Any], PortReceiver[Any]]:
        proc = self._proc
        number = next(proc.port_numbers)
        gauge = Gauge(proc.mailbox, number)
        lease = _Lease(Queue(proc, lambda item: gauge.remove(item[-1]), once))
        self._open[number] = (lease.queue, gauge)
        weakref.finalize(lease, self._close, number).atexit = False
        return Port(proc, (proc.id, number), once), PortReceiver(lease)

    def deliver(
        self, origin: str, number: int, position: int, status: int, payload: Payload
    ) -> None:
        if entry := self._open.get(number):
            queue, gauge = entry
            gauge.add(origin, payload)
            queue.put((position, status, payload))
            if number not in self._open:  # the collector closed it just now
                gauge.release()

    def _close(self, number: int) -> None:
        _, gauge = self._open.pop(number)
        if gauge.has_paused:  # the collector may run anywhere, so it must not send from here
            self._proc.mailbox.call_later(0, gauge.release)
