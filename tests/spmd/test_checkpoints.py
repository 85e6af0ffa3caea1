"""`torch.distributed.checkpoint` and `torch.save` in the simulator."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import staging
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from monarch.actor import ActorError
from monarch.sim import Simulation

from .support import each, rank, start

pytestmark = [
    pytest.mark.filterwarnings("ignore:a cuda tensor was read"),
    pytest.mark.filterwarnings("ignore:.*TypedStorage is deprecated"),
]
BOTH = "cpu:gloo,cuda:nccl"


def save(state, folder):
    dcp.save(state, checkpoint_id=folder)


def save_async(state, folder):
    saving = dcp.async_save(state, checkpoint_id=folder)
    state["step"].add_(1)
    saving.result()


def save_staged_by_the_writer(state, folder):
    writer = dcp.FileSystemWriter(folder, cache_staged_state_dict=True)
    dcp.async_save(state, storage_writer=writer).result()


def save_pinned(state, folder):
    options = staging.StagingOptions(True, True, True, True)
    stager = staging.DefaultStager(options)
    dcp.async_save(state, checkpoint_id=folder, async_stager=stager).upload_completion.result()
    stager.close()


SAVES = [save, save_async, save_staged_by_the_writer]
SAVES += [save_pinned] * hasattr(staging, "DefaultStager")  # torch 2.6 has none


def save_and_load(how, folder, device, count):
    mesh = init_device_mesh(device, (2,))

    def state(step):
        shard = torch.full((1, count), step + rank(), dtype=torch.float32, device=device)
        weight = DTensor.from_local(shard, mesh, [Shard(0)])
        return {"weight": weight, "step": torch.tensor([step], device=device)}

    how(state(700), folder)
    dcp.load(loaded := state(0), checkpoint_id=folder)
    return loaded["step"].item(), loaded["weight"].to_local()[0, 0].item()


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*"))


def test_an_async_save_holds_the_values_of_its_start(isolated_backend, tmp_path):
    found = each(start("gloo", gpus=2), save_and_load, save_async, tmp_path, "cpu", 2)
    assert found == [(700, 700), (700, 701)]


@pytest.mark.parametrize("how", SAVES)
@pytest.mark.parametrize("tensors", ["real", "fake"])
def test_cuda_tensors_are_saved_and_loaded(how, tensors):
    with Simulation(tensors=tensors) as sim:
        found = each(start(BOTH, gpus=2), save_and_load, how, sim.tmp_path, "cuda", 2)
    assert found == [(700, 700), (700, 701)]


def test_an_async_save_needs_a_group_for_the_cpu():
    with Simulation() as sim, pytest.raises(ActorError, match="CPU backend must be enabled"):
        each(start("nccl", gpus=2), save_async, {}, sim.tmp_path)


@pytest.mark.parametrize("how", SAVES)
def test_fake_tensors_do_not_fill_the_disk(how):
    count = 2**38 if how is save else 2**20  # staging copies them into memory
    with Simulation(tensors="fake") as sim:
        found = each(start(BOTH, gpus=2), save_and_load, how, sim.tmp_path, "cuda", count)
        assert found == [(700, 0)] * 2
        assert size_of(sim.tmp_path) < 50_000


def test_a_fake_tensor_s_copy_on_the_cpu_is_saved_whole_only_once_it_has_changed():
    with Simulation(tensors="fake") as sim:
        path, copy = sim.tmp_path / "saved", torch.empty(2**10, 2**10, device="cuda").cpu()
        torch.save(copy, path)
        assert size_of(sim.tmp_path) < 50_000
        loaded = torch.load(path)
        loaded[0, 0] = 1
        assert (loaded.shape, loaded.dtype, loaded.sum()) == (copy.shape, copy.dtype, 1)
        copy.numpy()[5, 5] = 3
        torch.save(copy, path)
        assert torch.equal(torch.load(path), copy)
