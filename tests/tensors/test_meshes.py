import importlib
import threading

import pytest
import torch

import monarch
from monarch.actor import proc_mesh

from .support import ALL, local, ranks, refused, value, values

EXPORTS = {
    "monarch": "Tensor Stream DeviceMesh RemoteProcessGroup RemoteException DeviceException Future"
    " no_mesh get_active_mesh reduce reduce_ to_mesh slice_mesh fetch_shard inspect show remote"
    " call_on_shard_and_fetch function_resolvers coalescing compile spawn_tensor_engine",
    "monarch.common.remote": "remote Remote remote_identity call_on_shard_and_fetch",
    "monarch.common.device_mesh": "DeviceMesh no_mesh get_active_mesh",
    "monarch.common.tensor": "Tensor",
    "monarch.common.stream": "Stream",
    "monarch.common.future": "Future",
    "monarch.common.invocation": "RemoteException DeviceException",
    "monarch.common._coalescing": "compile",
    "monarch.fetch": "fetch_shard inspect show",
    "monarch.mesh_controller": "spawn_tensor_engine RemoteException",
}


def is_remote():
    return isinstance(torch.ones(1), monarch.Tensor)


@pytest.mark.parametrize("path", EXPORTS)
def test_each_import_path_gives_the_same_object(path):
    module = importlib.import_module(path)
    for name in EXPORTS[path].split():
        assert getattr(module, name) is getattr(monarch, name, getattr(module, name))


def test_flatten_picks_leaves_and_rebuilds_the_tree():
    from monarch.common.tree import flatten

    leaves, rebuild = flatten({"a": [1, "x"], "b": 2}, lambda leaf: isinstance(leaf, int))
    assert leaves == [1, 2]
    assert rebuild([10, 20]) == {"a": [10, "x"], "b": 20}


def test_it_has_the_dimensions_of_its_procs(procs, idle_mesh):
    assert dict(idle_mesh.sizes) == dict(procs.sizes) == {"hosts": 2, "gpus": 2}


def test_activation_needs_no_with_and_nests(idle_mesh):
    half = idle_mesh.slice(hosts=1)
    with pytest.raises(ValueError, match="no mesh is active"):
        monarch.get_active_mesh()
    idle_mesh.activate()
    try:
        with half.activate():
            assert torch.ones(1).mesh == half
            with local():
                assert not is_remote()
                assert (torch.ones(2) + 1).tolist() == [2, 2]
            assert monarch.get_active_mesh() == half
        assert torch.ones(1).mesh == idle_mesh
    finally:
        idle_mesh.deactivate()
    assert not is_remote()


def test_an_exception_ends_an_activation(idle_mesh):
    with pytest.raises(KeyError), idle_mesh.activate():
        raise KeyError
    assert not is_remote()


def test_an_activation_belongs_to_its_thread():
    from monarch._testing import mock_mesh

    seen = []
    with mock_mesh(1, 1).activate():
        thread = threading.Thread(target=lambda: seen.append(is_remote()))
        thread.start()
        thread.join()
    assert seen == [False]


def test_views_of_a_proc_mesh_share_an_engine(procs, idle_mesh):
    with procs.slice(hosts=1).activate():
        first = torch.ones(1)
    with idle_mesh.slice(hosts=1).activate():
        second = torch.ones(1)
    assert values(first + second) == [[2], [2]]


def test_meshes_compare_by_engine_ranks_and_names(simulation, mesh):
    assert mesh.slice(gpus=0) == mesh.slice(gpus=0)
    assert hash(mesh.slice(gpus=0)) == hash(mesh.slice(gpus=0))
    assert mesh.flatten("all").split(all=("hosts", "gpus"), gpus=2) == mesh
    assert mesh.slice(gpus=0) != mesh.slice(gpus=1)
    assert mesh.rename(gpus="tp") != mesh
    assert monarch.spawn_tensor_engine(proc_mesh(hosts=2, gpus=2)) != mesh


def test_one_rank_reached_two_ways_is_one_mesh(mesh):
    one = mesh.slice(hosts=slice(1, 2), gpus=0)
    other = mesh.flatten("hosts").slice(hosts=slice(2, 3))
    assert one == other
    with one.activate():
        x = torch.ones(())
    with other.activate():
        assert values(x + torch.ones(())) == [2]


def test_rank_gives_coordinates_in_the_order_asked(mesh):
    rank = mesh.rank("gpus")
    assert (rank.shape, rank.dtype, rank.device.type) == ((), torch.int64, "cpu")
    assert values(rank) == [0, 1, 0, 1]
    assert values(mesh.rank(ALL)) == [0, 1, 2, 3]
    assert values(mesh.rank(["gpus", "hosts"])) == [0, 2, 1, 3]
    assert {dim: values(it) for dim, it in mesh.ranks.items()} == {
        "hosts": [0, 0, 1, 1],
        "gpus": [0, 1, 0, 1],
    }
    with refused(KeyError, "nodes"):
        mesh.rank("nodes")


def test_rank_is_on_the_active_mesh_and_counts_in_the_receiver(mesh):
    last = mesh.slice(hosts=slice(1, 2))
    with last.activate():
        assert mesh.rank("hosts").mesh == last
        assert values(mesh.rank(ALL)) == [2, 3]
        assert values(last.rank(ALL)) == [0, 1]
    with refused(ValueError):
        last.rank("gpus")


def test_a_proc_mesh_gives_rank_tensors(procs, mesh):
    assert values(procs.rank_tensor("hosts")) == [0, 0, 1, 1]
    assert values(procs.rank_tensors()["gpus"]) == [0, 1, 0, 1]


def test_split_flatten_and_rename_keep_the_ranks(mesh):
    grid = mesh.flatten("all").split(all=("dp", "tp"), tp=2).rename(tp="model")
    with grid.activate():
        assert values(mesh.rank(ALL).reduce("model")) == [1, 1, 5, 5]
        assert value(mesh.rank(ALL), dp=1, model=0) == 2


def test_an_op_runs_on_the_mesh_of_its_first_tensor(mesh):
    x = ranks(mesh)
    for other in (mesh.slice(gpus=0), monarch.no_mesh):
        with other.activate():
            made = [x + 1, torch.ones_like(x), x.new_zeros(2), torch.where(x > 1, 1.0, 0.0)]
        assert [it.mesh for it in made] == [mesh] * 4
        assert values(made[-1]) == [0, 0, 1, 1]


def test_exit_drains_the_work_and_may_be_repeated(mesh, tmp_path):
    def write(rank):
        (tmp_path / str(rank.item())).touch()

    monarch.remote(write, propagate="inspect")(mesh.rank(ALL))
    x = torch.ones(1)
    mesh.slice(gpus=0).exit()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1", "2", "3"]
    mesh.exit()
    with pytest.raises(RuntimeError, match="exited"):
        x + 1
    with pytest.raises(RuntimeError, match="exited"):
        monarch.inspect(x)


def test_the_procs_outlive_their_engine(procs, idle_mesh):
    idle_mesh.exit()
    again = monarch.spawn_tensor_engine(procs)
    with again.activate():
        assert value(torch.ones(()).reduce(ALL)) == 4
    again.exit()


def test_work_on_stopped_procs_raises(simulation, procs):
    with procs.activate():
        x = torch.ones(2)
    procs.stop().get()
    with pytest.raises((monarch.DeviceException, RuntimeError), match=r"stopped|ended"):
        monarch.inspect(x + 1)
    with pytest.raises(RuntimeError, match="stopped"):
        procs.activate()
