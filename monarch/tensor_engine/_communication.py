"""Moving data between ranks: reductions along dimensions, and copies between meshes."""

from collections.abc import Callable
from typing import Any, Final

import torch
from torch.utils._pytree import tree_map

from monarch.tensor_engine import _misuse
from monarch.tensor_engine._actors import spawn_tensor_engine
from monarch.tensor_engine._commands import REDUCE, TRANSFER, Route
from monarch.tensor_engine._dispatch import issue
from monarch.tensor_engine._handles import Handle
from monarch.tensor_engine._layout import dense
from monarch.tensor_engine._mesh import DeviceMesh, Dims
from monarch.tensor_engine._state import state
from monarch.tensor_engine._stream import Stream
from monarch.tensor_engine._tensor import Tensor, wrap

_BITWISE: Final = ("band", "bor", "bxor")
REDUCTIONS: Final = ("sum", "avg", "product", "min", "max", *_BITWISE, "stack")


def reduce_one(
    tensor: Tensor, dims: Dims, reduction: str, scatter: bool, mesh: object, out: Tensor | None
) -> Tensor:
    if mesh is not None:
        raise NotImplementedError("reduce cannot take mesh=; reduce, then call to_mesh")
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction {reduction!r} is not one of {', '.join(REDUCTIONS)}")
    dims = tensor.mesh._dims(dims) or tensor.mesh.names
    if len(dims) > 1 and (scatter or reduction == "stack"):
        raise ValueError(f"stack and scatter work along one dimension, not along {dims}")
    site = tensor.mesh._site(state.stream)
    values = [tensor] if out is None else [tensor, out]
    _misuse.check("reduce", values, site, mutated=[1], differentiable=False)
    given: Any = tensor._handle.layout
    size, shape = tensor.mesh.size(dims), given.shape
    if scatter and shape[:1] != (size,):
        raise TypeError(f"to scatter over {size} ranks, a Tensor needs {size} rows; got {given}")
    is_inexact = given.dtype.is_floating_point or given.dtype.is_complex
    if (reduction in _BITWISE and is_inexact) or (
        reduction in ("min", "max") and given.dtype.is_complex
    ):
        raise ValueError(f"reduction {reduction!r} is not defined for {given.dtype}")
    if reduction == "stack":
        shape = shape if scatter else (size, *shape)
    elif scatter:
        shape = shape[1:]
    made = dense(shape, given.dtype, given.cuda)
    details = (site.mesh._shape, dims, reduction, bool(scatter), given, made)
    if out is None:
        handle = Handle(site, made)
        issue(site, REDUCE, [tensor._handle], [handle], (), *details)
        return wrap(handle)
    handle = out._handle
    its: Any = handle.layout
    if (its.shape, its.dtype, its.cuda) != (shape, given.dtype, given.cuda):
        raise ValueError(f"out is {its}, and this reduction gives {made}")
    handle.storage.constant = False
    issue(site, REDUCE, [tensor._handle, handle], (), [handle], *details)
    torch.autograd.graph.increment_version(out)
    alias: Tensor = out.detach()
    return alias


class MeshSliceTensor:
    """Some ranks' shards of a Tensor. All that it can do is be copied to a mesh."""

    def __init__(self, tensor: Tensor, mesh: DeviceMesh) -> None:
        self._tensor = tensor
        self._mesh = mesh

    def to_mesh(self, mesh: Any, stream: Stream | None = None) -> Tensor:
        tensor, source = self._tensor, self._mesh
        target = mesh if isinstance(mesh, DeviceMesh) else spawn_tensor_engine(mesh)
        if not isinstance(stream, Stream | None):
            raise TypeError(f"stream must be a monarch.Stream, not {stream!r}")
        if target._engine is not source._engine:
            raise ValueError(
                f"cannot copy from {source} to {target}: they are not views of one proc mesh"
            )
        for dim, size in source.sizes.items():
            if target.sizes.get(dim) != size:
                raise ValueError(
                    f"cannot copy from {source} to {target}, which has no dimension {dim!r} of"
                    f" size {size}. Rename the dimension, or choose ranks with slice_mesh."
                )
        _misuse.check("to_mesh", [tensor], tensor.mesh._site(state.stream), differentiable=False)
        sending, receiving = source._site(state.stream), target._site(stream or state.stream)
        given: Any = tensor._handle.layout
        copy = Handle(receiving, dense(given.shape, given.dtype, given.cuda))
        route = Route(source._shape, target._shape, f"{sending.name}>{receiving.name}")
        inputs, engine = [tensor._handle], source._engine
        if sending.stream is receiving.stream:
            everyone = DeviceMesh(engine, engine.client.procs.shape)._site(sending.stream)
            issue(everyone, TRANSFER, inputs, [copy], (), route, copy.layout, True, True)
        else:
            issue(sending, TRANSFER, inputs, [copy], (), route, copy.layout, True, False)
            (state.recording or engine).cross(sending, receiving)
            issue(receiving, TRANSFER, (), [copy], (), route, copy.layout, False, True)
        return wrap(copy)


def _over(tree: Any, what: str, action: Callable[[Any], Any], *kinds: type) -> Any:
    def one(leaf: Any) -> Any:
        if isinstance(leaf, (Tensor, *kinds)):
            return action(leaf)
        if isinstance(leaf, torch.Tensor):
            _misuse.check(what, [leaf], None)
        return leaf

    return tree_map(one, tree)


def reduce(tensors: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`Tensor.reduce` on each Tensor of a tree."""
    return _over(tensors, "reduce", lambda tensor: tensor.reduce(*args, **kwargs))


def reduce_(tensors: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`Tensor.reduce_` on each Tensor of a tree."""
    return _over(tensors, "reduce_", lambda tensor: tensor.reduce_(*args, **kwargs))


def to_mesh(tensors: Any, mesh: Any, stream: Stream | None = None) -> Any:
    """`Tensor.to_mesh` on each Tensor of a tree."""
    return _over(tensors, "to_mesh", lambda tensor: tensor.to_mesh(mesh, stream), MeshSliceTensor)


def slice_mesh(tensors: Any, /, **dims: int | slice) -> Any:
    """`Tensor.slice_mesh` on each Tensor of a tree."""
    return _over(tensors, "slice_mesh", lambda tensor: tensor.slice_mesh(**dims))
