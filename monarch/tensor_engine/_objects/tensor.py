"""`monarch.Tensor`: one local tensor on each rank of a mesh, all of the same form."""

from collections.abc import Sequence
from typing import Any

import torch

from monarch._public import public
from monarch.tensor_engine._objects.communication import copy_to_mesh, reduce_one
from monarch.tensor_engine._objects.mesh import DeviceMesh
from monarch.tensor_engine._objects.placed import Placed
from monarch.tensor_engine._objects.stream import Stream
from monarch.tensor_engine._ops import dispatch, functions, shortcuts
from monarch.tensor_engine._values.wrapping import wrap_as


@public("monarch")
@wrap_as
class Tensor(Placed, torch.Tensor):  # type: ignore[misc]
    """Its shape and dtype are known here; its data is on the workers."""

    def __new__(cls, *args: object, **kwargs: object) -> "Tensor":
        raise TypeError("a monarch.Tensor comes from a torch op while a mesh is active")

    def reduce(
        self,
        dims: str | Sequence[str],
        reduction: str = "sum",
        scatter: bool = False,
        mesh: object = None,
        out: "Tensor | None" = None,
    ) -> "Tensor":
        """Combines the ranks that differ only in `dims`. See docs/tensors.md for the shapes."""
        result: Tensor = reduce_one(self, dims, reduction, scatter, mesh, out)
        return result

    def reduce_(
        self,
        dims: str | Sequence[str],
        reduction: str = "sum",
        scatter: bool = False,
        mesh: object = None,
    ) -> "Tensor":
        if scatter != (reduction == "stack"):
            raise ValueError(
                f"reduce_ must keep the shape, and {reduction!r} with scatter={scatter} does not"
            )
        return self.reduce(dims, reduction, scatter, mesh, out=self)

    def to_mesh(self, mesh: object, stream: Stream | None = None) -> "Tensor":
        """A copy on another mesh. Ranks pair up by dimension name, and new dimensions repeat it."""
        copy: Tensor = self.slice_mesh().to_mesh(mesh, stream)
        return copy

    def slice_mesh(self, **dims: int | slice) -> Any:
        """Some ranks' shards, to be given to `to_mesh`."""
        return MeshSliceTensor(self, self.mesh.slice(**dims))

    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        return functions.intercept(function, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        return dispatch.dispatch(op, args, kwargs or {})

    def __repr__(self) -> str:
        grad = ", requires_grad=True" if self.requires_grad else ""
        ending = ", dropped" if self.dropped else ""
        return f"monarch.Tensor({self._handle.layout}, {self.mesh}, {self.stream}{grad}{ending})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __deepcopy__(self, memo: dict[int, object]) -> "Tensor":
        if not self.is_leaf:
            raise RuntimeError("only a Tensor that is a leaf of its graph can be deep-copied")
        copy: Tensor = self.detach().clone().requires_grad_(self.requires_grad)
        copy.__dict__ = self.__dict__ | {"_handle": copy._handle}
        copy.grad = None if self.grad is None else self.grad.__deepcopy__(memo)
        return copy

    def __copy__(self) -> "Tensor":
        alias: Tensor = self.detach().requires_grad_(self.requires_grad)
        return alias

    __hash__ = object.__hash__


class MeshSliceTensor:
    """Some ranks' shards of a Tensor. All that it can do is be copied to a mesh."""

    def __init__(self, tensor: Tensor, mesh: DeviceMesh) -> None:
        self._tensor = tensor
        self._mesh = mesh

    def to_mesh(self, mesh: Any, stream: Stream | None = None) -> Tensor:
        copy: Tensor = copy_to_mesh(self._tensor, self._mesh, mesh, stream)
        return copy


shortcuts.install(Tensor)
