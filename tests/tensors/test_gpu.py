"""NCCL, CUDA streams and CUDA events. Each body runs on simulated GPUs too."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from gpus import kept_procs, world  # noqa: F401
from torch.utils.checkpoint import checkpoint

import monarch
from monarch.actor import Actor, endpoint

from .models import MODELS, OPTIMIZERS, check_training
from .support import fail_on, failure_of, like_first, value, values
from .test_failures import die_while_peers_reduce

side = monarch.Stream("side")


@pytest.fixture
def gpus(world):
    return world.shared(with_hosts=True)


@pytest.fixture
def devices(gpus):
    with gpus.activate() as mesh:
        yield mesh
    mesh.exit()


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


def test_a_stream_waits_for_an_actors_kernels(gpus, devices):
    class Adder(Actor):
        @endpoint(propagate=torch.empty_like)
        def add(self, x):
            with torch.cuda.device(x.device):
                _add_one_slowly(x := x.clone())
            return x

    added = gpus.spawn("adders", Adder).add.rref(torch.zeros(9, device="cuda"))
    assert values(added.sum()) == [9, 9]


def test_training_matches_the_cpu(devices):
    for model in MODELS.values():
        check_training(model, OPTIMIZERS["sgd"], "cuda")


def test_each_rank_has_its_own_device(world, devices):
    index = monarch.remote(lambda x: torch.cuda.current_device())
    assert index.call(torch.ones(1, device="cuda")).get().values() == [0, world.gpus - 1]


def test_collectives(devices):
    for dtype in (torch.float32, torch.bfloat16, torch.int16, torch.complex64):
        x = (torch.arange(4).view(2, 2) + 4 * devices.rank("gpus")).to("cuda", dtype).t()
        assert values(x.reduce("gpus", "avg")) == [[[2, 4], [3, 5]]] * 2
        assert values(x.reduce("gpus", scatter=True)) == [[4, 8], [6, 10]]
        assert value(x[0].reduce("gpus", "stack")) == [[0, 2], [4, 6]]
        assert value(x.reduce("gpus", "stack", scatter=True), hosts=0, gpus=1) == [[1, 3], [5, 7]]
        assert values(x[0].slice_mesh(gpus=1).to_mesh(devices)) == [[4, 6]] * 2


def test_a_transfer_to_another_stream_waits_for_kernels(devices):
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

    group = devices.process_group("gpus")
    for device in ("cuda", "cpu"):
        x = torch.ones((), device=device)
        assert values(monarch.remote(total, propagate=like_first)(x, group)) == [2, 2]


def test_a_failed_rank_joins_with_zeros(devices):
    x = devices.rank("gpus").cuda()
    assert failure_of(fail_on(x, 1).reduce("gpus")).rank == 1
    assert values(x.reduce("gpus")) == [1, 1]


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * dist.get_rank(ctx.group), None


def test_a_backward_knows_its_rank(devices):
    def gradient(x, group):
        return torch.autograd.grad(_Gathered.apply(x.requires_grad_(), group), x)[0].item()

    x, group = torch.ones((), device="cuda"), devices.process_group("gpus")
    assert monarch.remote(gradient).call(x, group).get().values() == [0, 1]


def test_a_group_that_is_collected_at_once_still_gives_its_sum(devices):
    def total(x, group):
        _add_one_slowly(x := x.clone())
        dist.all_reduce(x, group=group)
        return x

    x = torch.zeros(9, device="cuda")
    for _ in range(2):
        x = monarch.remote(total, propagate=like_first)(x, devices.process_group("gpus"))
    assert values(x[0]) == [6, 6]


def test_two_streams_communicate_at_once(devices):
    x = torch.ones(1 << 16, device="cuda")
    with side.activate():
        y = torch.ones(9, device="cuda")
    for rank in (0, 1, 0):
        with devices.slice(gpus=rank).activate():
            add_one_slowly(torch.zeros(1, device="cuda"))
        x = x.reduce("gpus")
        with side.activate():
            y = y.slice_mesh(gpus=rank).to_mesh(devices).reduce("gpus")
    assert values(x[-1]) == [8, 8]
    with side.activate():
        assert values(y[-1]) == [8, 8]


def test_a_dead_worker_is_reported_while_its_peer_is_in_a_collective_and_is_replaced(world):
    procs = world.start(with_hosts=True)
    with procs.activate() as mesh:
        die_while_peers_reduce(mesh, "cuda")
    with procs.replace_failed().get().activate() as mesh:
        assert values(mesh.rank("gpus").cuda().reduce("gpus")) == [1, 1]
    mesh.exit()


def test_an_index_out_of_range_ends_a_real_gpus_proc(world):
    procs = world.start()
    with procs.activate() as mesh:
        picked = torch.zeros(2, device="cuda")[(mesh.rank("gpus") * 2).view(1).cuda()]
        error = monarch.fetch_shard(picked, gpus=1).exception(120)
    if world.is_real:
        assert isinstance(error, monarch.DeviceException)
        assert "CUDA_LAUNCH_BLOCKING=1" in str(error)
    else:
        assert "out of bounds" in str(error)
    with procs.replace_failed().get().activate() as mesh:
        assert values(torch.ones((), device="cuda") + 1) == [2, 2]


@pytest.mark.parametrize("width", [64, 3])  # no fused kernel takes the second in float32
@pytest.mark.parametrize("low", [False, True])
def test_checkpointed_attention_repeats_its_dropout(devices, width, low):
    def attend(v):
        with torch.autocast("cuda", torch.float16, enabled=low):
            return F.scaled_dot_product_attention(q, q, F.dropout(v), dropout_p=0.5).float()

    q = torch.randn(1, 2, 16, width, device="cuda")
    v = torch.rand_like(q, requires_grad=True)
    total = checkpoint(attend, v, use_reentrant=False).sum()
    total.backward()
    assert value((v * v.grad).sum()) == pytest.approx(value(total), rel=2e-3)  # it is linear in v
