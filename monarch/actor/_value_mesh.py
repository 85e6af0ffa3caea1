"""One value per rank."""

from collections.abc import Iterable, Iterator
from typing import Generic, Self, TypeVar

from monarch._public import public
from monarch.runtime.util import either
from monarch.shape import MeshTrait, Point, Shape

R = TypeVar("R")

_ROWS_MAX = 32  # in a repr


@public("monarch.actor")
class ValueMesh(MeshTrait, Generic[R]):
    """A mesh that holds one value for each rank, such as the replies to `Endpoint.call`.

    It can be sliced and reshaped like any mesh. Iterating over it gives `(point, value)` pairs.

    Args:
        shape: The mesh's dimensions.
        values: One value for each rank, in row-major order.
    """

    def __init__(self, shape: Shape, values: Iterable[R]) -> None:
        self._shape = shape
        self._values = list(values)
        if len(self._values) != len(shape):
            raise ValueError(f"{shape} needs {len(shape)} values, got {len(self._values)}")

    @classmethod
    def from_indexed(cls, shape: Shape, pairs: Iterable[tuple[int, R]]) -> Self:
        """Returns a mesh of values that come with their positions, in any order.

        Args:
            shape: The mesh's dimensions.
            pairs: A `(position, value)` for each rank. Of two for one position, the later counts.

        Raises:
            ValueError: A position is missing or out of range.
        """
        values, positions = dict(pairs), range(len(shape))
        if strays := [position for position in values if position not in positions]:
            raise ValueError(f"position {strays[0]!r} is out of range in {shape.extent}")
        if missing := [position for position in positions if position not in values]:
            raise ValueError(
                f"{shape} needs {len(shape)} values, and position {missing[0]} has none"
            )
        return cls(shape, map(values.__getitem__, positions))

    def item(self, /, **coordinates: int) -> R:
        """Returns the value at one place, as in `replies.item(hosts=0, gpus=1)`.

        Args:
            **coordinates: An index for every dimension.

        Raises:
            KeyError: The names are not exactly the mesh's dimensions.
            IndexError: An index is negative or out of range.
        """
        extent = self._shape.extent
        if coordinates.keys() != extent.keys():
            raise KeyError(f"item() needs exactly the dimensions of {extent}, got {[*coordinates]}")
        position = 0
        for label, size in extent.items():
            if not 0 <= coordinates[label] < size:
                raise IndexError(f"{label}={coordinates[label]} is out of range in {extent}")
            position = position * size + coordinates[label]
        return self._values[position]

    def get(self, position: int | None = None, *, rank: int | None = None) -> R:
        """Returns the value at one position.

        Args:
            position: An index into `values()`, from 0.
            rank: Another name for `position`.

        Raises:
            ValueError: The position is negative or out of range.
        """
        position = either("ValueMesh.get", position=position, rank=rank)
        if not 0 <= position < len(self._values):
            raise ValueError(f"position {position} is out of range in {self._shape.extent}")
        return self._values[position]

    def values(self) -> list[R]:
        """Returns a list of the values, in order of rank."""
        return list(self._values)

    def items(self) -> Iterator[tuple[Point, R]]:
        """Returns an iterator of `(point, value)` pairs, in order of rank."""
        extent = self._shape.extent
        return ((Point(position, extent), value) for position, value in enumerate(self._values))

    def __iter__(self) -> Iterator[tuple[Point, R]]:
        return self.items()

    def __repr__(self) -> str:
        extent, count = self._shape.extent, len(self._values)

        def rows(positions: range) -> list[str]:
            texts = (f"{Point(at, extent)}: {self._values[at]!r}" for at in positions)
            return [text.replace("\n", "\n    ") for text in texts]

        if count <= _ROWS_MAX:
            shown = rows(range(count))
        else:
            edge = _ROWS_MAX // 4
            gap = f"... {count - 2 * edge} more ..."
            shown = [*rows(range(edge)), gap, *rows(range(count - edge, count))]
        return "\n  ".join([f"ValueMesh({extent}):", *shown])

    def _new_with_shape(self, shape: Shape) -> Self:
        position_of = self._shape.ndslice.index
        values = [self._values[position_of(rank)] for rank in shape.ndslice]
        return type(self)(Shape.from_sizes(shape.extent), values)
