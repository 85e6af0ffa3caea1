"""`monarch.Tensor`: one local tensor on each rank of a mesh, all of the same form."""

from collections.abc import Sequence
from typing import Any

import torch

from monarch.tensor_engine._handles import Handle, RemoteValue
from monarch.tensor_engine._stream import Stream

_make_wrapper = torch.Tensor._make_wrapper_subclass


class Tensor(RemoteValue, torch.Tensor):  # type: ignore[misc]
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
        from monarch.tensor_engine._communication import reduce_one

        return reduce_one(self, dims, reduction, scatter, mesh, out)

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
        from monarch.tensor_engine._communication import MeshSliceTensor

        return MeshSliceTensor(self, self.mesh.slice(**dims))

    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _functions.intercept(function, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        return _dispatch.dispatch(op, args, kwargs or {})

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


def wrap(handle: Handle) -> Tensor:
    layout: Any = handle.layout
    tensor: Tensor = _make_wrapper(Tensor, *layout.wrapper_arguments)
    tensor._handle = handle
    if layout.lazily:
        layout.set_flags(tensor)
    return tensor


# These make Tensors, and Tensors call them.
from monarch.tensor_engine import (  # noqa: E402
    _dispatch,
    _functions,
    _shortcuts,
    _special_cases,  # noqa: F401  (registers them)
)

_shortcuts.install(Tensor)
