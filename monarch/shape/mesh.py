"""The operations that host, proc, actor and value meshes share."""

import builtins
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, Generic, Self, SupportsIndex, TypeVar

from monarch.shape.extent import Extent
from monarch.shape.reshape import flatten_shape, rename_shape, split_shape
from monarch.shape.shape import Shape

T = TypeVar("T")


class _ShadowableProperty(Generic[T]):
    """A computed attribute that, like a method and unlike `property`, an instance can shadow."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        return self if instance is None else self._compute(instance)  # type: ignore[return-value]


class MeshTrait:
    """A mixin for meshes. Subclasses supply `_shape` and `_new_with_shape`.

    An actor's endpoint may shadow any public name here on the instance, so these methods
    never call one another.
    """

    __slots__ = ()

    _shape: Shape

    def _new_with_shape(self, shape: Shape) -> Self:
        """A view of this mesh; the ranks of `shape` are among those of `self._shape`."""
        raise NotImplementedError(f"{type(self).__name__} must define _new_with_shape")

    def slice(self, /, **selections: SupportsIndex | builtins.slice) -> Self:
        """Returns a part of this mesh, as in `mesh.slice(hosts=0, gpus=slice(0, 4))`.

        Args:
            **selections: For each dimension to narrow, an int, which removes the dimension, or a
                `slice`, which keeps it.

        Raises:
            TypeError: The mesh has no such dimension.
            IndexError: An int is negative or out of range.
            ValueError: A slice is empty, or has a negative step.
        """
        shape = self._shape
        for label in selections:
            if label not in shape.extent:
                raise TypeError(f"no dimension {label!r} to slice in {shape.extent}")
        for label, selection in selections.items():
            if isinstance(selection, builtins.slice):
                shape = shape.select(label, selection)
            else:
                shape = shape.at(label, selection)
        return self._new_with_shape(shape)

    def split(self, /, **labels_and_sizes: Sequence[str] | SupportsIndex) -> Self:
        """Returns the same ranks with dimensions divided, as in `split(gpus=("dp", "tp"), tp=2)`.

        Args:
            **labels_and_sizes: For each dimension to divide, the labels of its parts, outermost
                first; and for each part, its size. One size of each split may be left out.

        Raises:
            ValueError: A label is unknown or repeats, or the sizes do not divide a dimension
                exactly.
        """
        return self._new_with_shape(split_shape(self._shape, labels_and_sizes))

    def rename(self, /, **new_labels: str) -> Self:
        """Returns the same ranks with dimensions renamed, as in `rename(hosts="dp")`.

        Args:
            **new_labels: For each dimension to rename, its new label.

        Raises:
            ValueError: The mesh has no such dimension, or two would have the same label.
        """
        return self._new_with_shape(rename_shape(self._shape, new_labels))

    def flatten(self, name: str) -> Self:
        """Returns the same ranks, in the same order, along a single dimension.

        Args:
            name: That dimension's label.

        Raises:
            ValueError: The ranks are not consecutive, as in a slice that skips some.
        """
        return self._new_with_shape(flatten_shape(self._shape, name))

    def size(self, dim: str | Sequence[str] | None = None) -> int:
        """Returns the number of ranks in the mesh, or along some of its dimensions.

        Args:
            dim: One dimension's label, or several, whose sizes are multiplied. None means all.

        Raises:
            ValueError: The mesh has no such dimension. The error is a KeyError too.
        """
        extent = self._shape.extent
        if dim is None:
            return extent.nelements
        if isinstance(dim, str):
            return extent[dim]
        return prod(extent[label] for label in dim)

    @_ShadowableProperty
    def sizes(self) -> dict[str, int]:
        """A dict from each dimension's label to its size, outermost first."""
        return dict(self._shape.extent)

    @_ShadowableProperty
    def extent(self) -> Extent:
        """The labels and sizes of the dimensions, as an `Extent`."""
        return self._shape.extent

    def __len__(self) -> int:
        return len(self._shape)
