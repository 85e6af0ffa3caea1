"""A proc's outgoing calls, from the send to the last reply.

Each call that wants an answer is filed under a *port*, a number that its replies come back to. The
`Call` is also the Future that the caller holds, and its subclass says how replies add up: the first
one, all of them, or each as it comes.

Every call ends, because each receiver either answers it or is *lost* to it. A receiver is lost when
its actor sends `Ended`, when its proc is gone, or when we knew either before sending. Nothing here
has a timeout, and nothing is retried.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from monarch.runtime import messages
from monarch.runtime.errors import BOOTSTRAP, DIED, LOST, Cause, SupervisionError, supervision_error
from monarch.runtime.messages import CALL, NO_REPLY, VALUE, Ended, Envelope, Pooled
from monarch.runtime.proc.calling.backpressure import wait_for_room
from monarch.runtime.proc.calling.pending import PendingIndex
from monarch.runtime.proc.future import Future, Promise, raising
from monarch.runtime.proc.pickling import Bundle
from monarch.runtime.roster import Target
from monarch.runtime.routing.tree import DIRECT_REPLIES_MAX
from monarch.runtime.util import Payload, Recent, held_back, run_held_back

if TYPE_CHECKING:
    from monarch.runtime.proc.instance import Instance
    from monarch.runtime.proc.proc import Proc

T = TypeVar("T")

_RANKS_NAMED_MAX = 16


def decode_reply(proc: "Proc", status: int, payload: Payload) -> Any:
    if status == VALUE:
        return proc.serializer.loads(payload)
    error = proc.serializer.loads_error(payload)
    raise error if status == messages.RAISED else error.exception


def call_error(target: Target, position: int, method: str, cause: Cause) -> SupervisionError:
    failure = target.roster.failure(target.ranks[position], cause)
    return supervision_error(f"Endpoint call {target.roster.name}.{method}()", failure, method)


class Call(Future[T]):
    """Takes the first reply. `answer` and `lose` return True when no more are wanted."""

    is_poolable = False  # it wants nothing until all have replied, or one has failed
    bundles: Sequence[Bundle] = ()  # that it carries whole, to receivers that it reaches directly

    def __init__(self, proc: "Proc", target: Target, method: str) -> None:
        self._finish = self._lazy = None
        self._threads = proc.backend
        self._wakers = []
        self._outcomes = []
        self._proc = proc
        self.target = target
        self.method = method
        self.redirect: tuple[str, int] | None = None  # the port that replies go to instead
        self.on_finished: Callable[[], None] | None = None

    @property
    def _reason(self) -> object:  # type: ignore[override]
        return f"{self.target.roster.name}.{self.method}()"

    def awaits(self, position: int) -> bool:
        return True

    def note_holder(self, position: int) -> None:
        target = self.target  # one that was picked keeps its position among the others
        proc = target.roster.procs.proc(target.ranks[position if target.count > 1 else 0])
        for bundle in self.bundles:
            bundle.add_holder(proc)

    def guarded(self, guard: Callable[[Future[Any]], Future[Any]]) -> Future[T]:
        """What the caller gets instead, so that each outcome passes through `guard`."""
        return guard(self)

    def _holdup(self) -> str:
        target = self.target
        silent = [p for p in range(target.count) if self.awaits(p)]
        points = [str(target.roster.point(target.ranks[p])) for p in silent[:_RANKS_NAMED_MAX]]
        if len(silent) > _RANKS_NAMED_MAX:
            points.append(f"and {len(silent) - _RANKS_NAMED_MAX} more")
        return f"{len(silent)} of {target.count} ranks have not answered: {', '.join(points)}"

    def answer(self, position: int, status: int, payload: Payload) -> bool:
        self._resolve(partial(decode_reply, self._proc, status, payload))
        return True

    def lose(self, position: int, cause: Cause) -> bool:
        self._resolve(partial(self._raise_lost, position, cause))
        return True

    def _raise_lost(self, position: int, cause: Cause) -> NoReturn:
        raise call_error(self.target, position, self.method, cause)


class _CallOnMany(Call[T]):
    def __init__(self, proc: "Proc", target: Target, method: str) -> None:
        super().__init__(proc, target, method)
        self._answers: dict[int, Payload] = {}

    def awaits(self, position: int) -> bool:
        return position not in self._answers

    def _tick_off(self, position: int) -> bool:
        self._answers[position] = b""
        return len(self._answers) == self.target.count


class CallOnAll(_CallOnMany[T]):
    """Gives `build(values)`, or the first error at once."""

    is_poolable = True

    def __init__(self, proc: "Proc", target: Target, method: str, build: Callable[[list[Any]], T]):
        super().__init__(proc, target, method)
        self._build = build

    def answer(self, position: int, status: int, payload: Payload) -> bool:
        if status != VALUE:
            return super().answer(position, status, payload)
        assert 0 <= position < self.target.count, "a reply came from outside the slice"
        answers = self._answers
        answers.setdefault(position, payload)
        if len(answers) < self.target.count:
            return False
        self._answers = {}  # they go along, so that they are freed once decoded
        self._resolve(partial(self._decode, answers))
        return True

    def _decode(self, answers: dict[int, Payload]) -> T:
        return self._build(self._values(answers))

    def _values(self, answers: dict[int, Payload]) -> list[Any]:
        loads = self._proc.serializer.loads
        return [loads(answers[position]) for position in range(len(answers))]


class Fold(CallOnAll[T]):
    """Passes `build` the values in order of arrival."""

    def _values(self, answers: dict[int, Payload]) -> list[Any]:
        return [self._proc.serializer.loads(payload) for payload in answers.values()]


class Readiness(CallOnAll[None]):
    """Ends when every actor or proc has started."""

    cause: Cause | None = None

    def __init__(self, proc: "Proc", target: Target) -> None:
        super().__init__(proc, target, "__init__", lambda _: None)

    def _raise_lost(self, position: int, cause: Cause) -> NoReturn:
        self.cause = cause
        roster = self.target.roster
        if cause.error is not None and roster.creator is None:
            raise self._proc.serializer.loads_error(cause.error)
        action = f"error spawning {'actor' if roster.creator else 'proc'} mesh: {roster.name}"
        raise supervision_error(action, roster.failure(self.target.ranks[position], cause), None)


class StreamedCall(_CallOnMany[None]):
    """Fills `items` in order of arrival."""

    def __init__(self, proc: "Proc", target: Target, method: str) -> None:
        super().__init__(proc, target, method)
        self._promises: list[Promise[Any]]
        self._promises = [Promise(proc.backend, self._reason) for _ in range(target.count)]
        self.items: Sequence[Future[Any]] = self._promises

    def guarded(self, guard: Callable[[Future[Any]], Future[Any]]) -> "StreamedCall":
        self.items = [*map(guard, self._promises)]
        return self

    def answer(self, position: int, status: int, payload: Payload) -> bool:
        return self._fill(position, partial(decode_reply, self._proc, status, payload))

    def lose(self, position: int, cause: Cause) -> bool:
        return self._fill(position, raising(call_error(self.target, position, self.method, cause)))

    def _fill(self, position: int, finish: Callable[[], Any]) -> bool:
        if not self.awaits(position):
            return False
        self._promises[len(self._answers)].resolve(finish)
        return self._tick_off(position)


class Redirected(_CallOnMany[None]):
    """Replies go straight to a port. This only tells that port of the actors that end first."""

    def __init__(self, proc: "Proc", target: Target, method: str, port: tuple[str, int]) -> None:
        super().__init__(proc, target, method)
        self.redirect = port

    def answer(self, position: int, status: int, payload: Payload) -> bool:
        return self._tick_off(position)

    def lose(self, position: int, cause: Cause) -> bool:
        error = call_error(self.target, position, self.method, cause)
        payload = self._proc.serializer.dumps_error(error)
        assert self.redirect is not None
        address, number = self.redirect
        reply = (messages.REPLY, number, position, messages.EXCEPTION, payload)
        self._proc.mailbox.send(address, reply)
        return self._tick_off(position)


class Stopping(_CallOnMany[None]):
    """Ends when every actor has, however it came to."""

    def lose(self, position: int, cause: Cause) -> bool:
        if done := self._tick_off(position):
            self._resolve(lambda: None)
        return done


class Calls:
    def __init__(self, proc: "Proc") -> None:
        self._proc = proc
        self._mailbox = proc.mailbox
        self._pending: dict[int, Call[Any]] = {}
        self._index = PendingIndex(self._pending)
        self._ended: Recent[str, dict[str, Cause]] = Recent()  # by key, then proc
        proc.mailbox.handlers[messages.REPLY] = self._on_reply
        proc.mailbox.on(Pooled, self._on_pooled)
        proc.mailbox.on(Ended, self._on_ended)
        proc.mailbox.on_gone.append(self._lose_all)

    def invoke(
        self,
        sender: "Instance",
        target: Target,
        method: str,
        payload: Payload,
        call: Call[Any] | None,
        explicit_port: bool,
        gate: str | None = None,
        waits: bool = True,
    ) -> None:
        """Calls an endpoint. With no `call` to fail, raises if a receiver is known to be gone."""
        mailbox = self._mailbox
        if mailbox.full and waits:
            wait_for_room(mailbox, target.uses_queue, sender.key, target.roster.name)
        extent = (target.itinerary or target.make_itinerary()).extent
        with mailbox.lock:
            tag, baggage = 0, None
            if observer := mailbox.backend.observer:
                tag, baggage = observer.mark(sender.id, target, method, call)
            if call is None:
                detail = (method, extent, None, explicit_port, tag, gate, 0, baggage)
                self._tell(sender, target, method, detail, payload)
            else:
                floor = 0
                if target.count > DIRECT_REPLIES_MAX and call.is_poolable:
                    floor = self._proc.tree.floor(next(self._proc.port_numbers))
                port = call.redirect
                full_detail = (method, extent, port, explicit_port, tag, gate, floor, baggage)
                self.start(sender, call, CALL, full_detail, payload)
        if held_back:
            run_held_back()

    def _tell(
        self, sender: "Instance", target: Target, method: str, detail: object, payload: Payload
    ) -> None:
        missed = self._proc.router.send(target, CALL, sender.id, NO_REPLY, detail, payload)
        if self._ended:
            missed += self._known_ended(target)
        if missed:
            position, cause = missed[0]
            self._proc.owned.seen(target, position)
            raise call_error(target, position, method, cause)

    def start(
        self, sender: "Instance", call: Call[Any], kind: int, detail: object, payload: Payload = b""
    ) -> int:
        """Returns the port that the call is filed under. Hold the lock."""
        proc = self._proc
        port = next(proc.port_numbers)
        self._pending[port] = call
        missed = proc.router.send(call.target, kind, sender.id, port, detail, payload)
        if self._ended and kind != messages.STOP:  # a stop waits for the proc's own word
            missed += self._known_ended(call.target)
        for position, cause in missed:
            self.lose(port, position, cause)
        return port

    def is_awaited(self, port: int) -> bool:
        return port in self._pending

    def readiness(self, sender: "Instance", target: Target) -> Readiness:
        call = Readiness(self._proc, target)
        with self._mailbox.lock:
            self.start(sender, call, messages.PING, None)
        return call

    def actor_ended(self, proc: str, key: str, cause: Cause) -> None:
        assert self._mailbox.is_locked()
        if key not in self._ended:
            self._ended.remember(key, {})
        self._ended[key][proc] = cause
        self._proc.router.forget(proc, key)
        self._proc.owned.actor_ended(proc, key, cause)
        self._lose_all(proc, cause, key)

    def _known_ended(self, target: Target) -> list[tuple[int, Cause]]:
        roster = target.roster
        if not roster.rekeyed and roster.key not in self._ended:
            return []
        return [
            (position, cause)
            for key in dict.fromkeys((roster.key, *roster.rekeyed.values()))
            for proc, cause in self._ended.get(key, {}).items()
            for position in target.positions_in(proc, key)
        ]

    def _on_reply(self, origin: str, message: Envelope) -> None:
        _, port, position, status, payload = message
        call = self._pending.get(port)
        if call is None:
            self._proc.ports.deliver(origin, port, position, status, payload)
            return
        if call.bundles and status == VALUE:
            call.note_holder(position)
        if call.answer(position, status, payload):
            del self._pending[port]
            if call.on_finished is not None:
                call.on_finished()

    def _on_pooled(self, relay: str, pooled: Pooled) -> None:
        for position, payload in pooled.replies:
            self._on_reply(relay, (messages.REPLY, pooled.id, position, VALUE, payload))

    def _on_ended(self, _: str, ended: Ended) -> None:
        proc, key, cause, bounced_sender = ended
        if cause.kind in (DIED, BOOTSTRAP, LOST):
            self._mailbox.mark_gone(proc, cause)  # from a relay, perhaps ahead of our own agent
        self.actor_ended(proc, key, cause)
        if bounced_sender is not None:
            self._proc.undeliverable(bounced_sender, key, cause)

    def _lose_all(self, id: str, cause: Cause, key: str | None = None) -> None:
        positions: dict[Target, list[int]] = {}
        for port in self._index.ports_concerning(id, key):
            if (call := self._pending.get(port)) is None:
                continue
            if call.target not in positions:
                positions[call.target] = call.target.positions_in(id, key)
            for position in positions[call.target]:
                self.lose(port, position, cause)

    def lose(self, port: int, position: int, cause: Cause) -> None:
        """The receiver at that position has ended, and will not answer that call."""
        call = self._pending.get(port)
        if call is not None and call.awaits(position):
            if not isinstance(call, Stopping | Readiness):
                self._proc.owned.seen(call.target, position)
            if call.lose(position, cause):
                self._pending.pop(port, None)
                if call.on_finished is not None:
                    call.on_finished()
