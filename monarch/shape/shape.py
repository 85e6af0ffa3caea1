"""An NDSlice whose dimensions have labels."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any, SupportsIndex

from monarch.shape.extent import Extent
from monarch.shape.ndslice import NDSlice


class Shape:
    """The ranks of a mesh, arranged along labelled dimensions."""

    __slots__ = ("_extent", "_ndslice")

    def __init__(self, labels: Iterable[str], ndslice: NDSlice) -> None:
        self._extent = Extent(labels, ndslice.sizes)
        self._ndslice = ndslice

    @staticmethod
    def from_sizes(sizes: Mapping[str, SupportsIndex]) -> "Shape":
        """The ranks 0, 1, 2, ... in row-major order, with the first label outermost."""
        extent = Extent(sizes.keys(), sizes.values())
        return Shape(extent.labels, NDSlice.new_row_major(extent.sizes))

    @staticmethod
    def unity() -> "Shape":
        """The shape with no dimensions, whose one element is rank 0."""
        return Shape.from_sizes({})

    @property
    def labels(self) -> list[str]:
        return self._extent.labels

    @property
    def ndslice(self) -> NDSlice:
        return self._ndslice

    @property
    def extent(self) -> Extent:
        return self._extent

    def ranks(self) -> list[int]:
        return list(self._ndslice)

    def coordinates(self, rank: SupportsIndex) -> dict[str, int]:
        """Where `rank`, an element of `ndslice`, lies along each dimension."""
        return dict(zip(self._extent, self._ndslice.coordinates(rank), strict=True))

    def at(self, label: str, index: SupportsIndex) -> "Shape":
        """Fix one dimension at `index`, which removes it."""
        dim = self._extent.dimension_of(label)
        labels, sizes, strides = self.labels, self._ndslice.sizes, self._ndslice.strides
        try:
            coordinate = operator.index(index)
        except TypeError:
            raise TypeError(f"cannot index dimension {label!r} with {index!r}") from None
        if not 0 <= coordinate < sizes[dim]:
            raise IndexError(
                f"index {coordinate} is out of range for dimension {label!r} of size {sizes[dim]}"
            )
        offset = self._ndslice.offset + coordinate * strides[dim]
        del labels[dim], sizes[dim], strides[dim]
        return Shape(labels, NDSlice(offset=offset, sizes=sizes, strides=strides))

    def index(self, /, **coordinates: SupportsIndex) -> "Shape":
        """`at` for several dimensions at once."""
        shape = self
        for label, index in coordinates.items():
            shape = shape.at(label, index)
        return shape

    def select(self, label: str, selection: slice) -> "Shape":
        """Narrow one dimension, with the bounds and length of slicing a list."""
        dim = self._extent.dimension_of(label)
        sizes, strides = self._ndslice.sizes, self._ndslice.strides
        if not isinstance(selection, slice):
            raise TypeError(f"selecting from dimension {label!r} takes a slice, got {selection!r}")
        try:
            kept = range(sizes[dim])[selection]
        except (TypeError, ValueError) as error:
            raise type(error)(f"bad {selection} for dimension {label!r}: {error}") from None
        if kept.step < 0:
            raise ValueError(f"{selection} for dimension {label!r} has a negative step")
        if not kept:
            raise ValueError(f"{selection} of dimension {label!r} of size {sizes[dim]} is empty")
        offset = self._ndslice.offset + kept.start * strides[dim]
        sizes[dim] = len(kept)
        # A step that is never taken should not make equal selections compare unequal.
        if len(kept) > 1:
            strides[dim] *= kept.step
        return Shape(self._extent, NDSlice(offset=offset, sizes=sizes, strides=strides))

    def __len__(self) -> int:
        return len(self._ndslice)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Shape):
            return NotImplemented
        return self._ndslice == other._ndslice and self._extent == other._extent

    def __hash__(self) -> int:
        return hash((self._extent, self._ndslice))

    def __reduce__(self) -> tuple[Any, ...]:
        return Shape, (self.labels, self._ndslice)

    def __str__(self) -> str:
        return "{" + ",".join(f"{label}={size}" for label, size in self._extent.items()) + "}"

    def __repr__(self) -> str:
        return f"Shape({self.labels}, {self._ndslice})"
