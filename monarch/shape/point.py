"""One place in an Extent."""

import operator
from collections.abc import Iterator, Mapping
from math import prod
from typing import Any, SupportsIndex

from monarch._public import public
from monarch.shape.extent import Extent
from monarch.shape.shape import Shape


@public("monarch.actor")
class Point(Mapping[str, int]):
    """One place in a mesh, as a read-only mapping from each dimension's label to an index. So
    `point["gpus"]` is a coordinate, and `mesh.slice(**point)` picks that place.

    Two Points are equal if their ranks and extents are. Against any other mapping, only the indices
    count.

    Args:
        rank: The place's position in row-major order, from 0.
        extent: The mesh's dimensions. Of a Shape, only the labels and sizes are used.

    Raises:
        ValueError: The rank is out of range.
    """

    # One is made for every reply, so the indices are worked out only on demand.
    __slots__ = ("_extent", "_rank")

    def __init__(self, rank: SupportsIndex, extent: Extent | Shape) -> None:
        if isinstance(extent, Shape):
            extent = extent._extent
        self._rank = rank = operator.index(rank)
        self._extent = extent
        if not 0 <= rank < extent._nelements:
            raise ValueError(f"rank {rank} is out of range for extent {extent}")

    @property
    def rank(self) -> int:
        """The position of this place in row-major order, from 0."""
        return self._rank

    @property
    def extent(self) -> Extent:
        """The labels and sizes of the mesh that this is a place in."""
        return self._extent

    @property
    def shape(self) -> Shape:
        """The row-major Shape of the extent, in which `rank` has this Point's coordinates."""
        return Shape.from_sizes(self._extent)

    def size(self, label: str) -> int:
        """Returns the size of one dimension of the mesh that this is a place in.

        Args:
            label: The dimension's name.

        Raises:
            ValueError: There is no such dimension. The error is a KeyError too.
        """
        return self._extent[label]

    def __getitem__(self, label: str) -> int:
        dim = self._extent.dimension_of(label)
        sizes = self._extent._sizes
        return self._rank // prod(sizes[dim + 1 :]) % sizes[dim]

    def __contains__(self, label: object) -> bool:
        return label in self._extent

    def __iter__(self) -> Iterator[str]:
        return iter(self._extent)

    def __len__(self) -> int:
        return len(self._extent)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Point):
            return self._rank == other._rank and self._extent == other._extent
        return super().__eq__(other)

    def __hash__(self) -> int:
        return hash((self._rank, self._extent))

    def __reduce__(self) -> tuple[Any, ...]:
        return Point, (self._rank, self._extent)

    def __repr__(self) -> str:
        places = (f"{label!r}: {self[label]}/{size}" for label, size in self._extent.items())
        return "{" + ", ".join(places) + "}"
