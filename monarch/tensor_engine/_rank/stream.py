"""One stream of one rank: a thread that runs its commands in order."""

import traceback
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Final

import torch

from monarch.actor._debugging import relayed_var
from monarch.runtime import ids
from monarch.runtime.errors import ProcHalted
from monarch.runtime.proc import Promise, context
from monarch.runtime.util import author_of
from monarch.tensor_engine import _commands as kinds
from monarch.tensor_engine._commands import FREE, INPUTS, OP, OUTPUTS, SEQ, Command, Report
from monarch.tensor_engine._rank import calls, collectives, tensors
from monarch.tensor_engine._rank.groups import Groups

if TYPE_CHECKING:
    from monarch.tensor_engine._rank.actor import RankActor

_ERROR_BYTES_MAX: Final = 1 << 20
_without_modes: Final = torch._C.DisableTorchFunction  # such as one that a remote function left on


_running_var: ContextVar["StreamRunner"] = ContextVar("monarch_stream")
running_stream: Final = _running_var.get  # for a remote function


class _Stopped(BaseException):
    pass


class StreamRunner:
    def __init__(self, actor: "RankActor", name: str) -> None:
        backend = actor.proc.backend
        self.actor = actor
        self.name = name
        self.values: dict[int, Any] = {}
        self.mark = 0
        self.profile: Any = None
        self.bell = backend.doorbell()
        self.ended: Promise[None] = Promise(backend, f"stream {name} to end")
        self.groups: Groups = Groups(self)
        self._observer = backend.observer
        self._work: deque[list[Command]] = deque()
        self._replaying = 0
        backend.start_thread(f"stream {name}[{actor.rank}]", self._main)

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
        for listener in self.actor.on_results:
            listener(self, name, results)

    def fail(self, command: Command, error: BaseException | None, mutated: Sequence[int]) -> None:
        """With no error, an input had failed. What it would have written is spoiled either way."""
        if isinstance(error, ProcHalted | _Stopped | collectives.PeersStranded):
            raise error
        for ref in command[OUTPUTS]:
            self.values.pop(ref, None)
        for index in mutated:
            self._spoil(command[INPUTS][index])
        if error is not None:
            actor, seq = self.actor, command[SEQ]
            packed = actor.proc.serializer.pack_error(error, "", _ERROR_BYTES_MAX)
            frames = [
                (frame.filename, frame.lineno, frame.name, frame.line)
                for frame in traceback.extract_tb(error.__traceback__)
                if not author_of(frame.filename).is_monarch and frame.filename != "<string>"
            ]
            had_groups = command[0] in (kinds.CALL, kinds.GATE) and bool(command[4].groups)
            facts = (actor.rank, actor.cell.id, packed, frames, had_groups)
            actor.note(Report(self._replaying or seq, seq, *facts))

    def give(self, queue: int, value: object) -> None:
        self.device.settle()
        with self.actor.proc.mailbox.lock:
            self.actor.queues.setdefault(queue, deque()).append((value, self.device.record_event()))
        self.actor.wake_streams()

    def take(self, queue: int, what: str) -> Any:
        queues = self.actor.queues
        self._wait_until(lambda: queue in queues, what)
        with self.actor.proc.mailbox.lock:
            value, event = queues[queue].popleft()
            if not queues[queue]:
                del queues[queue]
        self.device.wait_event(event)
        return value

    def _main(self) -> None:
        actor = self.actor
        context.instance_var.set(actor.cell)
        relayed_var.set(True)
        _running_var.set(self)
        try:
            local_rank = ids.rank_of(actor.proc.id) % actor.cell.roster.procs.per_host
            self.device = actor.proc.backend.devices.queue(self.name, local_rank)
            while True:
                self._wait_until(lambda: bool(self._work), None)
                self._run(self._work.popleft())
        except _Stopped:
            self.groups.abort()  # a kernel may be waiting for a dead peer
            self.values.clear()
            self.groups.close()
        except Exception as error:
            actor.cell.fail(error, f"stream {self.name}")
        with actor.proc.mailbox.lock:
            self.ended.resolve()

    def _wait_until(self, ready: Callable[[], bool], reason: str | None) -> None:
        if reason is not None or not ready():
            self.device.settle()
        while not self.actor.stopped:
            if ready():
                return
            self.bell.wait(None, reason)
        raise _Stopped

    def _run(self, commands: list[Command]) -> None:
        values = self.values
        for command in commands:
            kind = command[0]
            if kind == OP:
                self._op(command)
            elif kind == FREE:
                for ref in command[2]:
                    values.pop(ref, None)
            elif self.actor.stopped:
                raise _Stopped
            else:
                _HANDLERS[kind](self, command)

    def _op(self, command: Command) -> None:
        _, seq, inputs, outputs, kernel, scalars = command
        values, device = self.values, self.device
        try:
            operands = [values[ref] for ref in inputs]
        except KeyError:
            self.fail(command, None, kernel.mutated)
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
                    if kernel.positions is None and not self.actor.on_results:
                        layout = kernel.outputs[0][0]
                        if result.stride() == layout.strides and result.dtype is layout.dtype:
                            values[outputs[0]] = result
                            return
                    results = tensors.results_of(kernel, result)
            self.keep(kernel.name, outputs, results)
        except Exception as error:
            self.fail(command, error, kernel.mutated)

    def _spoil(self, ref: int) -> None:
        value = self.values.pop(ref, None)
        if isinstance(value, torch.Tensor):
            storage = tensors.storage_id(value)
            for other, alias in list(self.values.items()):
                if isinstance(alias, torch.Tensor) and tensors.storage_id(alias) == storage:
                    del self.values[other]

    def _alias(self, command: Command) -> None:
        for source, ref in zip(command[INPUTS], command[OUTPUTS], strict=True):
            if (value := self.values.get(source)) is not None:
                self.values[ref] = value.detach() if isinstance(value, torch.Tensor) else value

    def _data(self, command: Command) -> None:
        *_, layout, data = command
        try:
            self.keep("tensor", command[OUTPUTS], [tensors.from_bytes(layout, data, self.device)])
        except Exception as error:
            self.fail(command, error, ())

    def _rank(self, command: Command) -> None:
        *_, shape, dims = command
        coordinates, position = shape.coordinates(self.actor.rank), 0
        for dim in dims:
            position = position * shape.extent[dim] + coordinates[dim]
        self.keep("rank", command[OUTPUTS], [torch.tensor(position, device="cpu")])

    def _give(self, command: Command) -> None:
        ref, queue = command[INPUTS]
        self.give(queue, self.values.get(ref))

    def _take(self, command: Command) -> None:
        *lent, queue = command[INPUTS]
        value = self.take(queue, "a borrow to be returned" if lent else "a borrowed Tensor")
        if value is not None:
            self.values.update(dict.fromkeys(command[OUTPUTS], value))
        elif command[-1]:
            self._spoil(lent[0])

    def _mark(self, command: Command) -> None:
        self.mark = command[SEQ]
        self.actor.wake_streams()

    def _fence(self, command: Command) -> None:
        _, _, inputs, (ref,), marks, fails_fast, holders, port = command
        actor = self.actor
        marked = [(actor.stream(name), mark) for name, mark in marks.items()]
        self._wait_until(lambda: all(it.mark >= mark for it, mark in marked), "other streams")
        self.device.finish()
        is_holder = holders is not None and actor.rank in holders.ndslice
        lacks_input = is_holder and any(it not in self.values for it in inputs)

        def is_decisive(report: Report) -> bool:
            return (fails_fast and report.seq == ref) or (lacks_input and report.had_groups)

        try:
            actor.reply(port, self.values.pop(ref, []), is_decisive)
        except Exception as error:  # the result cannot be pickled
            self.fail((kinds.FENCE, ref, (), ()), error, ())
            actor.reply(port, [], is_decisive)

    def _ack(self, command: Command) -> None:
        self.device.settle()
        self.device.finish()
        self.actor.acknowledge(command[-1])

    def _begin_replay(self, command: Command) -> None:
        self._replaying = command[SEQ]


_HANDLERS: Final[dict[int, Callable[[StreamRunner, Command], None]]] = {
    kinds.ALIAS: StreamRunner._alias,
    kinds.DATA: StreamRunner._data,
    kinds.RANK: StreamRunner._rank,
    kinds.CALL: calls.call,
    kinds.GATE: calls.gate,
    kinds.REDUCE: collectives.reduce,
    kinds.TRANSFER: collectives.transfer,
    kinds.GIVE: StreamRunner._give,
    kinds.TAKE: StreamRunner._take,
    kinds.MARK: StreamRunner._mark,
    kinds.FENCE: StreamRunner._fence,
    kinds.ACK: StreamRunner._ack,
    kinds.REPLAYING: StreamRunner._begin_replay,
    kinds.DROP_GROUP: lambda stream, command: stream.groups.drop(command[-1]),
}
