import sys
import time
import types

import pytest
import torch

import monarch

from .support import fail_on, ranks, refused, value


def wait_for_file(path):
    while not path.exists():
        time.sleep(0.002)


def test_a_tree_comes_back_with_cpu_copies_without_grad(mesh):
    x = ranks(mesh).requires_grad_()
    future = monarch.fetch_shard({"x": [x, x * 2], "n": 5}, hosts=1, gpus=0)
    assert isinstance(future, monarch.Future)
    tree = future.result()
    assert (tree["n"], [it.item() for it in tree["x"]]) == (5, [2, 4])
    for it in tree["x"]:
        assert (type(it), it.device.type, it.requires_grad) == (torch.Tensor, "cpu", False)
    assert future.get() is tree
    assert future.exception() is None


def test_the_value_is_as_of_the_fetch_and_private(mesh):
    x = torch.ones(20)
    future = monarch.fetch_shard(x)
    x.zero_()
    assert future.result().tolist() == [1] * 20
    with monarch.no_mesh.activate():
        monarch.inspect(x).add_(5)
    assert value(x) == [0] * 20


def test_a_small_view_of_a_large_tensor_comes_back_small(mesh):
    fetched = monarch.inspect(torch.zeros(100, 100)[::50, 7])
    assert fetched.untyped_storage().nbytes() == 8


def test_coordinates(mesh):
    x, shard = ranks(mesh), {"hosts": 1}
    assert value(x) == 0
    assert monarch.inspect(x, shard, gpus=1).item() == 3
    assert shard == {"hosts": 1}
    for error, coordinates in [
        (ValueError, {"hosts": 1}),
        (KeyError, {"hosts": 0, "gpus": 0, "nodes": 0}),
        (IndexError, {"hosts": 2, "gpus": 0}),
        ((TypeError, ValueError), {"hosts": slice(0, 2), "gpus": 0}),
    ]:
        with refused(error):
            monarch.fetch_shard(x, **coordinates)


def test_coordinates_are_in_the_tensors_mesh_or_else_the_active_one(mesh):
    with mesh.slice(hosts=1).activate():
        x = ranks(mesh)
        assert monarch.inspect("plain", gpus=1) == "plain"
    assert (value(x), value(x, gpus=1)) == (2, 3)
    with monarch.no_mesh.activate():
        assert value(x) == 2


def test_fetching_nothing_waits_for_every_rank(mesh, tmp_path):
    with mesh.slice(hosts=1, gpus=1).activate():
        monarch.remote(wait_for_file).broadcast(tmp_path / "go")
    future = monarch.fetch_shard(None)
    for wait in (future.result, future.get, future.exception):
        with pytest.raises(TimeoutError):
            wait(timeout=0.02)
    (tmp_path / "go").touch()
    assert future.result(timeout=60) is None


def test_exception_returns_the_failure(mesh):
    future = monarch.fetch_shard(fail_on(ranks(mesh), 1))
    assert isinstance(future.exception(), monarch.RemoteException)


def test_futures_may_be_read_late_and_in_any_order(mesh):
    futures = [monarch.fetch_shard(torch.ones(9) * n) for n in range(3)]
    bad = monarch.fetch_shard(fail_on(ranks(mesh), 1))
    mesh_of_one = mesh.slice(hosts=0, gpus=0)
    with mesh_of_one.activate():
        x = torch.ones(9)
        for _ in range(1100):  # the controller has moved on
            x.neg_()
    assert value(x)[0] == 1
    assert bad.exception().rank == 1
    assert [future.result().tolist()[0] for future in reversed(futures)] == [2, 1, 0]


def test_show_draws_a_local_copy(mesh, monkeypatch):
    drawn = []
    torchshow = types.SimpleNamespace(show=lambda x: drawn.append((x + 1).item()))
    monkeypatch.setitem(sys.modules, "torchshow", torchshow)
    monarch.show(ranks(mesh), hosts=1, gpus=1)
    assert drawn == [4]
