"""The actor on each proc. It only deals commands out to streams, so it is never busy for long."""

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Final, cast

from monarch.actor._actor import Actor
from monarch.actor._actor_mesh import ActorMesh
from monarch.actor._decorators import endpoint
from monarch.actor._interface import describe
from monarch.runtime import ids, messages
from monarch.runtime.proc import context
from monarch.runtime.proc.calling import Port
from monarch.runtime.roster import one_rank
from monarch.tensor_engine._commands import (
    ACK,
    DROP_GROUP,
    FENCE,
    KIND,
    RECORDING,
    REPLAY,
    REPLAYING,
    SEQ,
    Command,
    Report,
    Run,
)
from monarch.tensor_engine._rank.ledger import Ledger
from monarch.tensor_engine._rank.stream import StreamRunner

if TYPE_CHECKING:
    from monarch.runtime.proc.serving import Cell

_STREAMS_END_S: Final = 0.5


class Countdown:
    def __init__(self, count: int, port: Port[Any], number: int) -> None:
        self.count = count
        self.port = port
        self.number = number


class RankActor(Actor):
    def __init__(self) -> None:
        self.cell = cast("Cell", context.instance_var.get())
        self.proc = self.cell.proc
        self.rank = ids.rank_of(self.proc.id)
        self.streams: dict[str, StreamRunner] = {}
        self.queues: dict[int, deque[Any]] = {}  # between streams
        self.stopped = False
        self.on_results: list[Any] = []  # each is given the stream, an op's name and its results
        self.ledger: Ledger | None = None
        self._reports: dict[int, Report] = {}  # by seq
        self._acked_in: dict[int, int] = {}  # the acknowledgement that first held each
        self._batches = 0
        self._recordings: dict[int, dict[str, list[Command]]] = {}
        self._store: tuple[str, object] | None = None

    @endpoint(explicit_response_port=True)
    def _monarch_run(self, port: Port[Any], runs: list[Run], retired: int, number: int) -> None:
        if 0 < number <= self._batches:
            return
        self._batches = number or self._batches
        if self._acked_in:
            self._forget(retired)
        work: dict[str, list[Command]] = {}
        for run in runs:
            if run[0] is None:
                self._command_all(run[2][0], work, port)
            elif run[2][0][KIND] == FENCE:
                work.setdefault(run[0], []).append((*run[2][0], port))
            else:
                self._deal(run, work)
        for name, commands in work.items():
            self.stream(name).push(commands)

    @endpoint
    def _monarch_store(self) -> str:
        self._store = self._store or self.proc.backend.devices.open_store()
        return self._store[0]

    def __cleanup__(self, error: Exception | None) -> None:
        self.stopped = True
        self.wake_streams()
        deadline_s = self.proc.backend.now() + _STREAMS_END_S
        for stream in self.streams.values():
            try:
                stream.ended.get(max(0.0, deadline_s - self.proc.backend.now()))
            except TimeoutError:
                # It is inside a user's code, or waits for a peer.
                stream.values.clear()
                stream.groups.abort()
                self.proc.backend.has_stuck_threads = True
        self._recordings.clear()
        self.queues.clear()

    # The rest of the public methods serve the streams, on their threads.

    def stream(self, name: str) -> StreamRunner:
        with self.proc.mailbox.lock:
            if name not in self.streams:
                self.streams[name] = StreamRunner(self, name)
            return self.streams[name]

    def wake_streams(self) -> None:
        for stream in list(self.streams.values()):
            stream.bell.ring()

    def store_address(self) -> str:
        roster = self.cell.roster
        first: Any = ActorMesh(self.proc, roster, one_rank(roster.shape.ndslice[0]), _INTERFACE)
        address: str = first._monarch_store.call_one().get()
        return address

    def note(self, report: Report) -> None:
        self._reports.setdefault(report.seq, report)

    def reply(
        self, port: Port[Any], values: list[Any], is_decisive: Callable[[Report], bool]
    ) -> None:
        reports = list(self._reports.values())
        status = messages.RAISED if any(map(is_decisive, reports)) else messages.VALUE
        port._send(status, self.proc.serializer.dumps((reports, values)))

    def acknowledge(self, countdown: Countdown) -> None:
        with self.proc.mailbox.lock:
            countdown.count -= 1
            if countdown.count > 0:
                return
            for seq in list(self._reports):
                self._acked_in.setdefault(seq, countdown.number)
        self.reply(countdown.port, [], lambda _: False)

    def _forget(self, retired: int) -> None:
        with self.proc.mailbox.lock:
            for seq in [seq for seq, number in self._acked_in.items() if number <= retired]:
                del self._acked_in[seq], self._reports[seq]

    def _deal(self, run: Run, work: dict[str, list[Command]]) -> None:
        name, shape, commands = run
        assert name is not None
        if shape is None or self.rank in shape.ndslice:
            work.setdefault(name, []).extend(commands)

    def _command_all(self, command: Command, work: dict[str, list[Command]], port: Any) -> None:
        kind, names = command[KIND], list(dict.fromkeys((*self.streams, *work)))
        if kind == RECORDING:
            id, runs = command[-2:]
            self._recordings.pop(id, None)
            for run in runs or ():
                self._deal(run, self._recordings.setdefault(id, {}))
        elif kind == REPLAY:
            for name, commands in self._recordings.get(command[-1], {}).items():
                replay = [(REPLAYING, command[SEQ]), *commands, (REPLAYING, 0)]
                work.setdefault(name, []).extend(replay)
        elif kind in (ACK, DROP_GROUP):
            if kind == ACK:
                command = (*command, Countdown(len(names), port, command[SEQ]))
                if not names:
                    self.acknowledge(command[-1])
            for name in names:
                work.setdefault(name, []).append(command)


_INTERFACE: Final = describe(RankActor)
