"""Users' code on a stream: remote functions, and calls of actors that are given Tensors."""

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch.utils._pytree import tree_map_only

from monarch.runtime.messages import INTERNAL
from monarch.runtime.proc.pickling import supplying
from monarch.runtime.proc.serving import Gates
from monarch.shape import Shape
from monarch.tensor_engine._rank import groups as process_groups
from monarch.tensor_engine._rank import tensors, turns
from monarch.tensor_engine._rank.stream import StreamRunner
from monarch.tensor_engine._wire.commands import (
    FETCH,
    KEEP,
    PROBE,
    AbandonGate,
    CallFunction,
    GroupSlot,
    OpenGate,
    Task,
)
from monarch.tensor_engine._wire.layout import Predicted, layout_of
from monarch.tensor_engine._wire.trees import Opaque, describe, in_order

_KEPT = (torch.Tensor, Opaque)


class Dim(NamedTuple):
    name: str
    rank: int
    size: int
    members: list[int]


class MeshView:
    """What a mesh among a function's arguments arrives as."""

    def __init__(self, shape: Shape, rank: int) -> None:
        inside = rank in shape.ndslice
        self.dims = {
            name: Dim(
                name,
                index,
                shape.extent[name],
                [*process_groups.members_along(shape, (name,), rank)],
            )
            for name, index in (shape.coordinates(rank) if inside else {}).items()
        }


def _supply(rank: int, values: Sequence[Any], groups: Sequence[Any], key: Any) -> Any:
    if isinstance(key, Shape):
        return MeshView(key, rank)
    return groups[key.position] if isinstance(key, GroupSlot) else values[key]


def _present(stream: StreamRunner, task: Task, values: Sequence[Any]) -> list[Any]:
    """Aliases, so that code which reshapes its argument in place leaves ours alone."""
    given = [
        it if layout is None else it.detach()
        for it, layout in zip(values, task.inputs, strict=True)
    ]
    for value, layout in zip(given, task.inputs, strict=True):
        if layout is not None and layout.cuda:
            stream.device.present(value)
    return given


def call(stream: StreamRunner, command: CallFunction) -> None:
    with stream.turn(turns.may_launch(command, stream.rank)):
        _call(stream, command)


def _call(stream: StreamRunner, command: CallFunction) -> None:
    seq, task, purpose, payload = command.seq, command.task, command.purpose, command.payload
    values = [stream.values.get(ref) for ref in command.inputs]
    if purpose != PROBE and any(value is None for value in values):
        stream.fail(command, None, task.mutated)
        if task.groups:
            _keep_peers_company(stream, command, values)
        return
    try:
        if purpose == PROBE:
            stream.values[command.outputs[0]] = [_probe(stream, task, values, payload)]
            return
        tensors.require_forms(values, task.inputs)
        is_op = task.name != FETCH and not task.name.startswith(INTERNAL)
        if is_op:
            stream.starting(task.name, seq)
        stream.device.settle()
        with stream.device.meeting(task.name, seq) if is_op else contextlib.nullcontext():
            groups = [stream.groups.for_user(spec) for spec in task.groups]
            result = _run(stream, _present(stream, task, values), groups, payload)
        if purpose == KEEP:
            _keep(stream, task, values, command.outputs, result)
        else:
            to_host = partial(tensors.to_host, queue=stream.device)
            stream.values[command.outputs[0]] = [tree_map_only(torch.Tensor, to_host, result)]
    except BaseException as error:
        stream.fail(command, error, task.mutated)


def _keep_peers_company(stream: StreamRunner, command: CallFunction, values: list[Any]) -> None:
    """The other ranks may be waiting in its collectives, so it runs on zeros."""
    seq, task, payload = command.seq, command.task, command.payload
    try:
        for index, layout in enumerate(task.inputs):
            if layout is not None and values[index] is None:
                values[index] = layout.zeros(tensors.device_for(layout, stream.device))
        with stream.device.meeting(task.name, seq):
            groups = [stream.groups.for_user(spec) for spec in task.groups]
            _run(stream, _present(stream, task, values), groups, payload)
    except Exception as error:
        stream.fail(command, error, task.mutated)


def _run(stream: StreamRunner, values: list[Any], groups: list[Any], payload: Any) -> Any:
    if not isinstance(payload, bytes):  # a replay needs it again, unchanged
        payload = [part if isinstance(part, bytes) else bytearray(part) for part in payload]
    with supplying(partial(_supply, stream.rank.number, values, groups)):
        function, args, kwargs = stream.rank.proc.serializer.loads(payload)
    try:
        with stream.groups.with_default() if groups else contextlib.nullcontext():
            return function(*args, **kwargs)
    finally:
        for device in ("cpu", "cuda") if torch._C._is_any_autocast_enabled() else ():
            torch.set_autocast_enabled(device, False)  # or it would change the ops that follow


def _probe(stream: StreamRunner, task: Task, values: list[Any], payload: Any) -> Any:
    """On copies, or on zeros where a value is not here yet, and with the generator put back."""
    copies: dict[int, Any] = {}
    for index, (value, layout) in enumerate(zip(values, task.inputs, strict=True)):
        if layout is None and value is None:
            raise RuntimeError(f"{task.name} needs a propagator, as its OpaqueRef has no value")
        if layout is not None and value is None:
            values[index] = layout.zeros(tensors.device_for(layout, stream.device))
        elif layout is not None:
            if (storage := tensors.storage_id(value)) not in copies:
                size = value.untyped_storage().nbytes() // value.element_size()
                copies[storage] = value.as_strided((size,), (1,), 0).clone()
            values[index] = layout.over(copies[storage])
    given = _present(stream, task, values)
    groups = [stream.groups.inert(spec) for spec in task.groups]
    try:
        with stream.device.keeping_generators():
            result = _run(stream, given, groups, payload)
    finally:
        for group in groups:
            process_groups.forget(group)
    sources = [_identity(value) for value in given]
    fresh: dict[int, int] = {}

    def predict(value: Any) -> Predicted:
        is_tensor, its = isinstance(value, torch.Tensor), _identity(value)
        layout = layout_of(value, stream.device.is_cuda(value)) if is_tensor else None
        if its in sources:
            return Predicted(layout, sources.index(its), -1)
        return Predicted(layout, -1, fresh.setdefault(its, len(fresh)))

    return describe(result, _KEPT, predict)


def _identity(value: Any) -> int:
    return tensors.storage_id(value) if isinstance(value, torch.Tensor) else id(value)


def _keep(
    stream: StreamRunner, task: Task, inputs: list[Any], refs: Sequence[int], result: Any
) -> None:
    if not refs:
        return
    results = in_order(result, _KEPT)
    actual = [
        layout_of(it, stream.device.is_cuda(it)) if isinstance(it, torch.Tensor) else None
        for it in results
    ]
    expected = [predicted.layout for predicted in task.outputs]
    shown = [
        [str(layout or "an OpaqueRef") for layout in layouts] for layouts in (expected, actual)
    ]
    if shown[0] != shown[1]:
        raise RuntimeError(
            f"{task.name} was predicted to return {', '.join(shown[0])}, but it returned"
            f" {', '.join(shown[1]) or 'no tensor'}. Correct its propagator."
        )
    sources = set(map(_identity, inputs))
    kept = [
        value
        if predicted.layout is None
        else tensors.as_predicted(value.detach(), predicted, _identity(value) in sources)
        for value, predicted in zip(results, task.outputs, strict=True)
    ]
    for value in kept:
        stream.device.adopt(value)  # an actor makes its results on a CUDA stream of its own
    stream.keep(task.name, refs, kept)


def _refuse(key: object) -> NoReturn:
    raise RuntimeError("a Tensor among its arguments has failed; fetch it to see why")


def gate(stream: StreamRunner, command: OpenGate) -> None:
    seq, task, rank = command.seq, command.task, stream.rank
    values = [stream.values.get(ref) for ref in command.inputs]
    healthy = all(value is not None for value in values)
    device, events = stream.device, []

    def after_call() -> None:
        """The actor has a CUDA stream of its own, on which its kernels may still be running."""
        with contextlib.suppress(RuntimeError):  # the GPU is ruined, as the stream will find
            for value in values:
                device.adopt(value)
            events.append(device.record_event())

    with device.meeting(task.name, seq), stream.turn(turns.may_launch(command, rank)):
        groups = [stream.groups.for_user(spec, command.actor_key) for spec in task.groups]
        supplier: Any = _refuse
        if healthy:
            supplier = partial(_supply, rank.number, _present(stream, task, values), groups)
        stream.finish()
        key = command.rekeyed.get(rank.number, command.actor_key)
        gates = rank.proc.feature(Gates)
        with stream.groups.with_default() if groups else contextlib.nullcontext():
            opened = gates.open(command.gate, key, supplier, command.keeps_outcome, after_call)
            result, error = opened.get()
        for event in events:
            device.wait_event(event)
    try:
        if healthy and error is None:
            _keep(stream, task, values, command.outputs, result)
        elif command.keeps_outcome or task.mutated:
            stream.fail(command, error if healthy else None, task.mutated)
    except Exception as mismatch:
        stream.fail(command, mismatch, task.mutated)


def abandon(stream: StreamRunner, command: AbandonGate) -> None:
    key = command.rekeyed.get(stream.rank.number, command.actor_key)
    stream.rank.proc.feature(Gates).abandon(command.gate, key)
