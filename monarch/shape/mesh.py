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
        """Select along dimensions: an int removes its dimension and a slice keeps it."""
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
        """Replace dimensions in place, as in `split(gpus=("dp", "tp"), tp=2)`.

        The first label is outermost. One size of each split may be left to inference.
        """
        return self._new_with_shape(split_shape(self._shape, labels_and_sizes))

    def rename(self, /, **new_labels: str) -> Self:
        """Relabel dimensions, as in `rename(hosts="dp")`."""
        return self._new_with_shape(rename_shape(self._shape, new_labels))

    def flatten(self, name: str) -> Self:
        """Merge all dimensions into one. The ranks must be consecutive."""
        return self._new_with_shape(flatten_shape(self._shape, name))

    def size(self, dim: str | Sequence[str] | None = None) -> int:
        """The size of the whole mesh, of one dimension, or of several multiplied."""
        extent = self._shape.extent
        if dim is None:
            return extent.nelements
        if isinstance(dim, str):
            return extent[dim]
        return prod(extent[label] for label in dim)

    @_ShadowableProperty
    def sizes(self) -> dict[str, int]:
        """The size of each dimension, outermost first."""
        return dict(self._shape.extent)

    @_ShadowableProperty
    def extent(self) -> Extent:
        """The labels and sizes of the dimensions."""
        return self._shape.extent

    def __len__(self) -> int:
        return len(self._shape)
