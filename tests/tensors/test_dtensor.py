"""DTensor and `torch.distributed.checkpoint`, on a mesh's process groups."""

import pytest
import torch

import monarch
from monarch.actor import Actor, endpoint

from .support import ALL, like_first, ranks, values


def sharded(part, group):
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard

    return DTensor.from_local(part, DeviceMesh.from_group(group, part.device.type), [Shard(0)])


def gather(part, group):
    return sharded(part, group).full_tensor()


def test_a_dtensor_gathers_along_each_dimension(mesh):
    x = ranks(mesh).view(1)
    predicted = monarch.remote(gather, propagate=lambda x, group: x.new_empty(group.size()))
    assert values(predicted(x, mesh.process_group("gpus"))) == [[0, 1]] * 2 + [[2, 3]] * 2
    assert values(monarch.remote(gather)(x, mesh.process_group("hosts"))) == [[0, 2], [1, 3]] * 2


def test_a_dtensor_has_gradients_on_a_mesh_of_two_dimensions(mesh):
    def gradient(part, hosts, gpus):
        from torch.distributed.tensor import DeviceMesh, DTensor, Shard

        grid = DeviceMesh.from_group([hosts, gpus], "cpu", [[0, 1], [2, 3]], mesh_dim_names=ALL)
        matrix = DTensor.from_local(part.requires_grad_(), grid, [Shard(0), Shard(1)])
        (matrix @ matrix).full_tensor().sum().backward()
        return part.grad

    groups = map(mesh.process_group, ALL)
    result = monarch.remote(gradient, propagate=like_first)(ranks(mesh).view(1, 1), *groups)
    assert values(result) == [[[3]], [[7]], [[5]], [[9]]]


def test_a_dtensor_can_stay_on_the_workers(mesh):
    group = mesh.process_group(ALL)
    keep = monarch.remote(
        lambda *args: monarch.OpaqueRef(sharded(*args)), propagate=lambda *_: monarch.OpaqueRef()
    )
    kept = keep(ranks(mesh).view(1), group)
    total = monarch.remote(lambda kept, group: kept.value.sum().full_tensor().item())
    assert total.call(kept, group).get().values() == [6] * 4


class Gatherer(Actor):
    @endpoint
    def gather(self, part, group):
        return gather(part, group).tolist()


def test_an_actor_can_use_one(mesh, spawn):
    gathered = spawn(Gatherer).gather.call(ranks(mesh).view(1), mesh.process_group("hosts"))
    assert gathered.get().values() == [[0, 2], [1, 3]] * 2


def save(part, group, folder):
    from torch.distributed import checkpoint

    checkpoint.save({"x": sharded(part, group)}, checkpoint_id=folder, process_group=group)


def load(part, group, folder):
    from torch.distributed import checkpoint

    state = {"x": sharded(torch.empty_like(part), group)}
    checkpoint.load(state, checkpoint_id=folder, process_group=group)
    return state["x"].to_local()


def save_on_four_and_load_on_two(mesh, folder, device):
    part = ranks(mesh).view(1).to(device)
    monarch.remote(save).call(part, mesh.process_group(ALL), folder).get()
    with mesh.slice(hosts=1).activate() as pair:
        arguments = torch.empty(2, device=device), pair.process_group("gpus"), folder
        assert values(monarch.remote(load, propagate=like_first)(*arguments)) == [[0, 1], [2, 3]]


def test_a_distributed_checkpoint_loads_on_fewer_ranks(mesh, tmp_path):
    save_on_four_and_load_on_two(mesh, tmp_path, "cpu")


def test_so_does_one_of_cuda_tensors(simulation, mesh):
    save_on_four_and_load_on_two(mesh, simulation.tmp_path, "cuda")


def test_a_checkpoint_that_is_not_given_the_group_says_so(mesh, tmp_path):
    def forgetful(part, group):
        from torch.distributed import checkpoint

        checkpoint.save({"x": sharded(part, group)}, checkpoint_id=tmp_path)

    with pytest.raises(monarch.RemoteException, match="process_group="):
        monarch.remote(forgetful).call(torch.ones(1), mesh.process_group(ALL)).get()
