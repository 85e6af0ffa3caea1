"""A text picture of a Shape."""

from collections.abc import Callable

from monarch.shape.shape import Shape

DIMENSIONS_MAX = 3


def rank_table(shape: Shape, cell: Callable[[int], str]) -> str:
    """A grid of `cell(rank)` for each element of `shape.ndslice`.

    The last dimension runs across and the one before it down; a third gives a grid per index.
    """
    labels = shape.labels
    if len(labels) > DIMENSIONS_MAX:
        raise ValueError(
            f"a table shows at most {DIMENSIONS_MAX} dimensions, but {shape} has {len(labels)}; "
            "slice it first"
        )
    if not labels:
        return cell(shape.ndslice.offset)
    if len(labels) == DIMENSIONS_MAX:
        return "\n\n".join(
            f"{heading}\n{rank_table(layer, cell)}" for heading, layer in _layers(shape)
        )
    across = labels[-1]
    header = [f"{across}={index}" for index in range(shape.extent[across])]
    if len(labels) == 1:
        return _align([header, [*map(cell, shape.ndslice)]])
    rows = [[heading, *map(cell, row.ndslice)] for heading, row in _layers(shape)]
    return _align([["", *header], *rows])


def _layers(shape: Shape) -> list[tuple[str, Shape]]:
    """A heading and the remaining shape for each index of the outermost dimension."""
    label = shape.labels[0]
    return [(f"{label}={index}", shape.at(label, index)) for index in range(shape.extent[label])]


def _align(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
