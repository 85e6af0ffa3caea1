"""One value per rank, addressed by coordinates."""

import pickle

import pytest

from monarch import NDSlice, Shape
from monarch.actor import Point, ValueMesh

SHAPE = Shape(["hosts", "gpus"], NDSlice.new_row_major([2, 3]))


@pytest.fixture
def letters():
    return ValueMesh(SHAPE, list("abcdef"))


@pytest.mark.parametrize("count", [0, 5, 7])
def test_the_count_must_match_the_shape(count):
    with pytest.raises(ValueError):
        ValueMesh(SHAPE, range(count))


def test_item_needs_exactly_the_dimensions(letters):
    assert letters.item(gpus=0, hosts=1) == "d"
    for coordinates in ({}, {"hosts": 0}, {"hosts": 0, "gpus": 0, "racks": 0}):
        with pytest.raises(KeyError):
            letters.item(**coordinates)
    for gpus in (3, -1):
        with pytest.raises(IndexError):
            letters.item(hosts=0, gpus=gpus)


def test_iteration_gives_points_and_values_in_rank_order(letters):
    pairs = list(letters)
    assert pairs == list(letters.items())
    assert [(point.rank, value) for point, value in pairs] == list(enumerate("abcdef"))
    assert all(isinstance(p, Point) and letters.item(**p) == value for p, value in pairs)
    assert letters.values() == list("abcdef")


def test_get_is_by_position(letters):
    assert letters.get(4) == "e"
    assert letters.slice(hosts=1).get(0) == "d"
    for position in (6, -1):
        with pytest.raises(ValueError):
            letters.get(position)


def test_no_subscripts_and_equality_is_identity(letters):
    with pytest.raises(TypeError):
        letters[0]
    copy = pickle.loads(pickle.dumps(letters))
    assert list(copy) == list(letters)
    assert copy != letters


def test_a_slice_is_numbered_afresh(letters):
    corners = letters.slice(gpus=slice(0, 3, 2))
    assert corners.sizes == {"hosts": 2, "gpus": 2}
    assert [(point.rank, value) for point, value in corners] == list(enumerate("acdf"))
    assert corners.slice(gpus=1).values() == ["c", "f"]
    assert letters.slice(hosts=1, gpus=2).item() == "f"


def test_reshaping(letters):
    assert (len(letters), letters.size(), letters.size("gpus")) == (6, 6, 3)
    assert letters.rename(gpus="tp").item(hosts=1, tp=1) == "e"
    assert letters.flatten("rank").split(rank=("a", "b"), b=2).item(a=1, b=0) == "c"


def test_a_shape_with_an_offset():
    values = ValueMesh(SHAPE.at("gpus", 1), ["x", "y"])
    assert values.item(hosts=1) == values.slice(hosts=1).item() == "y"
