"""The actor on each proc. It only deals commands out to streams, so it is never busy for long."""

from typing import Any, Final, NamedTuple, cast

from monarch.actor._actor import Actor
from monarch.actor._actor_mesh import ActorMesh
from monarch.actor._decorators import endpoint
from monarch.actor._interface import describe
from monarch.runtime.proc import context
from monarch.runtime.proc.calling import Port
from monarch.runtime.proc.serving import Cell
from monarch.runtime.roster import one_rank
from monarch.tensor_engine._rank import calls, collectives, turns
from monarch.tensor_engine._rank.rank import Countdown, Rank
from monarch.tensor_engine._rank.stream import (
    OWN_HANDLERS,
    AskedFence,
    Handlers,
    Replaying,
    StreamRunner,
)
from monarch.tensor_engine._wire.commands import (
    AbandonGate,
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
    AbandonGate: calls.abandon,
    Reduce: collectives.reduce,
    Transfer: collectives.transfer,
}

_COMMUNICATING: Final = frozenset({Reduce, Transfer, CallFunction, OpenGate})


class _Dealt(NamedTuple):
    commands: dict[str, list[Any]]  # by stream
    turns: list[str]

    def add(self, stream: str, *commands: Any) -> None:
        self.commands.setdefault(stream, []).extend(commands)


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
        work = _Dealt({}, [])
        for run in batch.runs:
            first = run.commands[0]
            if run.stream is None:
                self._command_all(first, work, port)
            elif type(first) is Fence:
                work.add(run.stream, AskedFence(first, port))
            else:
                self._deal(run, work)
        self._rank.turns.extend(work.turns)
        for name, commands in work.commands.items():
            self._stream(name).push(commands)

    @endpoint
    def _monarch_store(self) -> str:
        self._store = self._store or self._proc.backend.devices.open_store()
        return self._store[0]

    def __cleanup__(self, error: Exception | None) -> None:
        self._rank.stop()
        deadline_s = self._proc.backend.now() + _STREAMS_END_S
        for stream in self._streams.values():
            try:
                stream.ended.get(max(0.0, deadline_s - self._proc.backend.now()))
            except TimeoutError:
                # It is inside a user's code, or waits for a peer.
                stream.values.clear()
                self._proc.backend.has_stuck_threads = True
        self._recordings.clear()
        self._rank.queues.clear()
        self._rank.communicators.clear()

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
        rank = self._rank
        if run.ranks is not None and rank.number not in run.ranks.ndslice:
            return
        if _COMMUNICATING.isdisjoint(map(type, run.commands)):
            work.add(run.stream, *run.commands)
            return
        for command in run.commands:
            work.turns.extend(turns.streams_in_turn(command, run.stream, rank))
            if isinstance(command, Transfer) and command.route.sending != command.route.receiving:
                route = command.route
                if rank.number in route.source.ndslice:
                    work.add(route.sending, command._replace(receives=False))
                if rank.number in route.target.ndslice:
                    work.add(route.receiving, command._replace(inputs=(), sends=False))
            else:
                work.add(run.stream, command)

    def _command_all(self, command: Command, work: _Dealt, port: Port[Any]) -> None:
        names = list(dict.fromkeys((*self._streams, *work.commands)))
        if isinstance(command, StoreRecording):
            recording = self._recordings[command.id] = _Dealt({}, [])
            for run in command.runs:
                self._deal(run, recording)
        elif isinstance(command, ForgetRecording):
            self._recordings.pop(command.id, None)
        elif isinstance(command, Replay) and command.recording in self._recordings:
            recording = self._recordings[command.recording]
            work.turns.extend(recording.turns)
            for name, commands in recording.commands.items():
                work.add(name, Replaying(command.seq), *commands, Replaying(0))
        elif isinstance(command, Acknowledge):
            countdown = Countdown(len(names), port, command)
            if not names:
                self._rank.acknowledge(countdown)
            for name in names:
                work.add(name, countdown)
        elif isinstance(command, DropGroup):
            for name in names:
                work.add(name, command)


_INTERFACE: Final = describe(RankActor)
