"""One proc mesh's engine: it batches commands, keeps within reach of the ranks, and fences.

Commands reach every rank in the order in which they were submitted, and exactly once: a batch that
Ctrl-C left in doubt goes again, and ranks skip a number that they have had. A batch leaves when it
has `BATCH_OPS` commands, at a fence, or after a short delay.

About every `WINDOW_OPS` commands an `Acknowledge` closes a *window*. Once all ranks have answered
it, its history is retired. The controller waits while more than `WINDOWS_AHEAD_MAX` are open, which
bounds the memory at both ends.

Every rank answers a *fence*, so its replies hold all the failures that the fetched value can depend
on. Where data has crossed from another stream, the fence first waits for a `Mark` on that one.
"""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Final, TypeVar

from monarch.runtime.proc import Future, on_done
from monarch.runtime.util import report
from monarch.shape import Shape
from monarch.tensor_engine._errors import DeviceException
from monarch.tensor_engine._sending.bins import Destination, LiveBin
from monarch.tensor_engine._sending.client import Drain, RankClient, Replies, block_on
from monarch.tensor_engine._sending.history import Entry, History
from monarch.tensor_engine._wire.commands import (
    Acknowledge,
    Batch,
    Command,
    Fence,
    Mark,
    Refs,
    Reply,
    Run,
)

T = TypeVar("T")

BATCH_OPS: Final = 96
WINDOW_OPS: Final = 1024
WINDOWS_AHEAD_MAX: Final = 8
_BYTES_PER_OP: Final = 16 << 10  # data in a command counts as ops at this rate
_FLUSH_DELAY_S: Final = 1e-3
_BUSY_FLUSH_DELAY_S: Final = 4e-3  # after a timed batch, as each wakes several threads
_IDLE_STREAM: Final = "(idle)"


class Engine:
    is_mock = False
    has_user_groups = False

    def __init__(self, connect: Callable[[Drain], RankClient]) -> None:
        self.numbers = itertools.count(1)  # refs, seqs and ids
        self.bin = LiveBin(self.flush_soon)
        self.history = History()
        self.predictions: dict[object, Any] = {}  # of remote functions
        self.exited = False
        self.before_exit: Callable[[], None] = lambda: None
        self.after_exit: Callable[[], None] = lambda: None
        self.sites: dict[object, Any] = {}  # so that equal meshes share theirs
        self._streams: dict[object, str] = {}
        # For each stream, the marks on others that a failure may have come from.
        self._upstream: dict[str, dict[str, int]] = {}
        self._collected: dict[Destination | None, list[Command]] = {}
        self._runs: list[Run] = []
        self._destination: Destination | None = None  # of the last run
        self._batches = itertools.count(1)
        self._in_doubt: Batch | None = None
        self._unsent_ops = 0
        self._window_ops = 0
        self._acks: deque[Replies] = deque()
        self._retired = 0
        self._flush_due = False
        self._retiring = threading.Lock()
        self.client = connect(self._drain_before_stop)
        self.client.stack_of = self.history.stack_of
        self.lock = self.client.lock

    def name_for(self, stream: object, name: str) -> str:
        """What the ranks call a stream, as two may have been given one name. Hold the lock."""
        if stream not in self._streams and name in self._streams.values():
            name = f"{name}#{len(self._streams)}"
        return self._streams.setdefault(stream, name)

    def submit(
        self,
        destination: Destination | None,
        command: Command,
        its_entry: Entry | None = None,
        paces: bool = False,
    ) -> None:
        """With no destination, it is for the actors. With `paces`, a full batch leaves now."""
        if self.exited:
            self.require_running()
        with self.lock:
            bin = self.bin
            while bin:
                its_destination, free = bin.popleft()
                self._put(its_destination, free)
            if bin.collected or self._collected:
                self._free_collected(destination)
            if its_entry is not None:
                self.history.newest.append(its_entry)
            self._put(destination, command)
            self._unsent_ops += 1
        if not self._flush_due:
            self.flush_soon()
        if paces and self._unsent_ops >= BATCH_OPS:
            self.keep_pace()

    def require_running(self) -> None:
        if self.exited:
            raise RuntimeError("this mesh's tensor engine has exited")
        if self.client.loss is not None:
            self.client.raise_loss()

    def weigh(self, size_bytes: int) -> None:
        self.count(size_bytes // _BYTES_PER_OP)

    def count(self, ops: int) -> None:
        self._unsent_ops += ops

    def cross(self, source: Destination, target: Destination) -> None:
        """Data went from one stream to another, so a fence on the second answers for the first."""
        if source.name != target.name:
            with self.lock:
                upstream = self._upstream.setdefault(target.name, {})
                for name, mark in self._upstream.get(source.name, {}).items():
                    upstream[name] = max(mark, upstream.get(name, 0))
                if source.mesh != target.mesh or source.ranks is not None:
                    mark = upstream[source.name] = next(self.numbers)
                    self._put_everywhere(source.name, Mark(mark))
                upstream.pop(target.name, None)

    def fence(
        self,
        destination: Destination,
        result: int | None,
        fails_fast: bool = False,
        inputs: Refs = (),
        holders: Shape | None = None,
    ) -> Replies:
        """Every rank replies once it has come this far, with the value of `result` if it has one.

        `holders` are the ranks that should have `inputs`, the refs that the result is made from.
        """
        if not self.has_user_groups:
            inputs, holders = (), None  # no rank can be stuck for want of them
        with self.lock:
            fence = Fence(
                next(self.numbers), result, self._marks(destination), fails_fast, inputs, holders
            )
            return self._send(self.client.ask, Run(destination.name, None, [fence]))

    def fence_each(self, destination: Destination, ref: int) -> Sequence[Future[Reply]]:
        """Only the destination's ranks reply, each to a Future of its own, in order of arrival."""
        with self.lock:
            self.flush()
            fence = Fence(next(self.numbers), ref, self._marks(destination))
            batch = Batch([Run(destination.name, None, [fence])], self._retired)
            return self.client.ask(batch, destination.mesh._shape, arrivals=True).arrivals

    def _marks(self, destination: Destination) -> dict[str, int]:
        return dict(self._upstream.get(destination.name, {}))

    def flush_soon(self, delay_s: float = _FLUSH_DELAY_S) -> None:
        if not self._flush_due:
            self._flush_due = True
            try:
                self.client.call_later(delay_s, self._flush_on_time)
            except BaseException:
                self._flush_due = False
                raise

    def flush(self) -> None:
        with self.lock:
            if self._runs or self.bin or self._in_doubt:
                self._send(self.client.tell)

    def keep_pace(self) -> None:
        """Sends the batch, and waits if the ranks are too far behind."""
        if self._window_ops + self._unsent_ops < WINDOW_OPS:
            self.flush()
            return
        self.close_window()
        self.retire()
        while len(self._acks) > WINDOWS_AHEAD_MAX:
            block_on(self._acks[0])
            self.retire()

    def close_window(self, is_last: bool = False) -> Future[Any]:
        with self.lock:
            self._free_collected(None)
            for destination in list(self._collected):  # an ACK wakes every stream anyway
                self._free_collected(destination)
            number = self._retired + len(self._acks) + 1
            ack = self._send(self.client.ask, Run(None, None, [Acknowledge(number, is_last)]))
            self._acks.append(ack)
            self._window_ops = 0
            self.history.close_window()
            return ack

    def retire(self) -> None:
        with self._retiring:
            while self._acks and self._acks[0]._ready():
                replies = self._acks[0].get()
                with self.lock:
                    for reply in replies.values():
                        self.history.learn(reply.reports)
                    self.history.retire_window()
                    self._acks.popleft()
                    self._retired += 1

    def exit(self) -> None:
        if self.exited:
            return
        try:
            self.before_exit()
            self._drain()
        finally:
            self.exited = True
            block_on(self.client.stop())
            self.after_exit()
        self.raise_unseen()

    def _drain(self) -> None:
        ack = self.close_window(is_last=True)
        if self.has_user_groups:
            try:
                block_on(ack, self.client.stop_timeout_s)
            except TimeoutError:
                # A function that raised before its collective leaves the other ranks in it.
                with self.lock:
                    idle = Run(_IDLE_STREAM, None, [Fence(0, None, {})])
                    replies = self.client.ask(Batch([idle], self._retired))
                reports = [it for reply in block_on(replies).values() for it in reply.reports]
                if any(report.had_groups for report in reports):
                    self.history.learn(reports)
                    for _ in self._acks:
                        self.history.retire_window()
                    return
        block_on(ack)
        self.retire()

    def _drain_before_stop(self, then: Callable[[], None]) -> None:
        """For when the actors' owner stops them, and nobody has called `exit`."""
        if self.client.loss is not None or self.exited:
            then()
            return

        def report_unseen() -> None:
            try:
                self.retire()
                for failure in self.history.unseen[:1]:
                    if not failure.seen:
                        report(f"Nobody fetched this:\n{failure.exception(self.client.serializer)}")
            except DeviceException:
                pass
            with self.lock:
                then()

        # On a thread, since the report unpickles a user's exception.
        on_done(self.close_window(is_last=True), partial(self.client.start_thread, report_unseen))

    def raise_unseen(self) -> None:
        """Raises the first failure that nobody has fetched; the rest count as seen with it."""
        unseen = [failure for failure in self.history.unseen if not failure.seen]
        self.history.unseen = []
        if unseen:
            raise unseen[0].exception(self.client.serializer)

    def _flush_on_time(self) -> None:
        self._flush_due = False
        if self._unsent_ops:
            self.flush_soon(_BUSY_FLUSH_DELAY_S)  # more is likely to follow
        self.flush()

    def _put(self, destination: Destination | None, command: Command) -> None:
        if destination is None:
            self._put_everywhere(None, command)
        elif destination is self._destination:
            self._runs[-1].commands.append(command)
        else:
            self._destination = None  # in case Ctrl-C lands between the next two lines
            self._runs.append(Run(destination.name, destination.ranks, [command]))
            self._destination = destination

    def _put_everywhere(self, stream: str | None, command: Command) -> None:
        self._destination = None
        self._runs.append(Run(stream, None, [command]))

    def _free_collected(self, destination: Destination | None) -> None:
        """Only on a destination that is about to have work."""
        while self.bin.collected:
            its_destination, command = self.bin.collected.popleft()
            self._collected.setdefault(its_destination, []).append(command)
        for command in self._collected.pop(destination, ()):
            self._put(destination, command)

    def _send(self, send: Callable[[Batch], T], *last: Run) -> T:
        """After Ctrl-C nobody knows which ranks have a batch, so it goes again, by its number."""
        if self._in_doubt is not None:
            self.client.tell(self._in_doubt)
        while self.bin:
            self._put(*self.bin.popleft())
        runs, number = self._runs, next(self._batches)
        self._in_doubt, self._runs, self._destination = Batch(runs, self._retired, number), [], None
        self._window_ops += self._unsent_ops
        self._unsent_ops = 0
        result = send(Batch([*runs, *last], self._retired, number))
        self._in_doubt = None
        return result
