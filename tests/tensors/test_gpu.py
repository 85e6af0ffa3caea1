"""NCCL, CUDA streams and CUDA events. Each body runs on simulated GPUs too."""

import pytest
import torch
import torch.distributed as dist

import monarch
from monarch.actor import Actor, endpoint, proc_mesh, shutdown_context
from monarch.sim import Simulation

from .models import MODELS, OPTIMIZERS, check_training
from .support import fail_on, failure_of, like_first, value, values
from .test_failures import die_while_peers_reduce

GPUS = min(torch.cuda.device_count(), 2)
ON_GPUS = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="needs a CUDA device")]
side = monarch.Stream("side")


@pytest.fixture(params=["sim", pytest.param("real", marks=ON_GPUS)])
def gpus(request):
    if request.param == "sim":
        with Simulation(max_time=3600):
            yield proc_mesh(gpus=2)
    else:
        try:
            yield proc_mesh(gpus=GPUS, bootstrap=_use_full_precision)
        finally:
            shutdown_context().get()


def _use_full_precision():
    torch.backends.cudnn.allow_tf32 = False


@pytest.fixture
def devices(gpus):
    with gpus.activate() as mesh:
        yield mesh
    mesh.exit()


def two(procs):
    if len(procs) < 2:
        pytest.skip("needs two CUDA devices")


def _add_one_slowly(x):
    """The kernels are still running when it returns."""
    if torch.version.cuda:
        torch.cuda._sleep(200_000_000)
    x.add_(1)


add_one_slowly = monarch.remote(_add_one_slowly, propagate=lambda x: (x.add_(1), None)[1])


def test_a_borrow_waits_for_kernels_in_both_directions(devices):
    x = torch.zeros(9, device="cuda")
    add_one_slowly(x)
    lent, borrow = side.borrow(x, mutable=True)
    with borrow, side.activate():
        lent.mul_(10)
        add_one_slowly(lent)
    assert value(x) == [11] * 9


def test_lent_memory_is_not_reused_while_the_borrowers_kernels_run(devices):
    lent, borrow = side.borrow(torch.ones(1024, device="cuda"))
    with borrow, side.activate():
        add_one_slowly(torch.zeros(1, device="cuda"))
        total = lent.sum()
    others = [torch.zeros(1024, device="cuda") for _ in range(8)]
    with side.activate():
        assert value(total) == 1024
    assert value(sum(others).sum()) == 0


def test_an_actor_sees_finished_kernels(gpus, devices):
    class Reader(Actor):
        @endpoint
        def read(self, x):
            return x.is_cuda, x.item()

    x = torch.zeros((), device="cuda")
    add_one_slowly(x)
    assert set(gpus.spawn("readers", Reader).read.call(x).get().values()) == {(True, 1)}


def test_training_matches_the_cpu(devices):
    for model in MODELS.values():
        check_training(model, OPTIMIZERS["sgd"], "cuda")


def test_each_rank_has_its_own_device(devices):
    two(devices)
    index = monarch.remote(lambda x: torch.cuda.current_device())
    assert index.call(torch.ones(1, device="cuda")).get().values() == [0, 1]


def test_collectives(devices):
    two(devices)
    for dtype in (torch.float32, torch.bfloat16, torch.int16, torch.complex64):
        x = (torch.arange(4).view(2, 2) + 4 * devices.rank("gpus")).to("cuda", dtype).t()
        assert values(x.reduce("gpus", "avg")) == [[[2, 4], [3, 5]]] * 2
        assert values(x.reduce("gpus", scatter=True)) == [[4, 8], [6, 10]]
        assert value(x[0].reduce("gpus", "stack")) == [[0, 2], [4, 6]]
        assert value(x.reduce("gpus", "stack", scatter=True), hosts=0, gpus=1) == [[1, 3], [5, 7]]
        assert values(x[0].slice_mesh(gpus=1).to_mesh(devices)) == [[4, 6]] * 2


def test_a_transfer_to_another_stream_waits_for_kernels(devices):
    two(devices)
    x = torch.zeros((), device="cuda")
    add_one_slowly(x)
    moved = x.slice_mesh(gpus=0).to_mesh(devices, side)
    with side.activate():
        assert values(moved.reduce("gpus")) == [2, 2]


def test_one_process_group_serves_both_devices(devices):
    def total(x, group):
        x = x.clone()
        dist.all_reduce(x, group=group)
        return x

    two(devices)
    group = devices.process_group("gpus")
    for device in ("cuda", "cpu"):
        x = torch.ones((), device=device)
        assert values(monarch.remote(total, propagate=like_first)(x, group)) == [2, 2]


def test_a_failed_rank_joins_with_zeros(devices):
    two(devices)
    x = devices.rank("gpus").cuda()
    assert failure_of(fail_on(x, 1).reduce("gpus")).rank == 1
    assert values(x.reduce("gpus")) == [1, 1]


def test_a_dead_worker_is_reported_while_its_peer_is_in_a_collective(gpus, monkeypatch):
    two(gpus)
    monkeypatch.setattr("monarch.actor.unhandled_fault_hook", lambda failure: None)
    with gpus.activate() as mesh:
        die_while_peers_reduce(mesh, "cuda")
