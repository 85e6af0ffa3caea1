"""The real backend's use of CUDA and NCCL, against stand-ins that finish work as late as it may."""

import os
import threading
import time

import pytest
import torch
import torch.distributed as dist

import monarch
from monarch.actor import Actor, current_rank, endpoint, local_proc_mesh
from monarch.backends.node import devices
from monarch.runtime.roster import ProcRoster
from monarch.shape import Shape
from monarch.tensor_engine._rank import rank as ranks_module

from .late_gpus import LateGpus
from .support import like_first, value, values

side = monarch.Stream("side")
KEPT = {}  # by rank; the procs share this module


@pytest.fixture
def gpus(monkeypatch, real_backend):
    KEPT.clear()
    gpus = LateGpus(monkeypatch, 4)
    yield gpus
    assert gpus.faults == []
    assert "TORCH_NCCL_ASYNC_ERROR_HANDLING" not in os.environ


@pytest.fixture
def pair(gpus):
    with local_proc_mesh(gpus=2).activate() as mesh:
        yield mesh


def numbered(mesh):
    """1.0 on the first rank and 2.0 on the second."""
    return (mesh.rank("gpus").float() + 1).cuda()


def live_groups(gpus):
    return sum(group() is not None for group in gpus.groups)


@monarch.remote(propagate=like_first)
def total(x, group):
    x = x.clone()
    dist.all_reduce(x, group=group)
    return x


@monarch.remote(propagate="inspect")
def dawdle(rank):
    time.sleep(0.1 * (current_rank().rank == rank))


def test_a_group_that_is_collected_at_once_still_gives_its_sum_and_serves_again(gpus, pair):
    x = numbered(pair)
    for _ in range(3):
        x = total(x, pair.process_group("gpus"))
    assert values(x) == [12, 12]
    assert len(gpus.groups) == 2
    both = [pair.process_group("gpus") for _ in range(2)]
    assert [value(total(x, group)) for group in both] == [24, 24]
    assert len(gpus.groups) == 4


def start(x, group):
    KEPT[group.rank()] = x
    dist.all_reduce(x, group=group, async_op=True)


def test_exit_finishes_a_collective_that_nobody_waited_for(gpus, pair):
    monarch.remote(start, propagate="inspect")(numbered(pair), pair.process_group("gpus"))
    pair.exit()
    assert [KEPT[rank].item() for rank in (0, 1)] == [3, 3]


@pytest.mark.parametrize("compiled", [False, True])
def test_ranks_launch_in_the_scripts_order_whichever_stream_is_ahead(gpus, pair, compiled):
    group = pair.process_group("gpus")

    def step():
        dawdle(0)
        x = numbered(pair).reduce("gpus")
        with side.activate():
            dawdle(1)
            y = (numbered(pair) * torch.ones(9, device="cuda")).reduce("gpus")
        x = total(x, group)
        with side.activate():
            return x, y.slice_mesh(gpus=1).to_mesh(pair)

    x, y = (monarch.compile(step) if compiled else step)()
    assert values(x) == [6, 6]
    with side.activate():
        assert values(y[0]) == [3, 3]
    assert gpus.launches[0] == gpus.launches[1]
    assert len(gpus.launches[0]) == 4


def test_all_directions_and_streams_share_one_communicator(gpus, pair):
    x = numbered(pair)
    first, second = pair.slice(gpus=0), pair.slice(gpus=1)
    there = x.slice_mesh(gpus=0).to_mesh(second, side)
    back = x.slice_mesh(gpus=1).to_mesh(first)
    assert (value(back), values(x.reduce("gpus"))) == (2, [3, 3])
    with side.activate():
        assert value(there) == 1
    assert live_groups(gpus) == len(gpus.groups) == 2
    pair.exit()


def test_ranks_that_send_to_each_other_between_streams_take_one_order(gpus):
    with local_proc_mesh(gpus=4).activate() as mesh:
        square = mesh.flatten("all").split(all=("a", "b"), b=2)
        with square.activate():
            x = square.rank(("a", "b")).float().cuda()
        dawdle(1)
        transposed = x.to_mesh(square.rename(a="b", b="a"), side)
        with side.activate():
            assert values(transposed) == [0, 2, 1, 3]


def test_a_borrow_waits_for_kernels_in_both_directions(pair):
    x = numbered(pair).add_(1)
    lent, borrow = side.borrow(x, mutable=True)
    with borrow, side.activate():
        lent.mul_(10)
    assert values(x) == [20, 30]


class Doubler(Actor):
    def __init__(self):
        devices.gpus.set_device(current_rank().rank)

    @endpoint(propagate=torch.empty_like)
    def double(self, x):
        return x * 2

    @endpoint
    def keep(self, group):
        KEPT[current_rank().rank] = group


def test_an_actors_call_waits_for_its_own_kernels_and_not_for_the_device(gpus):
    procs = local_proc_mesh(gpus=2)
    actors = procs.spawn("doublers", Doubler)
    with procs.activate() as mesh:
        assert values(actors.double.rref(numbered(mesh) + 1) + 1) == [5, 7]
    assert gpus.whole_waits == 0


def test_a_group_that_an_actor_may_hold_is_given_to_nobody_else(gpus):
    procs = local_proc_mesh(gpus=2)
    actors = procs.spawn("doublers", Doubler)
    with procs.activate() as mesh:
        for _ in range(3):
            actors.keep.call(mesh.process_group("gpus")).get()
        assert len(gpus.groups) == 2
        assert values(total(numbered(mesh), mesh.process_group("gpus"))) == [3, 3]
        assert len(gpus.groups) == 4


@pytest.mark.parametrize(
    "communicate",
    [
        lambda x, mesh: x.reduce("gpus"),
        lambda x, mesh: x.slice_mesh(gpus=0).to_mesh(mesh),
        lambda x, mesh: total(x, mesh.process_group("gpus")),
    ],
    ids=["reduce", "to_mesh", "function"],
)
def test_a_launch_that_fails_on_one_rank_ends_the_engine_and_frees_its_peer(
    gpus, pair, communicate
):
    def refuse(group):
        if group.rank == 1:
            raise dist.DistBackendError("NCCL error: invalid usage\nDuplicate GPU detected")

    gpus.before_launch = refuse
    with pytest.raises(monarch.DeviceException, match="two ranks share a GPU") as caught:
        monarch.fetch_shard(communicate(numbered(pair), pair)).result(60)
    assert caught.value.source_actor_id.endswith("[1]")
    with pytest.raises(monarch.DeviceException):
        pair.exit()
    assert not [it for it in threading.enumerate() if it.name.startswith("stream") and runs_on(it)]


def runs_on(thread):
    thread.join(30)
    return thread.is_alive()


def test_a_group_that_one_rank_cannot_form_ends_the_engine(gpus, pair, monkeypatch):
    def group(queue, name, rank, *details, form=devices.RealQueue.group):
        formed = form(queue, name, rank, *details)
        if rank == 1:
            raise MemoryError("no room for a communicator")
        return formed

    monkeypatch.setattr(devices.RealQueue, "group", group)
    with pytest.raises(monarch.DeviceException, match="no room for a communicator"):
        monarch.fetch_shard(total(numbered(pair), pair.process_group("gpus"))).result(60)


@pytest.mark.parametrize("hangs", [False, True])
def test_a_collective_that_fails_after_its_launch_ends_the_engine(gpus, pair, monkeypatch, hangs):
    def spoil(group):
        group.error = "COMM_ERROR"
        if hangs and group.rank == 1:
            next(group._numbers)  # so that it meets nothing

    monkeypatch.setattr(ranks_module, "_GROUPS_WATCH_S", 0.01 if hangs else 600)
    gpus.before_launch = spoil
    with pytest.raises(monarch.DeviceException, match="failed after its launch"):
        monarch.fetch_shard(numbered(pair).reduce("gpus")).result(60)


def test_a_kernels_assertion_ends_its_proc_and_says_how_to_find_the_op(gpus):
    procs = local_proc_mesh(gpus=2)
    with procs.activate() as mesh:
        picked = torch.zeros(2, device="cuda")[(mesh.rank("gpus") * 2).view(1).cuda()]
        with pytest.raises(monarch.DeviceException, match="CUDA_LAUNCH_BLOCKING=1") as caught:
            monarch.inspect(picked, hosts=0, gpus=1)
    assert "device-side assert" in str(caught.value)
    assert "monarch.inspect(picked" in str(caught.value)
    gpus.ruined.clear()
    with procs.replace_failed().get().activate() as mesh:
        assert values(numbered(mesh).reduce("gpus")) == [3, 3]


def test_hosts_on_one_machine_use_different_gpus(gpus):
    with local_proc_mesh(hosts=2, gpus=2).activate():
        index = monarch.remote(lambda: devices.gpus.current_device())
        assert index.call().get().values() == [0, 1, 2, 3]


HERE = ("a@tcp://127.0.0.1:1", "b@tcp://127.0.0.1:2")
APART = tuple(f"w@tcp://node{n}.invalid:1?{'0' * 16}" for n in range(2))


@pytest.mark.parametrize(
    ("hosts", "count", "visible", "expected"),
    [
        (HERE, 8, None, [0, 1, 2, 3]),
        (APART, 8, None, [0, 1, 0, 1]),
        (HERE, 2, None, [0, 1, 0, 1]),
        (HERE, 1, None, [0, None, 0, None]),
        (HERE, 1, "5", [0, 0, 0, 0]),
        (APART, 1, "GPU-8932f937", [0, 0, 0, 0]),
        (HERE, 0, "", [None] * 4),
    ],
)
def test_each_ranks_gpu(monkeypatch, hosts, count, visible, expected):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    procs = ProcRoster("job", "procs", Shape.from_sizes({"hosts": 2, "gpus": 2}), "x", hosts, 2)
    assert [devices.gpu_for(n % 2, hosts[n // 2], procs, count) for n in range(4)] == expected
