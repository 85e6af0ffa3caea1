"""What each call of torch reads and writes, and whether the host waits for it.

While only one stream is busy, nothing can race, so only new tensors and writes are noted: a stream
that is made later must still wait for those.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Final, NamedTuple

import torch
from torch import Tensor

from monarch.sim._torch import labels
from monarch.sim._torch.regions import Region
from monarch.sim._torch.stream_order import TIME, Access, Op, Queue, users_line

if TYPE_CHECKING:
    from monarch.sim._torch.cuda import Gpus

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_OPERATORS: Final = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
_OPERATORS_IN_PLACE: Final = _names(
    """__setitem__ __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ifloordiv__ __imod__ __ipow__
    __iand__ __ior__ __ixor__ __ilshift__ __irshift__"""
)
_CHANGE_NO_DATA: Final = _names(
    """requires_grad_ detach_ t_ transpose_ swapaxes_ swapdims_ squeeze_ unsqueeze_ as_strided_
    resize_ resize_as_ set_ share_memory_ rename_ _coalesced_"""
)
_READ_BY_HOST: Final = _names(
    """item tolist numpy equal allclose is_nonzero __bool__ __int__ __float__ __complex__ __index__
    __contains__ __array__ repr pickle _local_scalar_dense"""
)
# The host needs the size of the result, or has data to send, or checks for an error.
_BLOCK_HOST: Final = _READ_BY_HOST | _names(
    """nonzero argwhere masked_select unique unique_consecutive bincount repeat_interleave tensor
    new_tensor inverse cholesky linalg_inv linalg_cholesky linalg_solve linalg_eigh linalg_svd"""
)
_COPY: Final = _names("to cuda cpu type_as as_tensor asarray copy_")
_TOUCH_A_SAMPLE: Final = _names(
    """__getitem__ __setitem__ index_select gather take take_along_dim embedding embedding_bag
    masked_select index_put_ index_copy_ index_add_ index_fill_ index_reduce_ put_ scatter_
    scatter_add_ scatter_reduce_ masked_scatter_ masked_fill_"""
)
_LEAVE_UNWRITTEN: Final = _names(
    "empty empty_like empty_strided empty_permuted new_empty new_empty_strided"
)


class _Kind(NamedTuple):
    name: str
    is_in_place: bool
    reads: bool
    is_ordinary: bool  # it writes all of its results or of its first argument, and does no more
    written: tuple[tuple[int, str], ...]  # the places and names of the arguments, if declared


@functools.cache
def _kind(name: str, operator: Any) -> _Kind:
    name = name.partition(".")[0]
    schema = getattr(getattr(operator, "default", operator), "_schema", None)
    written = tuple(
        (place, argument.name)
        for place, argument in enumerate(schema.arguments if schema else ())
        if argument.alias_info is not None and argument.alias_info.is_write
    )
    if name in _CHANGE_NO_DATA:
        return _Kind(name, False, False, True, ())
    is_in_place = name in _OPERATORS_IN_PLACE or (name.endswith("_") and not name.endswith("__"))
    wants_only_a_shape = name.endswith("_like") or name.startswith("new") or name == "grad"
    is_special = any(name in it for it in (_BLOCK_HOST, _COPY, _TOUCH_A_SAMPLE, _LEAVE_UNWRITTEN))
    is_ordinary = not (is_special or written)
    return _Kind(name, is_in_place and not written, not wants_only_a_shape, is_ordinary, written)


def note(
    gpus: "Gpus",
    func: Any,
    name: str,
    args: Args,
    kwargs: Kwargs,
    index: int | None,
    made: Sequence[tuple[Tensor, Any]],
) -> None:
    """It has just run on GPU `index`, or on the host, and `made` these tensors with their memory.

    Raises:
        RuntimeError: It races with an earlier op.
    """
    kind, order = _kind(name, func if isinstance(func, _OPERATORS) else None), gpus.order
    if (
        kind.is_ordinary
        and index is not None
        and not (order.is_watching or order.copies_to_host)
        and not (kwargs and ("out" in kwargs or kwargs.get("inplace")))
    ):
        memories = _whole_storages(args) if kind.is_in_place else [memory for _, memory in made]
        if memories is not None:
            if memories:
                order.overwrite(memories, gpus.queue_numbered(index, 0), kind.name)
            return
    name, written = kind.name, _written(kind, args, kwargs)
    if not (made or written or name in _BLOCK_HOST):
        return  # it made a view, or asked about one
    if getattr(func, "__module__", "") == "torch.distributed.distributed_c10d":
        return
    queue = order.host if index is None else gpus.queue(index)
    op = queue.add(name, users_line())
    blocks = name in _BLOCK_HOST
    if name in _COPY:
        blocks = _order_copy(gpus, op, args, kwargs, made)
    elif name in ("__getitem__", "__setitem__"):
        blocks = _needs_host(args[1])
    if order.is_watching or order.copies_to_host or written:
        _note_arguments(gpus, op, kind, args, kwargs, written)
    for tensor, memory in made:
        if labels.index_of(memory) is None:
            continue
        order.allocate(memory, queue)
        if name not in _LEAVE_UNWRITTEN:
            order.check(memory, access := Access(op, True, Region.WHOLE))
            order.record(memory, access)
        if order.has_side_streams and tensor.grad_fn is not None:
            gpus.forward_queues[queue] = None
    if blocks and index is not None:
        order.host_waits_for(queue.seen)


def _whole_storages(args: Args) -> list[Any] | None:
    """Those of the first argument, unless it is only a part of them or is not on a GPU."""
    memories = []
    for tensor in labels.tensors_in(args[:1]):
        memory = labels.memory_of(tensor)
        is_plain = type(tensor) in labels.PLAIN and tensor.layout is torch.strided
        if not is_plain or tensor.nbytes != memory.nbytes() or labels.index_of(memory) is None:
            return None
        memories.append(memory)
    return memories or None


def note_host_read(gpus: "Gpus", name: str, tensor: Tensor) -> None:
    """For a way of reading it that the mode does not see."""
    with torch._C.DisableTorchFunction():
        if (index := labels.index_of(labels.memory_of(tensor))) is not None:
            note(gpus, None, name, (tensor,), {}, index, [])


def _written(kind: _Kind, args: Args, kwargs: Kwargs) -> list[Tensor]:
    targets = [args[at] if at < len(args) else kwargs.get(name) for at, name in kind.written]
    if kind.is_in_place or kwargs.get("inplace"):
        targets.append(args[0] if args else next(labels.tensors_in(kwargs.values()), None))
    if "out" in kwargs:
        targets.append(kwargs["out"])
    return list(labels.tensors_in(targets)) if targets else targets


def _note_arguments(
    gpus: "Gpus", op: Op, kind: _Kind, args: Args, kwargs: Kwargs, written: list[Tensor]
) -> None:
    order, tensors = gpus.order, written
    if kind.reads and (order.is_watching or order.copies_to_host):
        tensors = list(labels.tensors_in((*args, *kwargs.values())))
    place_of_sampled = 1 if kind.name.startswith("embedding") else 0
    written_ids = set(map(id, written))
    for place, tensor in enumerate(tensors):
        memory = labels.memory_of(tensor)
        index = labels.index_of(memory)
        if index is None and not order.knows(memory):
            continue
        writes = id(tensor) in written_ids
        is_sample = kind.name in _TOUCH_A_SAMPLE and place == place_of_sampled
        if is_sample and kind.name == "__setitem__" and _is_slice(tensor, args[1]):
            with torch._C.DisableTorchFunction(), torch.no_grad():
                tensor, is_sample = tensor[args[1]], False
        if (region := Region.of(tensor, is_sample)) is None:
            continue
        queue = op.queue if index is None else gpus.queue(index)
        access = Access(op if queue is op.queue else queue.add(op.name, op.line), writes, region)
        order.check(memory, access)
        if index is not None:
            order.record(memory, access)


def _order_copy(
    gpus: "Gpus", op: Op, args: Args, kwargs: Kwargs, made: Sequence[tuple[Tensor, Any]]
) -> bool:
    """Whether the host waits for it."""
    tensors = list(labels.tensors_in((*args, *kwargs.values())))
    memories = [*map(labels.memory_of, tensors), *(memory for _, memory in made)]
    indices = [labels.index_of(memory) for memory in memories]
    if len(set(indices) - {None}) > 1:  # torch makes the two GPUs' streams wait for each other
        _join([gpus.queue(index) for index in indices if index is not None])
    if tensors and None not in indices:
        return False
    if not (kwargs.get("non_blocking") or (op.name == "copy_" and any(args[2:]))):
        return True
    if made and indices[-1] is None and op.queue is not gpus.order.host:
        gpus.order.record(memories[-1], Access(op, True, Region.WHOLE))
        gpus.order.copies_to_host[op.queue] = op.number
    return False


def _parts(key: Any) -> Args:
    return key if isinstance(key, tuple) else (key,)


def _is_basic(part: Any) -> bool:
    return part is None or part is ... or type(part) in (int, slice)


def _is_slice(tensor: Tensor, key: Any) -> bool:
    return type(tensor) in labels.PLAIN and all(map(_is_basic, _parts(key)))


def _needs_host(key: Any) -> bool:
    """A mask must be counted, and an index that the host holds must be sent."""
    return not all(
        _is_basic(part)
        or (
            isinstance(part, Tensor)
            and part.dim() > 0
            and part.dtype is not torch.bool
            and labels.index_of(labels.memory_of(part)) is not None
        )
        for part in _parts(key)
    )


def _join(queues: Sequence[Queue]) -> None:
    first, *rest = queues
    for queue in rest:
        first.wait_for(queue.seen)
    for queue in rest:
        queue.wait_for(first.seen)


@contextlib.contextmanager
def backward_pass(gpus: "Gpus", roots: Sequence[Any], accumulates: bool) -> Iterator[None]:
    """Its ops are out of our sight, so it counts as one op that writes the gradients.

    On a GPU each runs on its forward op's stream and device, and the caller's stream waits for all.
    """
    thread, order = gpus.thread(), gpus.order
    indices = [labels.index_of(labels.memory_of(root)) for root in labels.tensors_in(roots)]
    device, outer = thread.device, thread.backward
    thread.device = next((index for index in indices if index is not None), device)
    queues = [gpus.queue(thread.device), *gpus.forward_queues]
    op = queues[0].add("backward", users_line())
    _join(queues)
    leaves = _leaves(roots) if accumulates and order.has_side_streams else {}
    thread.backward = op, leaves
    if accumulates and not order.has_side_streams:
        gpus.unwatched_backward = op
    try:
        yield
    finally:
        thread.device, thread.backward = device, outer
        for queue in queues[1:]:
            queues[0].wait_for(queue.seen)
        if outer is None and thread.futures_end_ns:
            queues[0].wait_for({TIME: thread.futures_end_ns})
    with torch._C.DisableTorchFunction():
        for leaf in leaves.values():
            if leaf.grad is not None and labels.index_of(labels.memory_of(leaf)) is not None:
                _record_gradient(gpus, op, leaf.grad)


def note_gradient(gpus: "Gpus", leaf: Tensor, gradient: Tensor) -> None:
    """The program has asked for `leaf.grad`, perhaps in a hook."""
    if (running := gpus.thread().backward) is not None and id(leaf) in running[1]:
        _record_gradient(gpus, running[0], gradient)
    elif gpus.unwatched_backward is not None and not gpus.order.knows(labels.memory_of(gradient)):
        _record_gradient(gpus, gpus.unwatched_backward, gradient)


def _record_gradient(gpus: "Gpus", op: Op, gradient: Tensor) -> None:
    if (region := Region.of(gradient)) is not None:
        gpus.order.record_late(labels.memory_of(gradient), Access(op, True, region))


def _leaves(roots: Sequence[Any]) -> dict[int, Tensor]:
    """By their ids."""
    with torch._C.DisableTorchFunction():
        nodes = [root.grad_fn if isinstance(root, Tensor) else root.node for root in roots]
    visited, leaves = set(), {}
    while nodes:
        if (node := nodes.pop()) is not None and node not in visited:
            visited.add(node)
            nodes += [following for following, _ in node.next_functions]
            if isinstance(node, torch._C._functions.AccumulateGrad):
                leaves[id(node.variable)] = node.variable
    return leaves
