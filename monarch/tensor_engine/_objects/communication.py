"""Moving data between ranks: reductions along dimensions, and copies between meshes."""

from typing import Any, Final

import torch

from monarch.tensor_engine._objects.mesh import DeviceMesh
from monarch.tensor_engine._objects.placed import Placed
from monarch.tensor_engine._objects.spawning import spawn_tensor_engine
from monarch.tensor_engine._objects.stream import Stream
from monarch.tensor_engine._values import misuse
from monarch.tensor_engine._values.handles import Handle
from monarch.tensor_engine._values.issuing import issue
from monarch.tensor_engine._values.sites import Dims
from monarch.tensor_engine._values.state import state
from monarch.tensor_engine._values.wrapping import wrap
from monarch.tensor_engine._wire.commands import Reduce, Route, Transfer
from monarch.tensor_engine._wire.layout import dense

_BITWISE: Final = ("band", "bor", "bxor")
REDUCTIONS: Final = ("sum", "avg", "product", "min", "max", *_BITWISE, "stack")


def reduce_one(
    tensor: Placed, dims: Dims, reduction: str, scatter: bool, mesh: object, out: Any
) -> Any:
    if mesh is not None:
        raise NotImplementedError("reduce cannot take mesh=; reduce, then call to_mesh")
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction {reduction!r} is not one of {', '.join(REDUCTIONS)}")
    dims = tensor.mesh._dims(dims) or tensor.mesh.names
    if len(dims) > 1 and (scatter or reduction == "stack"):
        raise ValueError(f"stack and scatter work along one dimension, not along {dims}")
    site = tensor.mesh._site(state.stream)
    values = [tensor] if out is None else [tensor, out]
    misuse.check("reduce", values, site, mutated=[1], differentiable=False)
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
        handle = Handle(site, made, state.recording)
        issue(site, Reduce, [tensor._handle], [handle], (), *details)
        return wrap(handle)
    handle = out._handle
    its: Any = handle.layout
    if (its.shape, its.dtype, its.cuda) != (shape, given.dtype, given.cuda):
        raise ValueError(f"out is {its}, and this reduction gives {made}")
    handle.storage.constant = False
    issue(site, Reduce, [tensor._handle, handle], (), [handle], *details)
    torch.autograd.graph.increment_version(out)
    return out.detach()


def copy_to_mesh(tensor: Placed, source: DeviceMesh, mesh: Any, stream: Stream | None) -> Any:
    """`source` has the ranks of the tensor's mesh that send."""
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
    misuse.check("to_mesh", [tensor], tensor.mesh._site(state.stream), differentiable=False)
    sending, receiving = source._site(state.stream), target._site(stream or state.stream)
    given: Any = tensor._handle.layout
    made = dense(given.shape, given.dtype, given.cuda)
    copy = Handle(receiving, made, state.recording)
    route = Route(source._shape, target._shape, sending.name, receiving.name)
    engine = source._engine
    everyone = DeviceMesh(engine, engine.client.procs.shape)._site(sending.stream)
    issue(everyone, Transfer, [tensor._handle], [copy], (), route, made)
    (state.recording or engine).cross(sending, receiving)
    return wrap(copy)
