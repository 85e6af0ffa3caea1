"""A strided, n-dimensional set of ranks.

Strides must nest: each one steps past everything that the smaller ones can reach. So no rank
appears twice, and a rank's coordinates fall out of dividing by the strides, widest first.
Slicing with any step and splitting both preserve this.
"""

import operator
from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import Any, SupportsIndex, overload

from monarch._public import public


def row_major_strides(sizes: Sequence[int], innermost: int = 1) -> list[int]:
    strides = []
    for size in reversed(sizes):
        strides.append(innermost)
        innermost *= size
    return strides[::-1]


@public("monarch")
class NDSlice:
    """An n-dimensional array of ranks, which is described by an offset, sizes and strides as a
    tensor's memory is.

    The rank at given coordinates is `offset + sum(coordinate * stride)`. It is also a sequence of
    those ranks in row-major order, and an index into that sequence is called a position.

    Args:
        offset: The first rank.
        sizes: The size of each dimension, outermost first.
        strides: For each dimension, how far apart in rank two neighbours along it are.

    Raises:
        ValueError: The offset is negative, a size or stride is under 1, their numbers differ, or a
            stride does not step past all that the smaller ones reach.
    """

    __slots__ = ("_length", "_offset", "_sizes", "_strides", "_widest_first")

    def __init__(
        self,
        *,
        offset: SupportsIndex,
        sizes: Iterable[SupportsIndex],
        strides: Iterable[SupportsIndex],
    ) -> None:
        self._offset = operator.index(offset)
        self._sizes = tuple(map(operator.index, sizes))
        self._strides = tuple(map(operator.index, strides))
        if len(self._sizes) != len(self._strides):
            raise ValueError(f"sizes {self.sizes} and strides {self.strides} differ in length")
        if self._offset < 0:
            raise ValueError(f"offset must not be negative, got {self._offset}")
        if min(self._sizes, default=1) < 1:
            raise ValueError(f"sizes must be at least 1, got {self.sizes}")
        if min(self._strides, default=1) < 1:
            raise ValueError(f"strides must be at least 1, got {self.strides}")
        self._length = prod(self._sizes)

        # A dimension of size 1 never takes a step, so its stride cannot collide.
        narrowest_first = sorted(
            (stride, size, dim)
            for dim, (size, stride) in enumerate(zip(self._sizes, self._strides, strict=True))
            if size > 1
        )
        reach = 0
        for stride, size, _ in narrowest_first:
            if stride <= reach:
                raise ValueError(
                    f"strides {self.strides} overlap for sizes {self.sizes}: stride {stride} "
                    f"must exceed {reach}, the reach of the narrower dimensions"
                )
            reach += (size - 1) * stride
        self._widest_first = tuple(reversed(narrowest_first))

    @staticmethod
    def new_row_major(sizes: Iterable[SupportsIndex]) -> "NDSlice":
        """Returns the ranks 0, 1, 2, ... arranged so that the last dimension varies fastest.

        Args:
            sizes: The size of each dimension, outermost first.
        """
        int_sizes = [operator.index(size) for size in sizes]
        return NDSlice(offset=0, sizes=int_sizes, strides=row_major_strides(int_sizes))

    @staticmethod
    def from_list(ranks: Iterable[SupportsIndex]) -> "list[NDSlice]":
        """Divides a list of ranks into one-dimensional slices, which in turn give that list back.

        Each slice is the longest run, from where the last ended, that rises by a constant step.

        Args:
            ranks: The ranks, in any order.
        """
        values = [operator.index(rank) for rank in ranks]
        runs = []
        start = 0
        while start < len(values):
            end = start + 1
            step = 1
            if end < len(values) and values[end] > values[start]:
                step = values[end] - values[start]
            while end < len(values) and values[end] - values[end - 1] == step:
                end += 1
            runs.append(NDSlice(offset=values[start], sizes=[end - start], strides=[step]))
            start = end
        return runs

    @property
    def offset(self) -> int:
        """The first rank, whose coordinates are all 0."""
        return self._offset

    @property
    def sizes(self) -> list[int]:
        """The size of each dimension, outermost first."""
        return list(self._sizes)

    @property
    def strides(self) -> list[int]:
        """The difference in rank between neighbours along each dimension."""
        return list(self._strides)

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self._sizes)

    @property
    def is_dense(self) -> bool:
        """Whether the ranks count up from the offset without a gap."""
        expected = 1
        for size, stride in zip(reversed(self._sizes), reversed(self._strides), strict=True):
            if size > 1 and stride != expected:
                return False
            expected *= size
        return True

    def get(self, position: SupportsIndex) -> int:
        """Returns the rank at a position. `index` is its inverse.

        Args:
            position: An index into the ranks in row-major order, from 0.

        Raises:
            IndexError: The position is negative or out of range.
        """
        rest = operator.index(position)
        if not 0 <= rest < self._length:
            raise IndexError(f"position {rest} is out of range for {self._length} ranks")
        rank = self._offset
        for dim in range(len(self._sizes) - 1, -1, -1):
            rest, coordinate = divmod(rest, self._sizes[dim])
            rank += coordinate * self._strides[dim]
        return rank

    def nditem(self, coordinates: Iterable[SupportsIndex]) -> int:
        """Returns the rank at some coordinates. `coordinates` is its inverse.

        Args:
            coordinates: An index for each dimension.

        Raises:
            IndexError: An index is out of range, or their number is wrong.
        """
        indices = [operator.index(coordinate) for coordinate in coordinates]
        if len(indices) != len(self._sizes) or not all(
            0 <= index < size for index, size in zip(indices, self._sizes, strict=True)
        ):
            raise IndexError(f"coordinates {indices} do not fit sizes {self.sizes}")
        return self._offset + sum(
            index * stride for index, stride in zip(indices, self._strides, strict=True)
        )

    def coordinates(self, rank: SupportsIndex) -> list[int]:
        """Returns a rank's index along each dimension. `nditem` is its inverse.

        Args:
            rank: One of this slice's ranks.

        Raises:
            ValueError: The rank is not in this slice.
        """
        coordinates = self._locate(operator.index(rank))
        if coordinates is None:
            raise ValueError(f"rank {rank} is not in {self}")
        return coordinates

    def index(self, rank: SupportsIndex) -> int:
        """Returns a rank's position in row-major order. `get` is its inverse.

        Args:
            rank: One of this slice's ranks.

        Raises:
            ValueError: The rank is not in this slice.
        """
        position = 0
        for dim, coordinate in enumerate(self.coordinates(rank)):
            position = position * self._sizes[dim] + coordinate
        return position

    def _locate(self, rank: int) -> list[int] | None:
        rest = rank - self._offset
        if rest < 0:
            return None
        coordinates = [0] * len(self._sizes)
        for stride, size, dim in self._widest_first:
            coordinate, rest = divmod(rest, stride)
            if coordinate >= size:
                return None
            coordinates[dim] = coordinate
        return None if rest else coordinates

    def __contains__(self, rank: Any) -> bool:
        try:
            return self._locate(operator.index(rank)) is not None
        except TypeError:
            return False

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        if self.is_dense:
            return iter(range(self._offset, self._offset + self._length))
        ranks = [self._offset]
        for size, stride in zip(self._sizes, self._strides, strict=True):
            if size > 1:
                steps = range(0, size * stride, stride)
                ranks = [base + step for base in ranks for step in steps]
        return iter(ranks)

    @overload
    def __getitem__(self, key: SupportsIndex) -> int: ...
    @overload
    def __getitem__(self, key: slice) -> tuple[int, ...]: ...
    def __getitem__(self, key: SupportsIndex | slice) -> int | tuple[int, ...]:
        if isinstance(key, slice):
            return tuple(map(self.get, range(self._length)[key]))
        position = operator.index(key)
        return self.get(position + self._length if -self._length <= position < 0 else position)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, NDSlice):
            return NotImplemented
        return (
            self._offset == other._offset
            and self._sizes == other._sizes
            and self._strides == other._strides
        )

    def __hash__(self) -> int:
        return hash((self._offset, self._sizes, self._strides))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._offset, self._sizes, self._strides)

    def __repr__(self) -> str:
        return f"Slice {{ offset: {self._offset}, sizes: {self.sizes}, strides: {self.strides} }}"


def _unpickle(offset: int, sizes: tuple[int, ...], strides: tuple[int, ...]) -> NDSlice:
    return NDSlice(offset=offset, sizes=sizes, strides=strides)


Slice = NDSlice
