"""The labels and sizes of a mesh's dimensions, without its ranks."""

import operator
from collections.abc import Iterable, Iterator, Mapping
from math import prod
from typing import Any, SupportsIndex

from monarch._public import public


class UnknownLabelError(ValueError, KeyError):
    """No dimension has this label. Also a KeyError, as the Mapping protocol needs."""

    # KeyError would print the message inside quotes.
    __str__ = BaseException.__str__


def checked_size(label: object, size: Any) -> int:
    """`size` as a plain int, or a ValueError that names the dimension."""
    try:
        # True is an int to Python, but `gpus=True` is a mistake.
        if not isinstance(size, bool) and (count := operator.index(size)) >= 1:
            return count
    except TypeError:
        pass
    raise ValueError(f"size of dimension {label!r} must be an int of at least 1, got {size!r}")


# Not monarch.actor, which its user may not have imported: cloudpickle would then copy the class.
@public("monarch")
class Extent(Mapping[str, int]):
    """The dimensions of a mesh, as a read-only mapping from label to size, outermost first.

    As with OrderedDict, order counts when two Extents are compared, but not against other mappings.

    Args:
        labels: The name of each dimension.
        sizes: The size of each.

    Raises:
        ValueError: A label repeats, a size is not an int of at least 1, or their numbers differ.
    """

    __slots__ = ("_labels", "_nelements", "_sizes")

    def __init__(self, labels: Iterable[str], sizes: Iterable[SupportsIndex]) -> None:
        if isinstance(labels, str):
            raise ValueError(f"labels must be a sequence of strings, not the string {labels!r}")
        self._labels = labels = tuple(labels)
        given: tuple[Any, ...] = tuple(sizes)
        if len(labels) != len(given):
            raise ValueError(f"labels {list(labels)} and sizes {list(given)} differ in length")
        for label in labels:
            if not isinstance(label, str):
                raise ValueError(f"dimension label {label!r} must be a string")
            if labels.count(label) > 1:
                raise ValueError(f"duplicate dimension label {label!r} in {list(labels)}")
        for size in given:
            # Plain positive ints, the usual case, need neither a call nor a copy.
            if type(size) is not int or size < 1:
                given = tuple(map(checked_size, labels, given))
                break
        self._sizes: tuple[int, ...] = given
        self._nelements = prod(self._sizes)

    @property
    def labels(self) -> list[str]:
        """The names of the dimensions, outermost first."""
        return list(self._labels)

    @property
    def sizes(self) -> list[int]:
        """The sizes of the dimensions, in the order of `labels`."""
        return list(self._sizes)

    @property
    def nelements(self) -> int:
        """The number of ranks, which is the product of the sizes."""
        return self._nelements

    def dimension_of(self, label: str) -> int:
        """Returns the index of a dimension, counting from 0 for the outermost.

        Args:
            label: The dimension's name.

        Raises:
            ValueError: There is no such dimension. The error is a KeyError too.
        """
        try:
            return self._labels.index(label)
        except ValueError:
            raise UnknownLabelError(f"no dimension {label!r} in {self}") from None

    def __getitem__(self, label: str) -> int:
        return self._sizes[self.dimension_of(label)]

    def __contains__(self, label: object) -> bool:
        return label in self._labels

    def __iter__(self) -> Iterator[str]:
        return iter(self._labels)

    def __len__(self) -> int:
        return len(self._labels)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Extent):
            return self._labels == other._labels and self._sizes == other._sizes
        return super().__eq__(other)

    def __hash__(self) -> int:
        return hash((self._labels, self._sizes))

    def __reduce__(self) -> tuple[Any, ...]:
        return Extent, (self._labels, self._sizes)

    def __str__(self) -> str:
        return "{" + ", ".join(f"{label}: {size}" for label, size in self.items()) + "}"

    def __repr__(self) -> str:
        return f"Extent({self.labels}, {self.sizes})"
