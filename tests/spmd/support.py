"""An actor that runs any function, in meshes that are ready for torch.distributed."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

from monarch.actor import Actor, endpoint, proc_mesh
from monarch.spmd import setup_torch_elastic_env


class Rank(Actor):
    @endpoint
    def run(self, function, *args):
        return function(*args)

    @endpoint
    def step(self, function, *args):
        """For faults to aim at. A failed collective is returned, as its message."""
        try:
            return function(*args)
        except RuntimeError as error:
            return str(error)


def rank():
    return int(os.environ["RANK"])


def use_own_gpu():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))


def each(ranks, function, *args):
    return list(ranks.run.call(function, *args).get().values())


def in_actor(function, *args):
    return proc_mesh(gpus=1).spawn("rank", Rank).run.call_one(function, *args).get()


def start(backend=None, timeout_s=None, **extent):
    """With a `backend`, they have a default group."""
    procs = proc_mesh(**extent)
    setup_torch_elastic_env(procs)
    ranks = procs.spawn("ranks", Rank)
    if backend is not None:
        timeout = timeout_s and timedelta(seconds=timeout_s)
        if "nccl" in backend:
            each(ranks, use_own_gpu)
        each(ranks, lambda: dist.init_process_group(backend, timeout=timeout))
    return ranks
