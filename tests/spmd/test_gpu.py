"""Actors that use CUDA and NCCL themselves."""

import asyncio
from importlib.util import find_spec

import torch
import torch.distributed as dist
from gpus import kept_procs, world  # noqa: F401

from monarch.actor import Actor, endpoint
from monarch.spmd import setup_torch_elastic_env

from .support import Rank, each
from .test_collectives import COLLECTIVES, check_all, ddp, fsdp2, objects


def test_nccl_works(world):
    procs = world.start()
    setup_torch_elastic_env(procs)
    ranks = procs.spawn("ranks", Rank)
    each(ranks, lambda: dist.init_process_group("nccl"))
    # Torch's collectives of objects need numpy, which Monarch does not.
    checks = [it for it in COLLECTIVES if it is not objects or find_spec("numpy")]
    check_all(ranks, "cuda", [*checks, ddp, fsdp2])
    each(ranks, dist.destroy_process_group)


class Asker(Actor):
    @endpoint
    async def devices(self):
        return torch.cuda.current_device(), await asyncio.to_thread(torch.cuda.current_device)


def test_actors_and_their_worker_threads_start_on_the_gpu_that_the_bootstrap_chose(world):
    last = world.gpus - 1
    procs = world.start(lambda: torch.cuda.set_device(last))
    for name in ("on the main thread", "on another"):
        assert procs.spawn(name, Asker).devices.call().get().values() == [(last, last)] * 2


def tensors():
    whole = torch.arange(1 << 20, device="cuda").float()
    weight = torch.nn.Parameter(whole[:6].view(2, 3))
    return {
        "column": whole.view(1024, 1024)[:3, 9],
        "weight": weight,
        "row": weight.detach()[1],
        "empty": whole[:0],
        "conjugate": (whole[1:2] * 1j).conj(),
        "sparse": whole[:2].to_sparse(),
    }


def receive(arrived):
    assert arrived["column"].tolist() == [9, 1033, 2057]
    assert arrived["column"].untyped_storage().nbytes() == 12
    assert type(arrived["weight"]) is torch.nn.Parameter and arrived["weight"].requires_grad
    arrived["row"].zero_()
    assert arrived["weight"].tolist() == [[0, 1, 2], [0, 0, 0]]
    assert arrived["conjugate"].tolist() == [-1j]
    assert arrived["sparse"].to_dense().tolist() == [0, 1]
    return {str(tensor.device) for tensor in arrived.values()}, torch.cuda.is_initialized()


def test_cuda_tensors_bring_their_own_elements_to_the_gpu_in_use_or_else_to_the_cpu(world):
    ranks, last = world.start().spawn("ranks", Rank), world.gpus - 1
    sender, peer = ranks.slice(gpus=0), ranks.slice(gpus=1)

    def send():
        return peer.run.call_one(receive, tensors()).get()

    assert sender.run.call_one(send).get() == ({"cpu"}, False)
    peer.run.call_one(lambda: torch.cuda.set_device(last)).get()
    assert sender.run.call_one(send).get() == ({f"cuda:{last}"}, True)
