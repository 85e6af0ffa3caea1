"""A Shape under the interface that Meta's Monarch calls a region."""

from typing import SupportsIndex

from monarch.shape.ndslice import NDSlice
from monarch.shape.point import Point
from monarch.shape.shape import Shape


class Region:
    """The part of a whole mesh that a slice of it holds.

    Args:
        labels: The name of each dimension, outermost first.
        slice: The ranks, with a dimension for each label.
    """

    def __init__(self, labels: list[str], slice: NDSlice) -> None:
        self._shape = Shape(labels, slice)

    @property
    def labels(self) -> list[str]:
        """The names of the dimensions, outermost first."""
        return self._shape.labels

    def slice(self) -> NDSlice:
        """Returns the ranks without the labels."""
        return self._shape.ndslice

    def as_shape(self) -> Shape:
        """Returns the same labels and ranks as a `Shape`."""
        return self._shape

    def point_of_base_rank(self, rank: SupportsIndex) -> Point:
        """Returns the place in this region of a `rank` of the whole mesh, or raises ValueError."""
        return Point(self._shape.ndslice.index(rank), self._shape.extent)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Region) and self._shape == other._shape

    def __hash__(self) -> int:
        return hash(self._shape)

    def __repr__(self) -> str:
        return f"Region({self.labels}, {self._shape.ndslice})"
