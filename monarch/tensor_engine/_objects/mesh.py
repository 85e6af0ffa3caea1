"""Meshes that tensors live on, and process groups along their dimensions."""

import math
from typing import Any, Self, cast

import torch

from monarch._public import public
from monarch.runtime.proc.serving import gates
from monarch.tensor_engine._values.handles import Handle
from monarch.tensor_engine._values.issuing import issue
from monarch.tensor_engine._values.sites import Dims, EngineMesh
from monarch.tensor_engine._values.state import Activation, state
from monarch.tensor_engine._values.wrapping import carry, wrap
from monarch.tensor_engine._wire.commands import DropGroup, GroupSpec, MakeCoordinate
from monarch.tensor_engine._wire.layout import dense


@public("monarch")
class DeviceMesh(EngineMesh):
    """Equal to any mesh with the same engine, ranks and names."""

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._shape.labels)

    def activate(self) -> Activation:
        """Makes torch ops remote. It takes effect at once, even without `with`."""
        return Activation("mesh", self)

    def deactivate(self) -> None:
        Activation.newest("mesh", self).deactivate()

    def rank(self, dims: Dims) -> Any:
        """A Tensor on the active mesh that holds each rank's coordinate in this one."""
        dims = self._dims(dims)
        active = get_active_mesh()
        if not self._includes(active):
            raise ValueError(f"the active mesh, {active}, has ranks that are not in {self}")
        site = active._site(state.stream)
        handle = Handle(site, dense((), torch.int64, cuda=False), state.recording)
        issue(site, MakeCoordinate, (), [handle], (), self._shape, dims)
        return wrap(handle)

    @property
    def ranks(self) -> dict[str, Any]:
        return {dim: self.rank(dim) for dim in self.names}

    def process_group(self, dims: Dims) -> "RemoteProcessGroup":
        """In a remote function, a torch process group of the ranks that differ only in `dims`."""
        return RemoteProcessGroup(self, self._dims(dims))

    def exit(self) -> None:
        """Finishes the work and stops the engine. Raises a failure that nobody has fetched."""
        self._engine.exit()

    def __repr__(self) -> str:
        ranks = self._shape.ndslice
        return (
            f"<DeviceMesh {self._shape.extent}{f' from rank {ranks.offset}' * bool(ranks.offset)}>"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        carry(self)
        return gates.supplied, (self._shape,)

    def __deepcopy__(self, memo: object) -> Self:
        return self


# So that pickles name `monarch.no_mesh`.
@public("monarch")
class _NoMesh:
    """Inside `no_mesh.activate()`, torch runs on the controller as usual."""

    def activate(self) -> Activation:
        """Makes ops on ordinary tensors local again."""
        return Activation("mesh", None)

    def deactivate(self) -> None:
        Activation.newest("mesh", None).deactivate()

    def __reduce__(self) -> str:
        return "no_mesh"


no_mesh = _NoMesh()


def get_active_mesh() -> DeviceMesh:
    """The mesh that ops now go to."""
    if state.mesh is None:
        raise ValueError("no mesh is active; call activate() on one")
    return cast(DeviceMesh, state.mesh)


@public("monarch")
class RemoteProcessGroup:
    """A remote function gets it as a torch process group."""

    def __init__(self, mesh: DeviceMesh, dims: tuple[str, ...]) -> None:
        self.device_mesh = mesh
        self.dims = dims
        self.dropped = False
        mesh._engine.has_user_groups = True
        self._spec = GroupSpec(next(mesh._engine.numbers), mesh._shape, dims)

    def size(self) -> int:
        return math.prod(self.device_mesh._shape.extent[dim] for dim in self.dims)

    def drop(self) -> None:
        if not self.dropped:
            self.dropped = True
            if state.recording is None:
                self.__del__()

    def _require_undropped(self, user: str) -> None:
        if self.dropped:
            raise TypeError(f"{user} was given {self}, which is DROPPED")

    def __del__(self) -> None:
        self.device_mesh._engine.bin.add(None, DropGroup(self._spec.id))

    def __reduce__(self) -> tuple[Any, ...]:
        return gates.supplied, (carry(self).add_group(self),)

    def __repr__(self) -> str:
        return f"<RemoteProcessGroup {self.dims} of {self.device_mesh}>"
