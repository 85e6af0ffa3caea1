"""Getting batches, and the state of stages, to the meshes where they belong."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from monarch.opaque_module import OpaqueModule
from monarch.tensor_engine._objects.mesh import DeviceMesh
from monarch.tensor_engine._objects.opaque import OpaqueRef
from monarch.tensor_engine._objects.stream import Stream
from monarch.tensor_engine._objects.tensor import MeshSliceTensor, Tensor
from monarch.tensor_engine._ops.dispatch import from_data


class Stray(NamedTuple):
    """A parameter or buffer that is not where its stage runs."""

    table: dict[str, Any]
    name: str
    mesh: DeviceMesh


def ref_of(module: Any) -> Any:
    return module._object if isinstance(module, OpaqueModule) else module


def move(tensor: Any, mesh: DeviceMesh, stream: Stream) -> Any:
    """From the controller, or from any mesh; from a larger one, each rank keeps its own shard."""
    if not isinstance(tensor, Tensor):
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            local = tensor.detach().cpu()
        with mesh.activate(), stream.activate():
            return from_data(local, tensor.is_cuda)
    if _is_on(tensor, mesh, stream):
        return tensor.detach()
    source = mesh if tensor.mesh._includes(mesh) else tensor.mesh
    with tensor.stream.activate():
        return MeshSliceTensor(tensor.detach(), source).to_mesh(mesh, stream)


def strays(modules: Sequence[Any], meshes: Sequence[DeviceMesh], stream: Stream) -> list[Stray]:
    """Raises if a module could not be brought to its mesh."""
    found = []
    owners: dict[int, int] = {}
    for stage, (module, mesh) in enumerate(zip(map(ref_of, modules), meshes, strict=True)):
        if isinstance(module, OpaqueRef):
            if (module.mesh, module.stream) != (mesh, stream):
                raise ValueError(
                    f"stage {stage} is opaque and cannot move: it was made on {module.mesh} and"
                    f" {module.stream}, and belongs on {mesh} and {stream}"
                )
            continue
        for name, parameter in module.named_parameters():
            owner = owners.setdefault(id(parameter), stage)
            if meshes[owner] != mesh and parameter.requires_grad:
                raise ValueError(
                    f"stages {owner} and {stage} share {name!r}, but run on different meshes. Give"
                    " each a copy, and add up their gradients after each batch."
                )
        found += [
            Stray(table, name, mesh)
            for part in module.modules()
            for table in (part._parameters, part._buffers)
            for name, it in table.items()
            if it is not None and not _is_on(it, mesh, stream)
        ]
    return found


def place(found: Sequence[Stray], stream: Stream) -> None:
    moved: dict[tuple[int, DeviceMesh], Any] = {}  # so that what is tied stays tied
    olds = [table[name] for table, name, _ in found]
    for old, (table, name, mesh) in zip(olds, found, strict=True):
        if (key := (id(old), mesh)) not in moved:
            moved[key] = move(old, mesh, stream)
            if isinstance(old, torch.nn.Parameter):
                moved[key] = torch.nn.Parameter(moved[key], old.requires_grad)
        table[name] = moved[key]


def _is_on(tensor: Any, mesh: DeviceMesh, stream: Stream) -> bool:
    return isinstance(tensor, Tensor) and tensor.mesh == mesh and tensor.stream is stream
