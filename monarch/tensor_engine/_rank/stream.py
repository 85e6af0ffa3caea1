"""One stream of one rank: a thread that runs its commands in order.

It holds values by ref. A command that raises is reported, and leaves no value for its outputs or
for any alias of what it writes. A command that lacks an input does the same, without a report.
Either way the stream goes on; only an error in the engine itself, `PeersStranded` or a ruined GPU
ends it.

A stream waits for another only at a `Take`, at a `Fence`, or for its turn to communicate.
"""

import contextlib
import math
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Final, NamedTuple

import torch
import torch.distributed as dist

from monarch.actor._debugging import relayed_var
from monarch.runtime.errors import DIED, Cause, ProcHalted, format_traceback
from monarch.runtime.proc import Promise, context, on_done
from monarch.runtime.proc.calling import Port
from monarch.runtime.seam import DeviceQueue
from monarch.runtime.util import author_of
from monarch.tensor_engine._errors import describe_ruin
from monarch.tensor_engine._rank import tensors
from monarch.tensor_engine._rank.groups import Groups, may_be_a_peers_death, stranding
from monarch.tensor_engine._rank.rank import Countdown, PeersStranded, Rank
from monarch.tensor_engine._wire.commands import (
    Alias,
    CallFunction,
    Command,
    DropGroup,
    ErrorFrame,
    ErrorReport,
    Fence,
    Free,
    Give,
    MakeCoordinate,
    Mark,
    OpenGate,
    PlainOp,
    RunKernel,
    Take,
    Upload,
    Work,
)

_ERROR_BYTES_MAX: Final = 1 << 20
_NEWS_OF_DEATH_S: Final = 0.1  # it nearly always comes sooner, which spares a roll call
_without_modes: Final = torch._C.DisableTorchFunction  # such as one that a remote function left on


_running_var: ContextVar["StreamRunner"] = ContextVar("monarch_stream")
running_stream: Final = _running_var.get  # for a remote function


class _Stopped(BaseException):
    pass


class _Ruined(Exception):
    """The command with this seq found that a kernel had failed."""


class AskedFence(NamedTuple):
    fence: Fence
    port: Port[Any]


class Replaying(NamedTuple):
    """Failures count against this seq, until one comes with a seq of 0."""

    seq: int


Handlers = dict[type, Callable[["StreamRunner", Any], None]]


class StreamRunner:
    def __init__(self, rank: Rank, name: str, handlers: Handlers) -> None:
        backend = rank.proc.backend
        self.rank = rank
        self.name = name
        self.values: dict[int, Any] = {}
        self.device: DeviceQueue  # its thread sets it
        self.profile: Any = None
        self.bell = backend.doorbell()
        self.ended: Promise[None] = Promise(backend, f"stream {name} to end")
        self.groups: Groups = Groups(self)
        self._observer = backend.observer
        self._work: deque[list[Command]] = deque()
        self._replaying = 0
        self._handlers = handlers
        backend.start_thread(f"stream {name}[{rank.number}]", self._main)

    def push(self, commands: list[Command]) -> None:
        self._work.append(commands)
        self.bell.ring()

    def starting(self, name: str, seq: int, kernel: object = None) -> None:
        self.meet_faults(name)
        if self.device.charge is not None:
            self.device.charge(name, seq, kernel)

    def meet_faults(self, name: str) -> None:
        if self._observer is not None:
            self._observer.op_started(name)

    def keep(self, name: str, refs: Sequence[int], results: Sequence[Any]) -> None:
        self.values.update(zip(refs, results, strict=True))
        for listener in self.rank.on_results:
            listener(self, name, results)

    def fail(self, command: Work, error: BaseException | None, mutated: Sequence[int]) -> None:
        """With no error, an input had failed. What it would have written is spoiled either way."""
        if isinstance(error, ProcHalted | _Stopped | PeersStranded | _Ruined):
            raise error
        had_groups = isinstance(command, CallFunction | OpenGate) and bool(command.task.groups)
        if error is not None and self.device.is_ruined():
            raise _Ruined(command.seq) from error
        if had_groups and self.device.is_gpu and isinstance(error, dist.DistBackendError):
            raise stranding(error) from error
        if may_be_a_peers_death(error) and not self._all_ranks_live():
            raise PeersStranded("another rank has ended") from error
        for ref in command.outputs:
            self.values.pop(ref, None)
        for index in mutated:
            self._spoil(command.inputs[index])
        if error is not None:
            self._report(command.seq, error, had_groups)

    def give(self, queue: int, value: object) -> None:
        self.device.settle()
        with self.rank.proc.mailbox.lock:
            self.rank.queues.setdefault(queue, deque()).append((value, self.device.record_event()))
        self.rank.wake_streams()

    def take(self, queue: int, what: str) -> Any:
        queues = self.rank.queues
        self._wait_until(lambda: queue in queues, what)
        with self.rank.proc.mailbox.lock:
            value, event = queues[queue].popleft()
            if not queues[queue]:
                del queues[queue]
        self.device.wait_event(event)
        return value

    @contextlib.contextmanager
    def turn(self, is_needed: bool) -> Iterator[None]:
        """Surrounds each launch that `turns.streams_in_turn` has counted."""
        turns = self.rank.turns
        if is_needed:
            self._wait_until(lambda: turns[0] == self.name, "its turn to communicate")
        yield  # an exception here ends the engine, so nobody else may launch
        if is_needed:
            turns.popleft()
            self.rank.wake_streams()

    def finish(self) -> None:
        """Waits for its work on the device, and raises unless the results can be trusted."""
        self.device.finish()
        if self.rank.stopped:  # its collectives were cut short
            raise _Stopped
        self.rank.require_sound_groups()

    def _all_ranks_live(self) -> bool:
        """If one has died, the controller stops this one meanwhile, and blames the right rank."""
        rank = self.rank
        patience_s = rank.proc.settings.message_delivery_timeout
        self._wait_at_most(_NEWS_OF_DEATH_S, lambda: False)
        with rank.proc.mailbox.lock:
            roll = rank.call_roll()
            on_done(roll, self.bell.ring)
        self._wait_at_most(patience_s, roll._ready)
        if roll._ready() and roll.exception() is not None:
            self._wait_at_most(patience_s, lambda: False)
            return False
        return True

    def _wait_at_most(self, timeout_s: float, ready: Callable[[], bool]) -> None:
        now = self.rank.proc.backend.now
        deadline_s = now() + timeout_s
        while not self.rank.stopped:
            if ready() or not self.bell.wait(max(0.0, deadline_s - now()), "news of its peers"):
                return
        raise _Stopped

    def _main(self) -> None:
        rank = self.rank
        context.instance_var.set(rank.cell)
        relayed_var.set(True)
        _running_var.set(self)
        try:
            local_rank = rank.number % rank.cell.roster.procs.per_host
            self.device = rank.proc.backend.devices.queue(self.name, local_rank)
            if self.device.capacity_bytes < math.inf and rank.ledger is None:
                rank.start_ledger(self.device.shapes_only, self.device.capacity_bytes)
            while True:
                self._wait_until(lambda: bool(self._work), None)
                self._run(self._work.popleft())
        except _Stopped:
            pass
        except Exception as error:
            with contextlib.suppress(_Stopped):
                self._end_engine(error)
        self.values.clear()
        self.groups.close()
        with rank.proc.mailbox.lock:
            self.ended.resolve()

    def _end_engine(self, error: Exception) -> None:
        rank, proc = self.rank, self.rank.proc
        if rank.stopped:
            return
        if hasattr(self, "device") and self.device.is_ruined():
            # The proc ends too, so that `replace_failed` gives a fresh one.
            seq = error.args[0] if isinstance(error, _Ruined) else 0
            first = error.__cause__ or error
            cause = Cause(DIED, describe_ruin(first, seq), format_traceback(first))
            proc.backend.has_stuck_threads = True
            (rank.cell if proc.id == proc.controller else proc.root).end(cause)
            return
        if may_be_a_peers_death(error):
            self._all_ranks_live()
        rank.cell.fail(error, f"stream {self.name}")

    def _wait_until(self, ready: Callable[[], bool], reason: str | None) -> None:
        if reason is not None or not ready():
            self.device.settle()
        while not self.rank.stopped:
            if ready():
                return
            self.bell.wait(None, reason)
        raise _Stopped

    def _run(self, commands: list[Any]) -> None:
        values = self.values
        for command in commands:
            kind = type(command)
            if kind is tuple:
                self._op(command)
            elif kind is int:
                values.pop(command, None)
            elif self.rank.stopped:
                raise _Stopped
            else:
                self._handlers[kind](self, command)

    def _op(self, command: PlainOp) -> None:
        seq, inputs, outputs, kernel, scalars = command
        values, device = self.values, self.device
        try:
            operands = [values[ref] for ref in inputs]
        except KeyError:
            self.fail(RunKernel._make(command), None, kernel.mutated)
            return
        try:
            if self._observer is not None:
                self.starting(kernel.name, seq, kernel)
            with _without_modes():
                if device.shapes_only and kernel.uses_cuda:
                    results = tensors.pretend(kernel, operands, device)
                elif kernel.is_random and kernel.uses_cuda:
                    with device.drawing():
                        results = tensors.results_of(
                            kernel, kernel.run(operands, scalars, device.cuda)
                        )
                else:
                    result = kernel.run(operands, scalars, device.cuda)
                    if kernel.positions is None and not self.rank.on_results:
                        layout = kernel.outputs[0].layout
                        assert layout is not None
                        if result.stride() == layout.strides and result.dtype is layout.dtype:
                            values[outputs[0]] = result
                            return
                    results = tensors.results_of(kernel, result)
            self.keep(kernel.name, outputs, results)
        except Exception as error:
            self.fail(RunKernel._make(command), error, kernel.mutated)

    def _report(self, seq: int, error: BaseException, had_groups: bool) -> None:
        rank = self.rank
        packed = rank.proc.serializer.pack_error(error, "", _ERROR_BYTES_MAX)
        frames = [
            ErrorFrame(frame.filename, frame.lineno, frame.name, frame.line)
            for frame in traceback.extract_tb(error.__traceback__)
            if not author_of(frame.filename).is_monarch and frame.filename != "<string>"
        ]
        facts = (rank.number, rank.cell.id, packed, frames, had_groups)
        rank.note(ErrorReport(self._replaying or seq, seq, *facts))

    def _spoil(self, ref: int) -> None:
        value = self.values.pop(ref, None)
        if isinstance(value, torch.Tensor):
            storage = tensors.storage_id(value)
            for other, alias in list(self.values.items()):
                if isinstance(alias, torch.Tensor) and tensors.storage_id(alias) == storage:
                    del self.values[other]

    def _free(self, command: Free) -> None:
        for ref in command.refs:
            self.values.pop(ref, None)

    def _alias(self, command: Alias) -> None:
        for source, ref in zip(command.inputs, command.outputs, strict=True):
            if (value := self.values.get(source)) is not None:
                self.values[ref] = value.detach() if isinstance(value, torch.Tensor) else value

    def _upload(self, command: Upload) -> None:
        layout, data = command.layout, command.data
        try:
            self.keep("tensor", command.outputs, [tensors.from_bytes(layout, data, self.device)])
        except Exception as error:
            self.fail(command, error, ())

    def _make_coordinate(self, command: MakeCoordinate) -> None:
        shape, dims = command.shape, command.dims
        coordinates, position = shape.coordinates(self.rank.number), 0
        for dim in dims:
            position = position * shape.extent[dim] + coordinates[dim]
        self.keep("rank", command.outputs, [torch.tensor(position, device="cpu")])

    def _give(self, command: Give) -> None:
        (ref,) = command.inputs
        self.give(command.queue, self.values.get(ref))

    def _take(self, command: Take) -> None:
        lent, queue = command.inputs, command.queue
        value = self.take(queue, "a borrow to be returned" if lent else "a borrowed Tensor")
        if value is not None:
            self.values.update(dict.fromkeys(command.outputs, value))
        elif command.spoils:
            self._spoil(lent[0])

    def _mark(self, command: Mark) -> None:
        self.rank.marks[self.name] = command.seq
        self.rank.wake_streams()

    def _fence(self, command: AskedFence) -> None:
        fence, port = command
        rank, result = self.rank, fence.result
        marks = fence.marks.items()
        self._wait_until(
            lambda: all(rank.marks.get(it, 0) >= n for it, n in marks), "other streams"
        )
        self.finish()
        is_holder = fence.holders is not None and rank.number in fence.holders.ndslice
        lacks_input = is_holder and any(it not in self.values for it in fence.inputs)

        def is_decisive(report: ErrorReport) -> bool:
            return (fence.fails_fast and report.seq == result) or (
                lacks_input and report.had_groups
            )

        if result is None:
            rank.reply(port, [], is_decisive)
            return
        try:
            rank.reply(port, self.values.pop(result, []), is_decisive)
        except Exception as error:  # the result cannot be pickled
            self._report(result, error, had_groups=False)
            rank.reply(port, [], is_decisive)

    def _ack(self, command: Countdown) -> None:
        self.device.settle()
        if command.is_last and self.groups.has_users:
            self.device.synchronize()  # for collectives that a user's code has not waited for
        self.finish()
        self.rank.acknowledge(command)

    def _begin_replay(self, command: Replaying) -> None:
        self._replaying = command.seq


# For the commands that need nothing but the stream.
OWN_HANDLERS: Final[Handlers] = {
    Free: StreamRunner._free,
    Alias: StreamRunner._alias,
    Upload: StreamRunner._upload,
    MakeCoordinate: StreamRunner._make_coordinate,
    Give: StreamRunner._give,
    Take: StreamRunner._take,
    Mark: StreamRunner._mark,
    AskedFence: StreamRunner._fence,
    Countdown: StreamRunner._ack,
    Replaying: StreamRunner._begin_replay,
    DropGroup: lambda stream, command: stream.groups.drop(command.id),
}
