"""An isolated proc's share of a collective, whose meeting is in the controller's process.

The meeting gets only shapes. The data is fetched and the results are stored when the collective
ends, as they are read and written in a single process.
"""

import contextlib
import ctypes
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from monarch.sim._channel import Stays
from monarch.sim._torch import fake_collectives, known, thread_state
from monarch.sim._torch.collectives import Compute, Op, Part, results

Packed = tuple[Any, ...]


class Outline:
    """Is unpickled as a `Part` whose tensors have only the shapes of this one's."""

    def __init__(self, part: Part) -> None:
        self._part = part

    def __reduce__(self) -> tuple[Any, ...]:
        part = self._part
        with known.unseen():
            shapes = [
                [(tuple(it.shape), it.dtype, it.is_meta) for it in tensors]
                for tensors in (part.inputs, part.outputs)
            ]
        return _from_outline, (
            part.kind,
            *shapes,
            part.root,
            part.op_name,
            _Holder(part),
            part.backend,
            part.ready_ns,
        )


def _shaped(shape: tuple[int, ...], dtype: torch.dtype, is_meta: bool) -> Tensor:
    return torch.empty((), dtype=dtype, device="meta" if is_meta else "cpu").expand(shape)


def _from_outline(kind: str, inputs: Any, outputs: Any, root: Any, op: Any, *rest: Any) -> Part:
    with known.unseen():
        inputs, outputs = ([_shaped(*it) for it in each] for each in (inputs, outputs))
    return Part(kind, inputs, outputs, root, op and Op(op, None), *rest)


class _Holder(Stays):
    def __init__(self, part: Part) -> None:
        self._part = part

    def fetch(self) -> tuple[list[Packed], object]:
        factor = self._part.op and self._part.op.factor
        with thread_state.bare():
            inputs = list(map(_pack, self._part.inputs))
            return inputs, _pack(factor) if isinstance(factor, Tensor) else factor

    def store(self, results: Sequence[Packed]) -> None:
        with thread_state.bare():
            for output, result in zip(self._part.outputs, map(_unpack, results), strict=True):
                if output.is_sparse:
                    output.copy_(result)
                elif not output.is_meta:
                    output.data.copy_(result)
                elif known.has_any(result):
                    known.keep(output, known.values(result), known.known_elements(result))
                else:
                    known.forget(output)


def carry_out(parts: Sequence[Part], compute: Compute = results) -> None:
    """As `collectives.carry_out`, wherever the tensors are, and of whichever kind."""
    whole = [part if part.holder is None else _fetched(part) for part in parts]
    fake_collectives.carry_out(whole, compute)
    for part in whole:
        if part.holder is not None and part.outputs:
            part.holder.store(list(map(_pack, part.outputs)))


def forget_outputs(parts: Sequence[Part]) -> None:
    """Nothing is known of what these fake tensors now hold."""
    for part in parts:
        if part.holder is not None:
            part.holder.store(list(map(_pack, part.outputs)))
        for output in part.outputs:
            known.forget(output)


def hand_over(root: Part, part: Part, rank: int) -> None:
    """Gives one rank its share of a broadcast or a scatter."""
    inputs = root.inputs if root.holder is None else _fetched(root).inputs
    share = inputs[rank : rank + 1] if root.kind == "scatter" else inputs
    carry_out([Part("send", share), dataclasses.replace(part, kind="recv", root=None)])


def copy_of_inputs(part: Part) -> Part | None:
    """A part that gives what this one would now, and takes nothing. None if its process is gone."""
    giver = dataclasses.replace(part, outputs=[])
    if part.holder is None:
        return dataclasses.replace(giver, inputs=[_unpack(_pack(it)) for it in part.inputs])
    with contextlib.suppress(RuntimeError):
        return dataclasses.replace(_fetched(giver), holder=None)
    return None


def shapes_of(part: Part) -> Part:
    """A part that keeps describing this one as it is now, whatever becomes of its tensors."""
    with known.unseen():
        inputs, outputs = (
            [_shaped(tuple(it.shape), it.dtype, it.is_meta) for it in tensors]
            for tensors in (part.inputs, part.outputs)
        )
    return dataclasses.replace(part, inputs=inputs, outputs=outputs, holder=None)


def _fetched(part: Part) -> Part:
    if not (part.inputs or part.outputs):
        return part
    if (fetched := part.holder.fetch()) is None:
        raise RuntimeError("Connection closed by peer")  # its process has really crashed
    packed, factor = fetched
    inputs = list(map(_unpack, packed))
    if inputs and inputs[0].is_sparse:
        outputs = [tensor.clone() for tensor in inputs[: len(part.outputs)]]
    else:
        outputs = [torch.empty(it.shape, dtype=it.dtype, device=it.device) for it in part.outputs]
    op = part.op and part.op._replace(factor=_unpack(factor) if type(factor) is tuple else factor)
    return dataclasses.replace(part, inputs=inputs, outputs=outputs, op=op)


def _pack(tensor: Tensor) -> Packed:
    head = (tuple(tensor.shape), tensor.dtype)
    if tensor.is_sparse:
        return (*head, "sparse", _pack(tensor._indices()), _pack(tensor._values()))
    if not tensor.is_meta:
        dense = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
        return (*head, "dense", ctypes.string_at(dense.data_ptr(), dense.nbytes))
    kept = (known.values(tensor), known.known_elements(tensor)) if known.has_any(tensor) else ()
    return (*head, "fake", *map(_pack, kept))


def _unpack(packed: Packed) -> Tensor:
    shape, dtype, layout, *data = packed
    if layout == "sparse":
        return torch.sparse_coo_tensor(*map(_unpack, data), shape, check_invariants=False)
    tensor = torch.empty(shape, dtype=dtype, device="cpu" if layout == "dense" else "meta")
    if layout == "dense":
        ctypes.memmove(tensor.data_ptr(), data[0], tensor.nbytes)
    elif data:
        known.keep(tensor, *map(_unpack, data))
    return tensor
