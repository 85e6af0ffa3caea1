"""`monarch.Tensor`: one local tensor on each rank of a mesh, all of the same form."""

from collections.abc import Sequence
from typing import Any

import torch

from monarch._public import public
from monarch.tensor_engine._objects.communication import copy_to_mesh, reduce_one
from monarch.tensor_engine._objects.mesh import DeviceMesh
from monarch.tensor_engine._objects.placed import Placed
from monarch.tensor_engine._objects.stream import Stream
from monarch.tensor_engine._ops import copying, dispatch, functions, reading, shortcuts
from monarch.tensor_engine._values import misuse
from monarch.tensor_engine._values.state import state
from monarch.tensor_engine._values.wrapping import wrap_as


@public("monarch")
@wrap_as
class Tensor(Placed, torch.Tensor):  # type: ignore[misc]
    """A `torch.Tensor` that stands for one tensor on each rank of a mesh, all of the same shape,
    dtype and device type. Torch ops make these while a mesh is active.

    The script knows its form but not its data, so `item()` and the like raise, except under
    `monarch.waiting_for_values`. `monarch.inspect` and `monarch.fetch_shard` get a rank's copy.
    """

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
        """Combines the tensors of the ranks that differ only in `dims`.

        Args:
            dims: A dimension of the mesh, or several. An empty sequence means all.
            reduction: "sum", "avg", "product", "min", "max", "band", "bor" or "bxor"; or "stack",
                which makes each rank's tensor a row of the result.
            scatter: Whether rank i gets only the combination of everyone's row i. That needs one
                row for each rank.
            mesh: Must be None. Call `to_mesh` on the result instead.
            out: A Tensor to write the result to.

        Returns:
            A Tensor on the same mesh, with the same dtype.

        Raises:
            KeyError: The mesh has no such dimension.
            ValueError: The reduction is unknown or does not suit the dtype, "stack" or `scatter`
                has several dimensions, or `out` has another form than the result.
            TypeError: The Tensor requires grad, cannot be used on the active stream, or has the
                wrong number of rows to scatter.
            NotImplementedError: `mesh` is given.
        """
        result: Tensor = reduce_one(self, dims, reduction, scatter, mesh, out)
        return result

    def reduce_(
        self,
        dims: str | Sequence[str],
        reduction: str = "sum",
        scatter: bool = False,
        mesh: object = None,
    ) -> "Tensor":
        """Does what `reduce` does, in place. Only the forms that keep the shape are allowed.

        Args:
            dims: A dimension of the mesh, or several. An empty sequence means all.
            reduction: As for `reduce`.
            scatter: Must be True for "stack", and False for the others.
            mesh: Must be None.

        Returns:
            An alias of this Tensor.

        Raises:
            ValueError: The shape would change. The errors of `reduce` apply too.
        """
        if scatter != (reduction == "stack"):
            raise ValueError(
                f"reduce_ must keep the shape, and {reduction!r} with scatter={scatter} does not"
            )
        return self.reduce(dims, reduction, scatter, mesh, out=self)

    def to_mesh(self, mesh: object, stream: Stream | None = None) -> "Tensor":
        """Copies the Tensor to another view of the same proc mesh.

        Ranks pair up by the names of their dimensions, and the target's other dimensions repeat the
        data.

        Args:
            mesh: The target, a `DeviceMesh` or a `ProcMesh`.
            stream: The stream that the copy belongs to. The default is the active one.

        Returns:
            The copy.

        Raises:
            ValueError: The target has another engine, or lacks one of the source's dimensions at
                the same size.
            TypeError: The Tensor requires grad, or cannot be used on the active stream.
        """
        copy: Tensor = self.slice_mesh().to_mesh(mesh, stream)
        return copy

    def slice_mesh(self, **dims: int | slice) -> Any:
        """Picks the ranks whose tensors a following `to_mesh` will send.

        Args:
            **dims: For a dimension's name, an int, which removes it, or a slice, which keeps it.

        Returns:
            An object whose only method is `to_mesh(mesh, stream=None)`.
        """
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
        storage = self._handle.storage
        is_here = storage.site.stream is state.stream and state.recording is None
        if state.reader is not None and is_here and not misuse.access_problems(storage, False):
            return reading.text_of(self)
        grad = ", requires_grad=True" if self.requires_grad else ""
        ending = ", dropped" if self.dropped else ""
        return f"monarch.Tensor({self._handle.layout}, {self.mesh}, {self.stream}{grad}{ending})"

    def __format__(self, spec: str) -> str:
        is_number = spec or (state.reader is not None and self.ndim == 0)
        return format(self.item(), spec) if is_number else repr(self)

    def __deepcopy__(self, memo: dict[int, object]) -> "Tensor":
        copy: Tensor = copying.deep_copy(self, memo)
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
        """Copies the picked ranks' tensors to `mesh`, on `stream`, as `Tensor.to_mesh` does."""
        copy: Tensor = copy_to_mesh(self._tensor, self._mesh, mesh, stream)
        return copy


shortcuts.install(Tensor)
