"""Where a call meets arguments that are already on its proc, such as the shards of a Tensor.

The call travels like any other, so it keeps its place among its sender's. It waits at its gate
until whoever holds the values opens it, and that holder then waits until the call is over.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Final, NamedTuple, NoReturn

from monarch.runtime.errors import REFUSED, Cause, SupervisionError
from monarch.runtime.proc.future import Promise
from monarch.runtime.proc.pickling import Supplier

if TYPE_CHECKING:
    from monarch.runtime.proc.proc import Proc

NO_SUCH_ACTOR: Final = Cause(
    REFUSED, "no such actor was on its proc, nor came within message_delivery_timeout"
)


class Outcome(NamedTuple):
    value: object
    error: BaseException | None


class Abandoned(Exception):
    """The sender was interrupted as it sent this call or spawn, so that must not run."""


class Gate:
    def __init__(self, proc: "Proc", key: str) -> None:
        self.key = key
        self.supplier: Supplier | None = None
        self.keeps_outcome = False  # the holder takes the result or the error, in place of a caller
        self.is_abandoned = False
        self.after_call: Callable[[], None] | None = None  # the holder's, for the actor's thread
        self.opened: Promise[None] = Promise(proc.backend, "its Tensor arguments")
        self.closed: Promise[Outcome] = Promise(proc.backend, f"a call of {key}")

    def refuse(self, cause: Cause) -> None:
        """Its holder has ended. The call goes on, to fail, so that those behind it can run."""

        def supplier(key: object) -> NoReturn:
            raise RuntimeError(f"the engine of its Tensor arguments has ended: {cause.summary}")

        if not self.opened._ready():
            self.supplier = supplier
            self.opened.resolve()


class Gates:
    def __init__(self, proc: "Proc") -> None:
        self._proc = proc
        self._gates: dict[str, Gate] = {}

    def gate(self, id: str, key: str) -> Gate:
        with self._proc.mailbox.lock:
            if id not in self._gates:
                self._gates[id] = Gate(self._proc, key)
                if cause := self._proc.cells.fate(_holder_of(id)):
                    self._gates[id].refuse(cause)
                else:
                    self._expect(_holder_of(id))
            return self._gates[id]

    def open(
        self,
        id: str,
        key: str,
        supplier: Supplier,
        keeps_outcome: bool,
        after_call: Callable[[], None],
    ) -> Promise[Outcome]:
        with self._proc.mailbox.lock:
            gate = self.gate(id, key)
            gate.supplier, gate.keeps_outcome, gate.after_call = supplier, keeps_outcome, after_call
            if cause := self._proc.cells.fate(key):
                self.actor_ended(key, cause)
            else:
                self._expect(key)
            gate.opened.resolve()
            return gate.closed

    def abandon(self, id: str, key: str) -> None:
        """If the call comes it is dropped, and nobody waits to see whether it does."""
        with self._proc.mailbox.lock:
            gate = self.gate(id, key)
            gate.is_abandoned = gate.keeps_outcome = True
            gate.opened.resolve()

    def keeps_outcome(self, id: str) -> bool:
        return (gate := self._gates.get(id)) is not None and gate.keeps_outcome

    def close(self, id: str, value: object, error: BaseException | None) -> bool:
        """On the actor's thread, as the call ends. True if the holder has taken the outcome."""
        if (gate := self._gates.get(id)) is not None and gate.after_call is not None:
            gate.after_call()
        return self._close(id, value, error)

    def _close(self, id: str, value: object, error: BaseException | None) -> bool:
        with self._proc.mailbox.lock:
            gate = self._gates.pop(id, None)
            if gate is None:
                return False
            gate.supplier = gate.after_call = None
            gate.closed.resolve(lambda: Outcome(value, error))
            return gate.keeps_outcome

    def actor_ended(self, key: str, cause: Cause) -> None:
        for id, gate in list(self._gates.items()):
            if gate.key == key:
                self._close(id, None, SupervisionError(f"actor {key} has ended: {cause}"))
                gate.opened.resolve()
            elif _holder_of(id) == key:
                gate.refuse(cause)

    def _expect(self, key: str) -> None:
        """An actor that is not here is either on its way, or ended so long ago that we forgot."""

        def check() -> None:
            if key not in self._proc.cells.running:
                self.actor_ended(key, NO_SUCH_ACTOR)

        if key not in self._proc.cells.running:
            self._proc.mailbox.give_up_after(self._proc.settings.message_delivery_timeout, check)


def gate_id(holder: str, number: int) -> str:
    """`holder` is the key of the actors that will open it."""
    return f"{holder}/{number}"


def _holder_of(id: str) -> str:
    return id.rpartition("/")[0]
