"""Regrouping a Shape's dimensions. The ranks and their order never change."""

from collections.abc import Mapping, Sequence
from math import prod

from monarch.shape.extent import checked_size
from monarch.shape.ndslice import NDSlice, row_major_strides
from monarch.shape.shape import Shape


def split_shape(shape: Shape, arguments: Mapping[str, object]) -> Shape:
    """Each argument gives either an old dimension's new labels or a new dimension's size."""
    new_labels, given_sizes = _parse_split(shape, arguments)
    labels: list[str] = []
    sizes: list[int] = []
    strides: list[int] = []
    for (label, size), stride in zip(shape.extent.items(), shape.ndslice.strides, strict=True):
        if label in new_labels:
            parts = new_labels[label]
            part_sizes = _part_sizes(label, size, parts, given_sizes)
        else:
            parts, part_sizes = [label], [size]
        labels += parts
        sizes += part_sizes
        strides += row_major_strides(part_sizes, innermost=stride)
    return Shape(labels, NDSlice(offset=shape.ndslice.offset, sizes=sizes, strides=strides))


def rename_shape(shape: Shape, new_labels: Mapping[str, str]) -> Shape:
    for label in new_labels:
        shape.extent.dimension_of(label)  # Raises if there is none.
    return Shape([new_labels.get(label, label) for label in shape.labels], shape.ndslice)


def flatten_shape(shape: Shape, label: str) -> Shape:
    ndslice = shape.ndslice
    if not ndslice.is_dense:
        raise ValueError(
            f"cannot flatten {shape}: its strides {ndslice.strides} are not the dense "
            f"row-major {row_major_strides(ndslice.sizes)}"
        )
    return Shape([label], NDSlice(offset=ndslice.offset, sizes=[len(ndslice)], strides=[1]))


def _parse_split(
    shape: Shape, arguments: Mapping[str, object]
) -> tuple[dict[str, Sequence[str]], dict[str, int]]:
    new_labels: dict[str, Sequence[str]] = {}
    given_sizes: dict[str, int] = {}
    for label, value in arguments.items():
        if not isinstance(value, Sequence):
            given_sizes[label] = checked_size(label, value)
        elif label not in shape.extent:
            raise ValueError(
                f"no dimension {label!r} to split in {shape.extent}, and {value!r} is not a size"
            )
        elif isinstance(value, str) or not value or not all(isinstance(v, str) for v in value):
            raise ValueError(f"splitting {label!r} takes a sequence of labels, got {value!r}")
        else:
            new_labels[label] = value
    for label in given_sizes:
        if not any(label in parts for parts in new_labels.values()):
            raise ValueError(f"unused size for {label!r}: no dimension is split into that label")
    return new_labels, given_sizes


def _part_sizes(
    label: str, size: int, parts: Sequence[str], given_sizes: Mapping[str, int]
) -> list[int]:
    known = {part: given_sizes[part] for part in parts if part in given_sizes}
    unknown = [part for part in parts if part not in known]
    if len(set(parts)) < len(parts):
        raise ValueError(f"cannot split {label!r}: duplicate label in {list(parts)}")
    if len(unknown) > 1:
        raise ValueError(
            f"cannot split {label!r}: only one size can be inferred, but {unknown} have none"
        )
    inferred, remainder = divmod(size, prod(known.values()))
    if remainder or (not unknown and inferred != 1):
        raise ValueError(f"cannot split {label!r} of size {size} exactly into sizes {known}")
    return [known.get(part, inferred) for part in parts]
