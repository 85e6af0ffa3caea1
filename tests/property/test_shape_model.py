"""Shapes against a model: a numpy array of ranks and a list of labels."""

import itertools
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from monarch.shape import MeshTrait, NDSlice, Point, Shape

quick = settings(derandomize=True, deadline=None, max_examples=200)

bounds = st.none() | st.integers(-7, 7)
selections = st.integers(-1, 6) | st.builds(slice, bounds, bounds, st.none() | st.integers(1, 4))


class Mesh(MeshTrait):
    def __init__(self, shape):
        self._shape = shape

    def _new_with_shape(self, shape):
        return Mesh(shape)


def assert_holds(ndslice, array):
    ranks = array.ravel().tolist()
    assert (list(ndslice), len(ndslice), ndslice.sizes) == (ranks, array.size, list(array.shape))
    for position, coordinates in enumerate(np.ndindex(array.shape)):
        rank = ranks[position]
        assert ndslice[position] == ndslice.nditem(coordinates) == rank
        assert ndslice.index(rank) == position
        assert ndslice.coordinates(rank) == list(coordinates)
    assert [rank for rank in range(-2, max(ranks) + 9) if rank in ndslice] == sorted(ranks)


class Twins:
    """A mesh and its model, changed in step."""

    def __init__(self, sizes):
        self.fresh_labels = (f"d{n}" for n in itertools.count())
        self.labels = [next(self.fresh_labels) for _ in sizes]
        self.array = np.arange(np.prod(sizes, dtype=int)).reshape(sizes)
        self.mesh = Mesh(Shape.from_sizes(dict(zip(self.labels, sizes, strict=True))))

    def draw_dimension(self, draw):
        dim = draw(st.integers(0, len(self.labels) - 1))
        return dim, self.labels[dim], self.array.shape[dim]

    def slice(self, draw):
        dim, label, size = self.draw_dimension(draw)
        selection = draw(selections)
        removes = isinstance(selection, int)
        if not (selection in range(size) if removes else range(size)[selection]):
            with pytest.raises(IndexError if removes else ValueError):
                self.mesh.slice(**{label: selection})
            return
        self.mesh = self.mesh.slice(**{label: selection})
        self.array = self.array[(slice(None),) * dim + (selection, ...)]
        if removes:
            del self.labels[dim]

    def split(self, draw):
        dim, label, size = self.draw_dimension(draw)
        inner = draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0]))
        parts = {next(self.fresh_labels): size // inner, next(self.fresh_labels): inner}
        inferred = draw(st.sampled_from([None, *parts]))
        stated = {part: n for part, n in parts.items() if part != inferred}
        self.mesh = self.mesh.split(**{label: tuple(parts)}, **stated)
        sizes = list(self.array.shape)
        sizes[dim : dim + 1] = parts.values()
        self.labels[dim : dim + 1] = parts
        self.array = self.array.reshape(sizes)

    def rename(self, draw):
        dim, label, _ = self.draw_dimension(draw)
        self.labels[dim] = next(self.fresh_labels)
        self.mesh = self.mesh.rename(**{label: self.labels[dim]})

    def flatten(self, draw):
        label = next(self.fresh_labels)
        if (np.diff(self.array.ravel()) != 1).any():
            with pytest.raises(ValueError, match="dense"):
                self.mesh.flatten(label)
            return
        self.mesh = self.mesh.flatten(label)
        self.labels, self.array = [label], self.array.ravel()

    def assert_agree(self):
        shape = self.mesh._shape
        assert shape.labels == self.labels
        assert pickle.loads(pickle.dumps(shape)) == shape
        assert_holds(shape.ndslice, self.array)
        for position, rank in enumerate(self.array.flat):
            assert Point(position, shape) == shape.coordinates(rank)


@quick
@given(st.lists(st.integers(1, 6), max_size=3), st.data())
def test_chains_of_operations_match_numpy(sizes, data):
    twins = Twins(sizes)
    twins.assert_agree()
    # Slicing comes twice, as some of its draws are refused.
    operations = st.sampled_from(["slice", "slice", "split", "rename", "flatten"])
    for operation in data.draw(st.lists(operations, min_size=2, max_size=8)):
        getattr(twins, operation if twins.labels else "flatten")(data.draw)
        twins.assert_agree()


@quick
@given(st.integers(0, 9), st.lists(st.tuples(st.integers(1, 4), st.integers(1, 30)), max_size=3))
def test_any_strides_are_refused_or_invertible(offset, dimensions):
    sizes = [size for size, _ in dimensions]
    strides = [stride for _, stride in dimensions]
    try:
        ndslice = NDSlice(offset=offset, sizes=sizes, strides=strides)
    except ValueError as error:
        assert "overlap" in str(error)
        return
    ranks = [offset + int(np.dot(coordinates, strides)) for coordinates in np.ndindex(*sizes)]
    assert_holds(ndslice, np.reshape(ranks, sizes))


@quick
@given(st.lists(st.integers(1, 5), max_size=3), st.data())
def test_every_transposed_stepped_view_is_accepted(sizes, data):
    steps = tuple(slice(data.draw(st.integers(0, size - 1)), None, 2) for size in sizes)
    array = np.arange(np.prod(sizes, dtype=int)).reshape(sizes)[(*steps, ...)]
    array = array.transpose(data.draw(st.permutations(range(len(sizes)))))
    strides = [stride // array.itemsize for stride in array.strides]
    assert_holds(NDSlice(offset=array.flat[0], sizes=array.shape, strides=strides), array)


@quick
@given(st.lists(st.integers(0, 12)) | st.sets(st.integers(0, 30)).map(sorted))
def test_from_list_gives_the_ranks_back_in_runs_that_cannot_grow(ranks):
    runs = NDSlice.from_list(ranks)
    assert [rank for run in runs for rank in run] == ranks
    for run, following in itertools.pairwise(runs):
        step = following[0] - run[-1]
        assert step <= 0 if len(run) == 1 else step != run.strides[0]
