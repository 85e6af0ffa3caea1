"""An NDSlice whose dimensions have labels."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any, SupportsIndex

from monarch._public import public
from monarch.shape.extent import Extent
from monarch.shape.ndslice import NDSlice


@public("monarch")
class Shape:
    """The ranks of a mesh, arranged along labelled dimensions.

    Selecting a part keeps each rank's number, so the part says which ranks of the whole it holds.

    Args:
        labels: The name of each dimension, outermost first.
        ndslice: The ranks, with a dimension for each label.

    Raises:
        ValueError: A label repeats, or there is not one for each dimension.
    """

    __slots__ = ("_extent", "_ndslice")

    def __init__(self, labels: Iterable[str], ndslice: NDSlice) -> None:
        self._extent = Extent(labels, ndslice.sizes)
        self._ndslice = ndslice

    @staticmethod
    def from_sizes(sizes: Mapping[str, SupportsIndex]) -> "Shape":
        """Returns the shape of a whole mesh, whose ranks are 0, 1, 2, ... in row-major order.

        Args:
            sizes: The size of each dimension by its label, outermost first.

        Raises:
            ValueError: A size is not an int of at least 1.
        """
        extent = Extent(sizes.keys(), sizes.values())
        return Shape(extent.labels, NDSlice.new_row_major(extent.sizes))

    @staticmethod
    def unity() -> "Shape":
        """Returns the shape with no dimensions, whose one element is rank 0."""
        return Shape.from_sizes({})

    @property
    def labels(self) -> list[str]:
        """The names of the dimensions, outermost first."""
        return self._extent.labels

    @property
    def ndslice(self) -> NDSlice:
        """The ranks without the labels, as an `NDSlice`."""
        return self._ndslice

    @property
    def extent(self) -> Extent:
        """The labels and sizes without the ranks, as an `Extent`."""
        return self._extent

    def ranks(self) -> list[int]:
        """Returns a list of the ranks, in row-major order."""
        return list(self._ndslice)

    def coordinates(self, rank: SupportsIndex) -> dict[str, int]:
        """Returns a rank's index along each dimension, in a dict by label.

        Args:
            rank: One of `ranks()`.

        Raises:
            ValueError: The rank is not in this shape.
        """
        return dict(zip(self._extent, self._ndslice.coordinates(rank), strict=True))

    def at(self, label: str, index: SupportsIndex) -> "Shape":
        """Returns the part at one index of a dimension, without that dimension.

        Args:
            label: The dimension's name.
            index: The index along it, from 0.

        Raises:
            ValueError: There is no such dimension.
            IndexError: The index is negative or out of range.
        """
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
        """Returns the part at one index of each of several dimensions, as `at` does for one.

        Args:
            **coordinates: An index for each dimension to remove.
        """
        shape = self
        for label, index in coordinates.items():
            shape = shape.at(label, index)
        return shape

    def select(self, label: str, selection: slice) -> "Shape":
        """Returns the part in a range of one dimension, and keeps that dimension.

        Args:
            label: The dimension's name.
            selection: A `slice`, whose bounds work as they do on a list.

        Raises:
            ValueError: There is no such dimension, or the slice is empty or has a negative step.
        """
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
