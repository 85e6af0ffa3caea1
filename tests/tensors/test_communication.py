import functools

import pytest
import torch

import monarch

from .support import ALL, assert_close, local, ranks, refused, shards, value, values

COMBINE = {
    "sum": torch.add,
    "avg": lambda a, b: (a + b) / 2,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
    "stack": lambda a, b: torch.stack([a, b]),
}
# Each has two rows, to scatter.
VIEWS = [
    lambda x: x[:2],
    lambda x: x.t()[1:3],
    lambda x: x[::2, 1::3],
    lambda x: x[1].expand(2, 6),
    lambda x: x[2:, 4],
    lambda x: x[:2, :0],
]


def numbered(mesh, dtype):
    return ((torch.arange(24).view(4, 6) * 3 + mesh.rank(ALL) * 2) % 10).to(dtype)


def check_reduce(x, reduction, scatter):
    result = x.reduce("hosts", reduction, scatter)
    given, actual = shards(x), shards(result)
    with local():
        for rank in range(4):
            pair = [
                it[rank // 2] if scatter else it for it in (given[rank % 2], given[rank % 2 + 2])
            ]
            expected = COMBINE[reduction](*pair).to(x.dtype)
            assert (result.shape, result.dtype) == (expected.shape, x.dtype)
            assert (actual[rank].dtype, actual[rank].tolist()) == (x.dtype, expected.tolist())


@pytest.mark.parametrize("scatter", [False, True])
def test_every_reduction(mesh, scatter):
    for reduction in COMBINE:
        dtype = torch.int32 if reduction.startswith("b") else torch.float32
        check_reduce(numbered(mesh, dtype)[:2], reduction, scatter)


@pytest.mark.parametrize("reduction", ["sum", "stack"])
def test_strided_inputs(mesh, reduction):
    for view in VIEWS:
        for scatter in (False, True):
            check_reduce(view(numbered(mesh, torch.float32)), reduction, scatter)


@pytest.mark.parametrize(
    ("dtype", "reductions"),
    [
        (torch.bool, "sum max bxor stack"),
        (torch.int16, "sum avg min"),
        (torch.uint8, "avg product"),
        (torch.int64, "avg bor"),
        (torch.bfloat16, "avg max"),
        (torch.complex64, "sum avg product"),
        (torch.float8_e4m3fn, "stack"),
        (torch.uint16, "stack"),
    ],
    ids=str,
)
def test_odd_dtypes_are_kept(mesh, dtype, reductions):
    x = numbered(mesh, dtype)[::2]
    for reduction in reductions.split():
        check_reduce(x, reduction, scatter=reduction != "sum")
    assert values(x.slice_mesh(hosts=1).to_mesh(mesh)) == values(x)[2:] * 2


def test_an_average_does_not_overflow_on_its_way(mesh):
    for dtype, number in ((torch.uint8, 200), (torch.float16, 40_000)):
        assert value(torch.full((), number, dtype=dtype).reduce("gpus", "avg")) == number


def test_several_dims_and_none(mesh):
    x = ranks(mesh)
    assert values(x.reduce(())) == values(x.reduce(["gpus", "hosts"])) == [6] * 4
    assert values(x.reduce(ALL, "avg")) == [1.5] * 4


def test_groups_of_one_and_of_a_slice(mesh):
    with mesh.slice(hosts=slice(1, 2)).activate():
        x = ranks(mesh)
    assert values(x.reduce("gpus")) == [5, 5]
    assert values(x.reduce("hosts", "stack")) == [[2], [3]]
    assert values(x.view(1).reduce("hosts", "avg", scatter=True)) == [2, 3]


def test_a_result_has_fresh_storage(mesh):
    with mesh.slice(gpus=slice(0, 1)).activate():
        x = torch.ones(9)
    for result in (x.reduce("gpus"), x.to_mesh(x.mesh)):
        result.zero_()
    assert value(x) == [1] * 9


def test_out_and_in_place_results_are_aliases(mesh):
    x = torch.zeros(2, 2) + ranks(mesh)
    x[0].reduce("gpus", out=x[:, 1]).add_(10)
    assert value(x, hosts=1, gpus=0) == [[2, 15], [2, 15]]
    x[:, 0].reduce_("hosts", "max").neg_()
    assert value(x) == [[-2, 11], [-2, 11]]
    rows = torch.arange(2) + 10 * mesh.rank("gpus")
    rows.reduce_("gpus", "stack", scatter=True)
    assert values(rows)[:2] == [[0, 10], [1, 11]]


def test_bad_reductions(mesh):
    x, wrong = torch.ones(2, 3), torch.ones(3)
    scalar = wrong[0]
    for error, call in [
        (KeyError, lambda: x.reduce("nodes")),
        (ValueError, lambda: x.reduce(("gpus", "gpus"))),
        (ValueError, lambda: x.reduce("gpus", "mean")),
        (ValueError, lambda: x.reduce("gpus", "bor")),
        (ValueError, lambda: x.reduce(ALL, "stack")),
        (ValueError, lambda: x.reduce((), scatter=True)),
        (ValueError, lambda: x.reduce("gpus", out=wrong)),
        (TypeError, lambda: x.reduce("gpus", out=[])),
        (TypeError, lambda: wrong.reduce("gpus", scatter=True)),
        (TypeError, lambda: scalar.reduce("gpus", scatter=True)),
        (NotImplementedError, lambda: x.reduce("gpus", mesh=mesh)),
        (ValueError, lambda: x.reduce_("gpus", "stack")),
        (ValueError, lambda: x.reduce_("gpus", scatter=True)),
    ]:
        with refused(error):
            call()


def test_to_mesh_pairs_ranks_by_name(mesh):
    x = ranks(mesh)
    swapped = mesh.rename(hosts="gpus", gpus="hosts")
    assert values(x.to_mesh(swapped)) == [0, 2, 1, 3]
    moved = x.slice_mesh(hosts=0).to_mesh(mesh.slice(hosts=1))
    assert (moved.mesh, values(moved)) == (mesh.slice(hosts=1), [0, 1])
    assert values(x.slice_mesh(gpus=slice(1, 2)).to_mesh(mesh.slice(gpus=slice(0, 1)))) == [1, 3]


def test_extra_target_dims_broadcast(procs, mesh):
    x = ranks(mesh)
    assert values(x.slice_mesh(gpus=1).to_mesh(procs)) == [1, 1, 3, 3]
    assert values(x.slice_mesh(hosts=1, gpus=0).to_mesh(mesh)) == [2] * 4


def test_overlapping_meshes_shift_without_deadlock(mesh):
    line = mesh.flatten("rank")
    with line.activate():
        x = ranks(mesh)
    for _ in range(3):
        right = x.slice_mesh(rank=slice(0, 3)).to_mesh(line.slice(rank=slice(1, 4)))
        left = x.slice_mesh(rank=slice(1, 4)).to_mesh(line.slice(rank=slice(0, 3)))
    assert (values(right), values(left)) == ([0, 1, 2], [1, 2, 3])


def test_strided_tensors_travel_as_of_the_call(mesh):
    for view in VIEWS:
        base = numbered(mesh, torch.float32)
        expected = shards(view(base))[2:] * 2
        moved = view(base).slice_mesh(hosts=1).to_mesh(mesh)
        base.zero_()
        assert_close(shards(moved), expected)


def test_a_copy_arrives_on_the_stream_asked_for(mesh):
    stream = monarch.Stream("receiver")
    moved = ranks(mesh).slice_mesh(gpus=1).to_mesh(mesh, stream)
    assert moved.stream is stream
    with stream.activate():
        again = (moved + 1).to_mesh(mesh)
        assert again.stream is stream
        assert values(again) == [2, 2, 4, 4]


def test_bad_transfers(mesh):
    x = torch.ones(2)
    for target in (mesh.slice(gpus=0), mesh.slice(gpus=slice(0, 1)), mesh.rename(gpus="tp")):
        with refused(ValueError, "gpus"):
            x.to_mesh(target)
    with refused(TypeError):
        x.to_mesh("cuda")
    with refused(TypeError):
        x.slice_mesh(gpus=0) + 1


def test_free_functions_map_over_trees(mesh):
    tree = {"a": ranks(mesh), "b": [ranks(mesh) * 2]}
    last = functools.partial(monarch.inspect, hosts=1, gpus=1)
    assert last(monarch.reduce(tree, "gpus"))["b"][0].item() == 10
    assert last(monarch.to_mesh(monarch.slice_mesh(tree, hosts=0), mesh))["a"].item() == 1
    monarch.reduce_(tree, "hosts", "min")
    assert values(tree["b"][0]) == [0, 2, 0, 2]
