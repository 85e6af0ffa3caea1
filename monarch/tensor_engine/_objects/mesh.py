"""Meshes that tensors live on, and process groups along their dimensions."""

import math
from typing import Any, Self, cast

import torch

from monarch._public import public
from monarch.runtime.proc.pickling import supplied
from monarch.tensor_engine._objects import placing
from monarch.tensor_engine._ops import settings
from monarch.tensor_engine._values.handles import Handle
from monarch.tensor_engine._values.issuing import issue
from monarch.tensor_engine._values.sites import Dims, EngineMesh
from monarch.tensor_engine._values.state import Activation, state
from monarch.tensor_engine._values.wrapping import carry, wrap
from monarch.tensor_engine._wire.commands import DropGroup, GroupSpec, MakeCoordinate
from monarch.tensor_engine._wire.layout import dense


@public("monarch")
class DeviceMesh(EngineMesh):
    """The ranks that Tensors live on, arranged along named dimensions. Get one from
    `spawn_tensor_engine` or `ProcMesh.activate`.

    Meshes are equal if their engine, ranks and names are.
    """

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the mesh's dimensions, in order."""
        return tuple(self._shape.labels)

    def activate(self) -> Activation:
        """Makes this thread's torch ops run on the mesh. It takes effect at once, even without
        `with`, and activations nest.

        Returns:
            A context manager that gives the mesh, and deactivates it at its end.
        """
        settings.catch_up(self)
        return Activation("mesh", self)

    def __call__(self, /, **selections: Any) -> Self:
        return self.slice(**selections)

    def deactivate(self) -> None:
        """Ends this thread's latest activation of the mesh, and those of any mesh activated since.

        Raises:
            ValueError: The mesh is not active.
        """
        Activation.newest("mesh", self).deactivate()

    def rank(self, dims: Dims) -> Any:
        """Makes a Tensor that holds each rank's coordinate in this mesh.

        Args:
            dims: A dimension's name, or several, which combine with the last varying fastest.

        Returns:
            An int64 scalar on the active mesh.

        Raises:
            KeyError: The mesh has no such dimension.
            ValueError: A dimension is repeated, no mesh is active, or the active one has ranks that
                are not in this one.
        """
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
        """A dict with `rank(name)` for the name of each dimension."""
        return {dim: self.rank(dim) for dim in self.names}

    def replicate(self, value: Any, device: Any = None) -> Any:
        """Puts a module, or a tree of ordinary tensors, on every rank of the mesh.

        A module changes in place, as it does by `Module.to`. Its parameters stay the same objects,
        so tied weights stay tied. Tensors that share memory still do.

        Args:
            value: An `nn.Module`, a tensor, or a tree of lists, tuples and dicts with tensors.
            device: "cpu" or "cuda". By default, each tensor keeps its kind of device.

        Returns:
            The module; or the tree, with a Tensor in place of each tensor.

        Raises:
            TypeError: There is no tensor, or one is on a mesh already.
            ValueError: A tensor is on the meta device, or `device` is of another kind.
        """
        return placing.replicate(self, value, device)

    def shard(self, batch: Any, dims: Dims = (), device: Any = None, axis: int = 0) -> Any:
        """Gives each rank its share of a batch, as equal runs of rows in the order of `rank(dims)`.

        Args:
            batch: A tensor, or a tree of lists, tuples and dicts with tensors. Ordinary ones are
                sent. Of a Tensor on this mesh, each rank keeps its share of its own copy.
            dims: The dimensions of the mesh along which shares differ. The default is all.
            device: "cpu" or "cuda". By default, each tensor keeps its kind of device.
            axis: The dimension of the tensors to divide.

        Returns:
            The tree, with a Tensor in place of each tensor.

        Raises:
            KeyError: The mesh has no such dimension.
            TypeError: There is no tensor, or one is on another mesh.
            ValueError: The rows do not divide equally, or a device is not "cpu" or "cuda".
        """
        return placing.shard(self, batch, self._dims(dims) or self.names, device, axis)

    def process_group(self, dims: Dims) -> "RemoteProcessGroup":
        """Makes a process group to give to remote functions.

        Args:
            dims: A dimension's name, or several. Ranks that differ only in these are in one group.

        Returns:
            A `RemoteProcessGroup`, which a remote function gets as a torch process group.

        Raises:
            KeyError: The mesh has no such dimension.
            ValueError: A dimension is repeated.
        """
        return RemoteProcessGroup(self, self._dims(dims))

    def exit(self) -> None:
        """Waits for all work that was issued, and stops the engine. The procs live on, and can have
        a new one.

        Raises:
            RemoteException: An op failed, and nobody has fetched that failure.
            DeviceException: The engine has lost a worker.
        """
        self._engine.exit()

    def __repr__(self) -> str:
        ranks = self._shape.ndslice
        return (
            f"<DeviceMesh {self._shape.extent}{f' from rank {ranks.offset}' * bool(ranks.offset)}>"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        carry(self)
        return supplied, (self._shape,)

    def __deepcopy__(self, memo: object) -> Self:
        return self


# So that pickles name `monarch.no_mesh`.
@public("monarch")
class _NoMesh:
    """Stands for no mesh: inside `no_mesh.activate()`, torch runs in the script as usual."""

    def activate(self) -> Activation:
        """Makes this thread's ops on ordinary tensors local again, even without `with`.

        Returns:
            A context manager that restores the earlier mesh at its end.
        """
        return Activation("mesh", None)

    def deactivate(self) -> None:
        """Ends this thread's latest `no_mesh.activate()`.

        Raises:
            ValueError: There is none.
        """
        Activation.newest("mesh", None).deactivate()

    def __reduce__(self) -> str:
        return "no_mesh"


no_mesh = _NoMesh()


def get_active_mesh() -> DeviceMesh:
    """Returns the mesh that this thread's new Tensors are made on.

    Raises:
        ValueError: No mesh is active.
    """
    if state.mesh is None:
        raise ValueError("no mesh is active; call activate() on one")
    return cast(DeviceMesh, state.mesh)


@public("monarch")
class RemoteProcessGroup:
    """Stands for a torch process group on each rank, which a remote function gets in its place.
    `DeviceMesh.process_group` makes one.

    Attributes:
        device_mesh: The mesh that it was made from.
        dims: The dimensions in which the ranks of a group differ.
        dropped: Whether `drop` has been called.
    """

    def __init__(self, mesh: DeviceMesh, dims: tuple[str, ...]) -> None:
        self.device_mesh = mesh
        self.dims = dims
        self.dropped = False
        mesh._engine.has_user_groups = True
        self._spec = GroupSpec(next(mesh._engine.numbers), mesh._shape, dims)

    def size(self) -> int:
        """Returns the number of ranks in each group."""
        return math.prod(self.device_mesh._shape.extent[dim] for dim in self.dims)

    def drop(self) -> None:
        """Gives the group up, for a later one of the same ranks. Using it again is a TypeError."""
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
        return supplied, (carry(self).add_group(self),)

    def __repr__(self) -> str:
        return f"<RemoteProcessGroup {self.dims} of {self.device_mesh}>"
