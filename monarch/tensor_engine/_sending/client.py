"""The controller's client for an engine's ranks, each of which has an ordinary actor.

A batch is one actor call, so it has the runtime's order and delivery. The first actor to end is the
engine's *loss*: the others are stopped, later batches are not sent, and every wait from then on
raises DeviceException. The owner's supervision is not told.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Final, NoReturn

from monarch.debugger import relay
from monarch.runtime import messages
from monarch.runtime.errors import Cause, MeshFailure, supervision_error
from monarch.runtime.proc import Future, Instance, Mapped, Promise
from monarch.runtime.proc.calling import Call
from monarch.runtime.proc.owning import OwnedActors
from monarch.runtime.roster import ProcRoster, Roster, Target
from monarch.runtime.util import Payload, without_loop
from monarch.shape import Shape
from monarch.tensor_engine import _stacks
from monarch.tensor_engine._errors import DeviceException, seq_of_ruin
from monarch.tensor_engine._wire.commands import Batch, Reply

# Lets what was issued run, and then calls its argument with the lock held.
Drain = Callable[[Callable[[], None]], None]

_NAME: Final = "monarch.tensor_engine"
_METHOD: Final = "_monarch_run"


def block_on(future: Future[Any], timeout: float | None = None) -> Any:
    """A torch op cannot be awaited, so its waits block, even in async code."""
    with without_loop():
        wait_for(future, timeout)
        return future.get()


def wait_for(future: Future[Any], timeout: float | None) -> None:
    """Meanwhile it relays the terminal of any stream that is at a breakpoint."""
    if not future._ready():
        relay.wait(Mapped(future, lambda _: None), timeout)


class Replies(Call[dict[int, Reply]]):
    """By rank. A reply that is marked as an exception ends the wait for the rest."""

    def __init__(self, client: "RankClient", target: Target) -> None:
        super().__init__(client.proc, target, _METHOD)
        self.arrivals: list[Promise[Reply]] = []  # filled in order, if anyone adds them
        self._client = client
        self._payloads: dict[int, Payload] = {}

    @property
    def _reason(self) -> object:  # type: ignore[override]
        return "the tensor engine's workers"

    def awaits(self, position: int) -> bool:
        return self.target.ranks[position] not in self._payloads

    def answer(self, position: int, status: int, payload: Payload) -> bool:
        loads = self._proc.serializer.loads
        if self.arrivals:
            self.arrivals[len(self._payloads)].resolve(partial(loads, payload))
        payloads = self._payloads
        payloads[self.target.ranks[position]] = payload
        if status == messages.VALUE and len(payloads) < self.target.count:
            return False
        self._payloads = {}
        self._resolve(lambda: {rank: loads(payloads[rank]) for rank in sorted(payloads)})
        return True

    def lose(self, position: int, cause: Cause) -> bool:
        self._client.lost(self.target, position, cause)
        self.fail()
        return True

    def fail(self) -> None:
        for future in (self, *self.arrivals):
            future._resolve(self._client.raise_loss)


class _OwnedRankActors(OwnedActors):
    client: "RankClient"

    def rank_ended(self, rank: int, cause: Cause) -> bool:
        """After a loss, the other ranks' failures only follow from it, and are not printed."""
        is_lost = hasattr(self, "client") and self.client.loss is not None
        return super().rank_ended(rank, cause._replace(witnessed=True) if is_lost else cause)

    def _tell_owner(self, rank: int, failure: MeshFailure, escalate: bool, seen: bool) -> None:
        """DeviceException tells it instead."""
        if hasattr(self, "client"):
            self.client.lost(self.client.everyone, self.roster.point(rank).rank, self.ended[rank])

    def _stop(self, reason: str, budget_s: float) -> None:
        """What was issued gets half of the time to run."""
        stop = partial(super()._stop, reason, budget_s / 2)
        self.client.drain(self.mailbox.once_within(budget_s / 2, stop))


class RankClient:
    stack_of: Callable[[int], _stacks.Stack]  # the engine sets it

    def __init__(self, owner: Instance, procs: ProcRoster, actor_class: type, drain: Drain) -> None:
        self.proc = proc = owner.proc
        self.lock: Any = proc.mailbox.lock
        self.serializer = proc.serializer
        self.random = proc.backend.random
        self.procs = procs
        self.key = f"{_NAME}-{proc.backend.unique_name()}"
        self.loss: tuple[BaseException, str, str] | None = None
        self._owner = owner
        self.drain = drain
        self._roster = Roster(
            procs, procs.shape, _NAME, self.key, actor_class.__name__, owner.as_creator()
        )
        self.everyone = Target(self._roster, procs.shape)
        payload = self.serializer.dumps((actor_class, (), {}))
        with self.lock:
            self._actors = _OwnedRankActors(owner, self._roster, False, False, payload)
            self._actors.client = self

    @property
    def is_over(self) -> bool:
        return self.loss is None and self._actors.stopping is not None

    @property
    def stop_timeout_s(self) -> float:
        return self.proc.settings.stop_timeout

    def call_later(self, delay_s: float, callback: Callable[[], None]) -> None:
        self.proc.mailbox.call_later(delay_s, callback)

    def tell(self, batch: Batch) -> None:
        """Hold the lock."""
        if self.loss is None and self._actors.stopping is None:
            try:
                self._send(self.everyone, batch, None)
            except RuntimeError:
                pass  # a rank has ended, which the next wait will say

    def ask(self, batch: Batch, shape: Shape | None = None, arrivals: bool = False) -> Replies:
        """Hold the lock."""
        replies = Replies(self, self.everyone if shape is None else Target(self._roster, shape))
        replies.is_poolable = not arrivals
        if arrivals:
            count = replies.target.count
            replies.arrivals = [Promise(self.proc.backend, replies._reason) for _ in range(count)]
        if self.loss is None:
            self._send(replies.target, batch, replies)
        else:
            replies.fail()
        return replies

    def lost(self, target: Target, position: int, cause: Cause) -> None:
        if self.loss is None:
            failure = Roster.of_procs(self.procs).failure(target.ranks[position], cause)
            error = supervision_error("The tensor engine", failure, None)
            message = "A worker has ended, and all Tensors of its engine are lost."
            if (seq := seq_of_ruin(cause.summary)) and (stack := self.stack_of(seq)):
                message += f" It noticed its GPU's failure here:\n{_stacks.describe(stack)}"
            self.loss = (error, f"{self.key}[{target.ranks[position]}]", message)
            self.call_later(0, self.stop)  # type: ignore[arg-type]

    def raise_loss(self) -> NoReturn:
        assert self.loss is not None
        error, actor, message = self.loss
        raise DeviceException(error, [], actor, message)

    def stop(self) -> Future[None]:
        with self.lock:
            return self._actors.stop("its engine has ended", self.stop_timeout_s)

    def start_thread(self, function: Callable[[], None]) -> None:
        self.proc.backend.start_thread(_NAME, function)

    def _send(self, target: Target, batch: Batch, call: Replies | None) -> None:
        payload = self.serializer.dumps_own_arguments((batch,))
        self.proc.calls.invoke(self._owner, target, _METHOD, payload, call, True, waits=False)
