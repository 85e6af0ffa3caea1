"""The actor on each proc. It only deals commands out to streams, so it is never busy for long."""

from typing import Any, Final, cast

from monarch.actor._actor import Actor
from monarch.actor._actor_mesh import ActorMesh
from monarch.actor._decorators import endpoint
from monarch.actor._interface import describe
from monarch.runtime.proc import context
from monarch.runtime.proc.calling import Port
from monarch.runtime.proc.serving import Cell
from monarch.runtime.roster import one_rank
from monarch.tensor_engine._rank import calls, collectives
from monarch.tensor_engine._rank.rank import Countdown, Rank
from monarch.tensor_engine._rank.stream import (
    OWN_HANDLERS,
    AskedFence,
    Handlers,
    Replaying,
    StreamRunner,
)
from monarch.tensor_engine._wire.commands import (
    Acknowledge,
    Batch,
    CallFunction,
    Command,
    DropGroup,
    Fence,
    ForgetRecording,
    OpenGate,
    Reduce,
    Replay,
    Run,
    StoreRecording,
    Transfer,
)

_STREAMS_END_S: Final = 0.5
_HANDLERS: Final[Handlers] = OWN_HANDLERS | {
    CallFunction: calls.call,
    OpenGate: calls.gate,
    Reduce: collectives.reduce,
    Transfer: collectives.transfer,
}

_Dealt = dict[str, list[Any]]  # commands, by stream


class RankActor(Actor):
    def __init__(self) -> None:
        self._streams: dict[str, StreamRunner] = {}
        cell = cast(Cell, context.instance_var.get())
        self._rank = Rank(cell, self._streams, self._store_address)
        self._proc = cell.proc
        self._batches = 0
        self._recordings: dict[int, _Dealt] = {}
        self._store: tuple[str, object] | None = None

    @endpoint(explicit_response_port=True)
    def _monarch_run(self, port: Port[Any], batch: Batch) -> None:
        if 0 < batch.number <= self._batches:
            return
        self._batches = batch.number or self._batches
        self._rank.forget_reports(batch.retired)
        work: _Dealt = {}
        for run in batch.runs:
            first = run.commands[0]
            if run.stream is None:
                self._command_all(first, work, port)
            elif type(first) is Fence:
                work.setdefault(run.stream, []).append(AskedFence(first, port))
            else:
                self._deal(run, work)
        for name, commands in work.items():
            self._stream(name).push(commands)

    @endpoint
    def _monarch_store(self) -> str:
        self._store = self._store or self._proc.backend.devices.open_store()
        return self._store[0]

    def __cleanup__(self, error: Exception | None) -> None:
        self._rank.stopped = True
        self._rank.wake_streams()
        deadline_s = self._proc.backend.now() + _STREAMS_END_S
        for stream in self._streams.values():
            try:
                stream.ended.get(max(0.0, deadline_s - self._proc.backend.now()))
            except TimeoutError:
                # It is inside a user's code, or waits for a peer.
                stream.values.clear()
                stream.groups.abort()
                self._proc.backend.has_stuck_threads = True
        self._recordings.clear()
        self._rank.queues.clear()

    def _stream(self, name: str) -> StreamRunner:
        with self._proc.mailbox.lock:
            if name not in self._streams:
                self._streams[name] = StreamRunner(self._rank, name, _HANDLERS)
            return self._streams[name]

    def _store_address(self) -> str:
        roster = self._rank.cell.roster
        first: Any = ActorMesh(self._proc, roster, one_rank(roster.shape.ndslice[0]), _INTERFACE)
        address: str = first._monarch_store.call_one().get()
        return address

    def _deal(self, run: Run, work: _Dealt) -> None:
        assert run.stream is not None
        if run.ranks is None or self._rank.number in run.ranks.ndslice:
            work.setdefault(run.stream, []).extend(run.commands)

    def _command_all(self, command: Command, work: _Dealt, port: Port[Any]) -> None:
        names = list(dict.fromkeys((*self._streams, *work)))
        if isinstance(command, StoreRecording):
            recording = self._recordings[command.id] = {}
            for run in command.runs:
                self._deal(run, recording)
        elif isinstance(command, ForgetRecording):
            self._recordings.pop(command.id, None)
        elif isinstance(command, Replay):
            for name, commands in self._recordings.get(command.recording, {}).items():
                replay = [Replaying(command.seq), *commands, Replaying(0)]
                work.setdefault(name, []).extend(replay)
        elif isinstance(command, Acknowledge):
            countdown = Countdown(len(names), port, command.number)
            if not names:
                self._rank.acknowledge(countdown)
            for name in names:
                work.setdefault(name, []).append(countdown)
        elif isinstance(command, DropGroup):
            for name in names:
                work.setdefault(name, []).append(command)


_INTERFACE: Final = describe(RankActor)
