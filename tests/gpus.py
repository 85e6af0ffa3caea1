"""What the `test_gpu.py` files share. Each test there runs on simulated GPUs, and on real ones.

`make test-gpu` has only pytest beside Monarch's dependencies, so they may import nothing else.
"""

import contextlib

import pytest
import torch

from monarch.actor import local_host_mesh, shutdown_context, this_host
from monarch.cli._checks import procs_on_gpus
from monarch.sim import Simulation

GPUS = torch.cuda.device_count()
ON_GPUS = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="needs a CUDA device")]


class World:
    def __init__(self, is_real, kept):
        self.is_real = is_real
        self.gpus = min(GPUS, 2) if is_real else 2
        self._kept = kept

    def start(self, bootstrap=None, with_hosts=False):
        """Two procs, which share the GPU if there is only one."""
        hosts = local_host_mesh() if with_hosts else this_host()
        return procs_on_gpus(hosts, self.gpus, 2, bootstrap)

    def shared(self, with_hosts=False):
        """Real ones serve a whole file, since each takes seconds to start torch and CUDA."""
        if not self.is_real:
            return self.start(None, with_hosts)
        if with_hosts not in self._kept:
            self._kept[with_hosts] = self.start(_use_full_precision, with_hosts)
        return self._kept[with_hosts]


def _use_full_precision():
    torch.backends.cudnn.allow_tf32 = False


@pytest.fixture(scope="module")
def kept_procs():
    kept = {}
    yield kept
    if GPUS:
        shutdown_context().get()


@pytest.fixture(params=["sim", pytest.param("real", marks=ON_GPUS)])
def world(request, kept_procs):
    is_real = request.param == "real"
    with contextlib.nullcontext() if is_real else Simulation(max_time=3600):
        yield World(is_real, kept_procs)
