"""Shapes by example. tests/property/test_shape_model.py checks them against numpy."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

from monarch.shape import Extent, MeshTrait, NDSlice, Point, Shape, Slice, rank_table

GRID = Shape.from_sizes({"hosts": 2, "gpus": 4})


class Mesh(MeshTrait):
    def __init__(self, shape=GRID):
        self._shape = shape

    def _new_with_shape(self, shape):
        return Mesh(shape)


def ranks(mesh):
    return mesh._shape.ranks()


def test_ndslice_is_a_row_major_sequence():
    ndslice = Slice(offset=1, sizes=[2, 3], strides=[5, 2])
    assert list(ndslice) == [1, 3, 5, 6, 8, 10]
    assert (ndslice.offset, ndslice.ndim, len(ndslice)) == (1, 2, 6)
    assert (ndslice[3], ndslice[-1], ndslice.get(4), ndslice.nditem([1, 1])) == (6, 10, 8, 8)
    assert ndslice[1:4] == (3, 5, 6)
    assert (ndslice.index(8), ndslice.coordinates(8)) == (4, [1, 1])
    assert 8 in ndslice and 7 not in ndslice and "8" not in ndslice
    assert repr(ndslice) == "Slice { offset: 1, sizes: [2, 3], strides: [5, 2] }"


def test_ndslice_lookups_do_not_enumerate():
    huge = NDSlice.new_row_major([10**9, 10**9])
    assert huge.index(10**18 - 1) == huge[-1] == len(huge) - 1
    assert 10**18 not in huge


@pytest.mark.parametrize(
    ("method", "argument", "error"),
    [
        ("__getitem__", 8, IndexError),
        ("__getitem__", -9, IndexError),
        ("get", -1, IndexError),
        ("nditem", [0], IndexError),
        ("nditem", [0, 4], IndexError),
        ("nditem", [-1, 0], IndexError),
        ("index", 8, ValueError),
        ("coordinates", -1, ValueError),
    ],
)
def test_ndslice_lookup_misses(method, argument, error):
    with pytest.raises(error):
        getattr(GRID.ndslice, method)(argument)


@pytest.mark.parametrize(
    ("offset", "sizes", "strides", "cause"),
    [
        (0, [2, 2], [1], "differ in length"),
        (-1, [2], [1], "offset"),
        (0, [0], [1], "sizes must"),
        (0, [2], [0], "strides must"),
        (0, [2, 2], [1, 1], "overlap"),
        (0, [2, 3], [2, 1], "overlap"),
    ],
)
def test_bad_ndslice(offset, sizes, strides, cause):
    with pytest.raises(ValueError, match=cause):
        NDSlice(offset=offset, sizes=sizes, strides=strides)


def test_from_list_takes_greedy_runs():
    runs = NDSlice.from_list([0, 2, 4, 5, 6, 3])
    assert [list(run) for run in runs] == [[0, 2, 4], [5, 6], [3]]
    assert NDSlice.from_list([]) == []


def test_shape():
    assert Shape(["hosts", "gpus"], NDSlice(offset=0, sizes=[2, 4], strides=[4, 1])) == GRID
    assert (str(GRID), len(GRID), GRID.labels) == ("{hosts=2,gpus=4}", 8, ["hosts", "gpus"])
    assert GRID.extent is GRID.extent
    assert GRID.coordinates(6) == {"hosts": 1, "gpus": 2}
    assert GRID.at("gpus", 1).ranks() == [1, 5]
    assert GRID.index(gpus=1, hosts=1).ranks() == [5]
    assert GRID.select("gpus", slice(1, None, 2)).ranks() == [1, 3, 5, 7]
    assert GRID.select("gpus", slice(0, 1, 3)) == GRID.select("gpus", slice(0, 1))
    with pytest.raises(TypeError, match="takes a slice"):
        GRID.select("gpus", 1)


def test_no_dimensions_means_one_element():
    unity = Shape.unity()
    assert (len(unity), unity.ranks(), unity.extent.nelements, str(unity)) == (1, [0], 1, "{}")
    assert Point(0, unity) == {}
    assert Mesh(unity).flatten("all").sizes == {"all": 1}


@pytest.mark.parametrize("labels", [["a"], ["a", "a"], ["a", 1], "ab"])
def test_bad_labels(labels):
    with pytest.raises(ValueError, match="label"):
        Shape(labels, GRID.ndslice)


@pytest.mark.parametrize("size", [0, -1, True, 2.0, "2", None])
def test_bad_size_names_its_label(size):
    with pytest.raises(ValueError, match="'gpus'"):
        Shape.from_sizes({"hosts": 2, "gpus": size})


def test_extent():
    extent = Extent(["hosts", "gpus"], [2, 4])
    assert extent == GRID.extent == {"gpus": 4, "hosts": 2}
    assert extent != Extent(["gpus", "hosts"], [4, 2])
    assert (extent.labels, extent.sizes, extent.nelements) == (["hosts", "gpus"], [2, 4], 8)
    assert str(extent) == "{hosts: 2, gpus: 4}"


@pytest.mark.parametrize("space", [GRID, GRID.extent])
def test_point(space):
    point = Point(5, space)
    assert point == {"hosts": 1, "gpus": 1}
    assert point != Point(4, space) and point != 5
    assert (point.rank, point.extent, point.shape, point.size("gpus")) == (5, GRID.extent, GRID, 4)
    assert str(point) == "{'hosts': 1/2, 'gpus': 1/4}"
    assert "gpus" in point and point.get("racks") is None
    assert ranks(Mesh().slice(**point)) == [5]
    with pytest.raises(ValueError, match="rank 8 is out of range"):
        Point(8, space)


def test_point_rank_is_a_position_in_a_sliced_shape():
    point = Point(1, GRID.at("hosts", 1))
    assert point == point.shape.coordinates(point.rank) == {"gpus": 1}


@pytest.mark.parametrize(
    "look_up",
    [
        GRID.extent.__getitem__,
        Point(0, GRID).__getitem__,
        Point(0, GRID).size,
        Mesh().size,
        lambda label: GRID.at(label, 0),
        lambda label: GRID.select(label, slice(1)),
    ],
)
def test_unknown_label_is_a_value_error_and_a_key_error(look_up):
    with pytest.raises(ValueError) as caught:
        look_up("racks")
    assert isinstance(caught.value, KeyError)
    assert str(caught.value) == "no dimension 'racks' in {hosts: 2, gpus: 4}"


@pytest.mark.parametrize(
    ("value", "attribute"),
    [(GRID.ndslice, "sizes"), (GRID, "labels"), (GRID.extent, "sizes"), (Point(3, GRID), "rank")],
)
def test_values_pickle_hash_and_stay_fixed(value, attribute):
    copy = pickle.loads(pickle.dumps(value))
    with pytest.raises(AttributeError):
        setattr(copy, attribute, None)
    if isinstance(exposed := getattr(copy, attribute), list):
        exposed.clear()
    assert copy == value and hash(copy) == hash(value)


def test_slice():
    assert Mesh().slice(hosts=1).sizes == {"gpus": 4}
    assert Mesh().slice(hosts=slice(1, 99)).sizes == {"hosts": 1, "gpus": 4}
    assert ranks(Mesh().slice(gpus=slice(None, None, 3))) == [0, 3, 4, 7]
    assert ranks(Mesh().slice(hosts=np.int64(1), gpus=slice(np.int32(-2), None))) == [6, 7]
    assert ranks(Mesh().rename(hosts="self").slice(self=1)) == [4, 5, 6, 7]


@pytest.mark.parametrize(
    ("label", "selection", "error"),
    [
        ("racks", 0, TypeError),
        ("gpus", 1.0, TypeError),
        ("gpus", slice("a"), TypeError),
        ("gpus", -1, IndexError),
        ("gpus", 4, IndexError),
        ("gpus", slice(2, 2), ValueError),
        ("gpus", slice(None, None, -1), ValueError),
        ("gpus", slice(None, None, 0), ValueError),
    ],
)
def test_bad_slice(label, selection, error):
    with pytest.raises(error, match=label):
        Mesh().slice(**{label: selection})


def test_split_and_rename():
    mesh = Mesh().split(gpus=("dp", "tp"), tp=np.int64(2))
    assert mesh.extent == Extent(["hosts", "dp", "tp"], [2, 2, 2])
    assert ranks(mesh.slice(hosts=0, tp=1)) == [1, 3]
    assert Mesh().split(gpus=("numa", "gpus"), numa=4).sizes == {"hosts": 2, "numa": 4, "gpus": 1}
    assert Mesh().rename(hosts="gpus", gpus="hosts").sizes == {"gpus": 2, "hosts": 4}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"gpus": "ab"}, "sequence of labels"),
        ({"gpus": ()}, "sequence of labels"),
        ({"racks": ("a",)}, "no dimension 'racks'"),
        ({"gpus": ("a", "b"), "b": 2.0}, "'b' must be an int"),
        ({"gpus": ("a", "b"), "b": 0}, "'b' must be an int"),
        ({"gpus": ("a", "b")}, "only one size"),
        ({"gpus": ("a", "b"), "b": 3}, "exactly"),
        ({"gpus": ("a", "b"), "a": 1, "b": 2}, "exactly"),
        ({"gpus": ("a", "a"), "a": 2}, "duplicate"),
        ({"gpus": ("hosts", "b"), "b": 2}, "duplicate"),
        ({"gpus": ("a",), "c": 2}, "unused size for 'c'"),
    ],
)
def test_bad_split(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        Mesh().split(**arguments)


@pytest.mark.parametrize("arguments", [{"racks": "a"}, {"gpus": "hosts"}, {"gpus": 2}])
def test_bad_rename(arguments):
    with pytest.raises(ValueError):
        Mesh().rename(**arguments)


def test_flatten_needs_consecutive_ranks():
    assert Mesh().flatten("all").sizes == {"all": 8}
    assert ranks(Mesh().slice(hosts=slice(1, 2), gpus=slice(1, 3)).flatten("all")) == [5, 6]
    for gpus in (0, slice(0, 2)):
        with pytest.raises(ValueError, match="dense"):
            Mesh().slice(gpus=gpus).flatten("all")


def test_size():
    mesh = Mesh()
    assert (len(mesh), mesh.size(), mesh.size("gpus"), mesh.size(["hosts", "gpus"])) == (8, 8, 4, 8)


def test_an_instance_may_shadow_every_public_name():
    mesh = Mesh()
    for name in ("slice", "split", "rename", "flatten", "size", "sizes", "extent"):
        setattr(mesh, name, "endpoint")
        assert getattr(mesh, name) == "endpoint"
    assert len(mesh) == MeshTrait.size(mesh) == 8
    assert MeshTrait.slice(mesh, hosts=0).sizes == {"gpus": 4}
    assert MeshTrait.split(mesh, gpus=["a"]).sizes == MeshTrait.rename(mesh, gpus="a").sizes
    assert MeshTrait.flatten(mesh, "all").sizes == {"all": 8}


def test_rank_table():
    def table(shape):
        return rank_table(shape, lambda rank: f"{rank // 4}.gpu[{rank % 4}]").splitlines()

    assert table(GRID.index(hosts=1, gpus=3)) == ["1.gpu[3]"]
    assert table(GRID.at("gpus", 3)) == ["hosts=0   hosts=1", "0.gpu[3]  1.gpu[3]"]
    assert table(GRID.select("gpus", slice(2, 4))) == [
        "         gpus=0    gpus=1",
        "hosts=0  0.gpu[2]  0.gpu[3]",
        "hosts=1  1.gpu[2]  1.gpu[3]",
    ]
    assert table(Shape.from_sizes({"a": 2, "b": 1, "c": 1})) == [
        *["a=0", "     c=0", "b=0  0.gpu[0]", ""],
        *["a=1", "     c=0", "b=0  0.gpu[1]"],
    ]
    with pytest.raises(ValueError, match="at most 3 dimensions"):
        table(Shape.from_sizes(dict.fromkeys("abcd", 1)))


def test_import_loads_no_array_library():
    check = "import sys, monarch.shape; assert not {'numpy', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
