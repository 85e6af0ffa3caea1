"""Calls an actor's methods and hooks, on that actor's thread.

A runner takes calls from its cell's inbox, unpickles them, runs the method and gives the cell the
reply. An exception goes back to the caller if there is one to tell, and otherwise fails the actor.
`PlainRunner` does this in a plain loop, and `loop_runner.py` does it for actors with async code.
"""

import asyncio
import inspect
from collections.abc import Callable
from functools import partial
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from monarch.runtime import messages
from monarch.runtime.errors import (
    FAILED,
    STOPPED,
    Cause,
    MeshFailure,
    ProcHalted,
    SupervisionError,
    format_traceback,
)
from monarch.runtime.messages import (
    DETAIL,
    METHOD,
    NO_REPLY,
    ORIGIN,
    PAYLOAD,
    PORT,
    POSITION,
    Envelope,
)
from monarch.runtime.proc import context
from monarch.runtime.proc.calling import Port
from monarch.runtime.proc.instance import unhandled
from monarch.runtime.proc.pickling import NONE, supplying
from monarch.runtime.proc.serving.gates import Abandoned, Gates
from monarch.runtime.util import Payload, end_fork, report

if TYPE_CHECKING:
    from monarch.runtime.proc.serving.cell import Cell

_UNWINDING = (ProcHalted, GeneratorExit)


class EndpointFunction:
    """How an endpoint sits in its class."""

    def __init__(self, function: Callable[..., Any], concurrent: bool) -> None:
        self._method = function
        self._concurrent = concurrent


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or (
        callable(function) and inspect.iscoroutinefunction(inspect.unwrap(function))
    )


def load_payload(cell: "Cell", payload: Payload, gate_id: str | None) -> Any:
    if gate_id is None:
        return cell.proc.serializer.loads(payload)
    gate = cell.proc.feature(Gates).gate(gate_id, cell.key)
    if not cell.ended:
        gate.opened.get()
    if gate.is_abandoned:
        raise Abandoned
    with supplying(gate.supplier):
        return cell.proc.serializer.loads(payload)


class Runner:
    constructor: Callable[[], object]
    spawn_gate: str | None

    def __init__(self, cell: "Cell") -> None:
        self._cell = cell
        self._proc = cell.proc
        self._serializer = cell.proc.serializer
        self._backend = cell.proc.backend
        self._actor: Any = None
        self._methods: dict[str, tuple[Callable[..., Any], bool, bool]] = {}

    def _construct(self) -> None:
        try:
            self._actor = self.constructor()
        except _UNWINDING:
            raise
        except BaseException as error:
            self._cell.fail(error, "__init__")
        del self.constructor
        if self._actor is not None:
            if self.spawn_gate:
                self._proc.feature(Gates).close(self.spawn_gate, None, None)
            self._cell.started()

    def _look_up(self, name: str) -> tuple[Callable[..., Any], bool, bool]:
        """The bound method, whether it is async, and whether it is concurrent."""
        member = inspect.getattr_static(type(self._actor), name, None)
        if isinstance(member, EndpointFunction):
            found = (
                partial(member._method, self._actor),
                is_async(member._method),
                member._concurrent,
            )
        else:
            found = (lambda *a, **k: getattr(self._actor, name)(*a, **k), is_async(member), False)  # type: ignore[assignment]
        self._methods[name] = found
        return found

    def _begin(self, call: Envelope, method: Callable[..., Any]) -> Any:
        context.call_var.set(call)
        name, _, redirect, explicit_port, tag, gate, _, _ = call[DETAIL]
        self._cell.active[id(call)] = (name, self._backend.now())
        if observer := self._backend.observer:
            observer.call_started(self._cell.id, name, tag)
        if gate is None:
            args, kwargs = self._serializer.loads(call[PAYLOAD])
        else:
            args, kwargs = load_payload(self._cell, call[PAYLOAD], gate)
        if explicit_port:
            address = redirect or (call[ORIGIN], call[PORT])
            args = (Port(self._cell.proc, address, position=call[POSITION]), *args)
        return method(*args, **kwargs)

    def _returned(self, call: Envelope, value: object) -> None:
        if self._proc.is_inherited:
            end_fork(None)
        method, _, redirect, explicit_port, tag, gate, _, _ = call[DETAIL]
        is_kept = gate and self._proc.feature(Gates).keeps_outcome(gate)
        wanted = call[PORT] != NO_REPLY and not explicit_port
        to = "" if redirect else call[ORIGIN]
        payload = self._serializer.dumps(None if is_kept else value, to) if wanted else None
        if observer := self._backend.observer:
            observer.call_finished(self._cell.id, method, tag, False)
        self._cell.active.pop(id(call), None)
        if gate:
            self._proc.feature(Gates).close(gate, value, None)
        self._cell.reply(call, messages.VALUE, payload)

    def _raised(self, call: Envelope, error: BaseException) -> None:
        if isinstance(error, _UNWINDING):
            raise error
        if self._proc.is_inherited:
            end_fork(error)
        cell = self._cell
        method, _, redirect, explicit_port, tag, gate, _, _ = call[DETAIL]
        if (on_raise := context.on_raise_var.get()) and on_raise[0] is call:
            context.on_raise_var.set(None)
            on_raise[1](error)
        cell.active.pop(id(call), None)
        if observer := self._backend.observer:
            observer.call_finished(cell.id, method, tag, True)
        is_cancelled = isinstance(error, asyncio.CancelledError)
        if is_cancelled and cell.ending is not None:
            return
        # Unless the actor is ending, a cancellation came from a task that the endpoint awaited.
        is_fatal = not (is_cancelled or isinstance(error, Exception))
        if gate and cell.proc.feature(Gates).close(gate, None, error):
            cell.reply(call, messages.VALUE, NONE)
        elif call[PORT] == NO_REPLY or explicit_port or is_fatal:
            cell.fail(error, f"{method}()")
        else:
            message = f"Actor call {cell.name}.{method} failed."
            to = "" if redirect else call[ORIGIN]
            payload = self._serializer.dumps_error(error, message, f"On {cell}:\n", to)
            cell.reply(call, messages.RAISED, payload)

    def _supervised(self, failure: MeshFailure, handled: object) -> None:
        if not handled:
            self._cell.end(Cause(FAILED, *unhandled(failure)))

    def _supervisor_raised(self, failure: MeshFailure, error: BaseException) -> None:
        if isinstance(error, _UNWINDING):
            raise error
        if self._cell.ending is None or not isinstance(error, asyncio.CancelledError):
            error.add_note(f"while handling this: {failure.report()}")
            self._cell.fail(error, "__supervise__")

    def _cleanup(self) -> Callable[[], Any] | None:
        cell = self._cell
        if not hasattr(self._actor, "__cleanup__"):
            return None
        assert cell.ending is not None
        error = cell.error
        if cell.ending.kind != STOPPED and not isinstance(error, Exception):
            error = SupervisionError(str(cell.ending))
        cell.cleaning_up()
        return partial(self._actor.__cleanup__, error)

    def _cleanup_raised(self, error: BaseException) -> None:
        if isinstance(error, _UNWINDING):
            raise error
        if self._proc.is_inherited:
            end_fork(error)
        report(f"{self._cell}: __cleanup__ raised\n{format_traceback(error)}".rstrip())

    def _release(self) -> None:
        """Lets the actor's files close before anyone hears that it has ended."""
        context.call_var.set(None)
        self._actor = None
        self._methods.clear()


class PlainRunner(Runner):
    def __init__(self, cell: "Cell") -> None:
        super().__init__(cell)
        self._bell = self._backend.doorbell()
        self._idle = False

    def wake(self) -> None:
        if self._idle:
            self._idle = False
            self._bell.ring()

    def run(self) -> None:
        cell = self._cell
        inbox, failures = cell.inbox, cell.failures
        self._construct()
        while cell.ending is None:
            if failures:
                self._supervise(failures.popleft())
            elif inbox:
                self._call(inbox.popleft())
            else:
                context.call_var.set(None)  # frees the last payload
                self._idle = True
                if not (inbox or failures or cell.ending):
                    self._bell.wait(None, None)
        cell.stop_children().get()
        if cleanup := self._cleanup():
            try:
                cleanup()
            except BaseException as error:
                self._cleanup_raised(error)
        self._release()

    def _call(self, call: Envelope) -> None:
        name = call[DETAIL][METHOD]
        try:
            value = self._begin(call, (self._methods.get(name) or self._look_up(name))[0])
            if type(value) is CoroutineType:  # an async method that is no endpoint
                with asyncio.Runner(loop_factory=self._backend.new_event_loop) as runner:
                    value = runner.run(value)
            self._returned(call, value)
        except BaseException as error:
            self._raised(call, error)

    def _supervise(self, failure: MeshFailure) -> None:
        context.call_var.set(None)
        try:
            self._supervised(failure, self._actor.__supervise__(failure))
        except BaseException as error:
            self._supervisor_raised(failure, error)
