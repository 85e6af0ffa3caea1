"""How simulated process groups start, take time, and meet mistakes and faults."""

import os
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from monarch.actor import ActorError
from monarch.sim import (
    AtCollective,
    Crash,
    Deadlock,
    Hang,
    HostLoss,
    InCall,
    Network,
    Partition,
    Simulation,
    Slow,
)
from monarch.sim._torch.groups import new_group

from .support import each, rank, start, use_own_gpu


def total(count=1):
    device = "cuda" if dist.get_backend() == "nccl" else "cpu"
    dist.all_reduce(tensor := torch.full((count,), rank() + 1.0, device=device))
    return tensor[0].item()


def seconds_for(function, *args):
    dist.barrier()
    started = time.monotonic()
    function(*args)
    return time.monotonic() - started


@pytest.mark.parametrize("backend", ["gloo", "nccl", None, "cpu:gloo,cuda:nccl"])
@pytest.mark.parametrize("method", ["env", "tcp", "file", "store"])
def test_a_group_can_be_made_destroyed_and_made_again(method, backend):
    def cycle(folder):
        how = {"rank": rank(), "world_size": 3}
        if method == "store":
            how["store"] = dist.TCPStore("localhost", 1234, 3, is_master=rank() == 0)
        elif method != "env":
            how["init_method"] = "tcp://127.0.0.1:1234" if method == "tcp" else f"file://{folder}/f"
        totals = []
        use_own_gpu()
        for _ in range(2):
            time.sleep(rank())
            dist.init_process_group(backend, **how)
            totals.append((total(), dist.get_rank(), dist.get_backend()))
            dist.destroy_process_group()
        return totals

    with Simulation() as sim:
        totals = each(start(gpus=3), cycle, sim.tmp_path)
    assert totals == [[(6, r, backend or "undefined")] * 2 for r in range(3)]


def test_groups_belong_to_their_procs():
    excepthook = sys.excepthook
    with Simulation():
        pair, trio = start("gloo", gpus=2), start("gloo", gpus=3)
        assert (each(pair, total), each(trio, total)) == ([3, 3], [6, 6, 6])
        assert each(start(gpus=1), dist.is_initialized) == [False]
        assert not dist.is_initialized()
    assert not dist.is_initialized() and sys.excepthook is excepthook


def test_device_id_is_checked_against_the_hosts_gpus():
    def init(index):
        dist.init_process_group(device_id=torch.device("cuda", index))
        return dist.get_backend()

    with Simulation():
        ranks = start(gpus=2)
        with pytest.raises(ActorError, match="out of range"):
            each(ranks, init, 2)
        assert each(ranks, lambda: init(rank())) == ["nccl"] * 2


def test_a_port_serves_one_job_at_a_time():
    def init():
        dist.init_process_group("gloo", "tcp://localhost:1234", rank=0, world_size=1)

    with Simulation():
        ranks = start(gpus=2)
        each(ranks.slice(gpus=0), init)
        with pytest.raises(ActorError, match="EADDRINUSE"):
            each(ranks.slice(gpus=1), init)
        each(ranks.slice(gpus=0), dist.destroy_process_group)
        each(ranks.slice(gpus=1), init)


def test_a_store_waits_on_the_virtual_clock():
    def talk():
        store = dist.TCPStore("localhost", 99, 2, rank() == 0, timedelta(seconds=50))
        if rank() == 0:
            time.sleep(20)
            store.set("word", "go")
        word, count = store.get("word"), store.add("count", 1)
        with pytest.raises(dist.DistStoreError, match=r"50 s.*never"):
            store.get("never")
        return word, count, round(time.monotonic())

    with Simulation():
        assert sorted(each(start(gpus=2), talk)) == [(b"go", 1, 70), (b"go", 2, 70)]


@pytest.mark.parametrize(("extent", "link"), [({"gpus": 4}, 0), ({"hosts": 2, "gpus": 2}, 1)])
def test_collectives_take_the_time_of_a_ring(extent, link):
    def gather():
        dist.all_gather([torch.empty(250) for _ in range(4)], torch.ones(250))

    latency, bandwidth = (0.001, 0.01), (4000, 1000)
    with Simulation(network=Network(latency, 0, bandwidth)):
        ranks = start("gloo", **extent)
        one_way = 3 * latency[link] + 3 / 4 * 4000 / bandwidth[link]
        assert each(ranks, seconds_for, gather) == pytest.approx([one_way] * 4)
        assert each(ranks, seconds_for, total, 1000) == pytest.approx([2 * one_way] * 4)


def test_an_async_collective_overlaps_other_work_and_is_not_done_early():
    def overlap():
        os.environ["MONARCH_SIM_STREAM_RACES"] = "ignore"  # it peeks at the tensor
        work = dist.all_reduce(tensor := torch.ones(1000, device="cuda"), async_op=True)
        assert (work.is_completed(), tensor[0].item()) == (False, 1)
        time.sleep(3)
        torch.cuda.synchronize()
        assert (work.is_completed(), tensor[0].item()) == (True, 2)

    with Simulation(network=Network(0, 0, 1000)):
        assert each(start("nccl", gpus=2), seconds_for, overlap) == pytest.approx([4, 4])


def test_destroying_a_group_first_completes_its_collectives():
    def leave_early():
        if rank() == 1:
            time.sleep(1)
            return total()
        dist.all_reduce(torch.ones(1), async_op=True)
        return dist.destroy_process_group()

    with Simulation():
        assert each(start("gloo", gpus=2), leave_early) == [None, 3]


def test_sums_are_in_rank_order_whoever_comes_first():
    def add():
        time.sleep(3 - rank())
        dist.all_reduce(tensor := torch.tensor([1e8, -1e8, 1.0][rank()]))
        return tensor.item()

    with Simulation():
        assert each(start("gloo", gpus=3), add) == [1, 1, 1]


@pytest.mark.parametrize("max_time", [None, 60])
@pytest.mark.parametrize(
    ("stray", "report"),
    [
        (lambda: dist.barrier(), r"rank 1 is in barrier\(\) instead"),
        (lambda: None, "rank 1 is not there"),
    ],
)
def test_a_rank_that_diverges_is_a_deadlock(stray, report, max_time):
    with Simulation(max_time=max_time) as sim, pytest.raises(Deadlock) as caught:
        ranks = start("gloo", gpus=3)
        try:
            each(ranks, lambda: stray() if rank() == 1 else total())
        finally:
            assert sim.now < 1
    assert caught.match(
        rf"\[2\] waits for all_reduce\(float32\[1\], op=SUM\) as rank 2 of the default group:"
        rf" {report}, at .*test_groups.py:\d+: dist.all_reduce"
    )


def test_sends_that_cross_and_a_missing_joiner_are_deadlocks():
    with Simulation():
        with pytest.raises(Deadlock, match=r"send\(float32\[1\]\) as rank 0 .* 1 is not there"):
            each(start("gloo", gpus=2), lambda: dist.send(torch.ones(1), 1 - rank()))
        with pytest.raises(Deadlock, match="ranks to join its store: 2 of 3 have"):
            each(start(gpus=3).slice(gpus=slice(2)), dist.init_process_group)


def test_a_default_timeout_still_strikes_a_rank_that_is_merely_late():
    with Simulation():
        ranks = start("gloo", gpus=2)
        early, late = ranks.step.call(lambda: time.sleep(2000 * rank()) or total()).get().values()
    assert "Timed out after 1800 s in all_reduce" in early
    assert "closed by peer" in late and "timed out" in late


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: total(rank() + 1), "do not match: float32[1] against float32[2]"),
        (lambda: dist.broadcast(torch.ones(1), src=rank()), "root=0), and another broadcast("),
        (lambda: [dist.send, dist.recv][rank()](torch.ones(rank() + 1), 1 - rank()), "not match"),
        (lambda: dist.all_reduce(torch.ones(1), dist.ReduceOp.BAND), "all_reduce on the default"),
    ],
)
def test_mismatched_arguments_are_an_error_on_every_rank(call, message):
    with Simulation():
        ranks = start("gloo", gpus=2)
        assert [message in text for text in ranks.step.call(call).get().values()] == [True, True]
        assert each(ranks, total) == [3, 3]


MID_STEP = InCall("step", after=1)  # in the second collective


@pytest.mark.parametrize(
    ("fault", "outcome", "seconds"),
    [
        (Crash({"hosts": 1}, AtCollective(2)), "Connection closed by peer", 0),
        (Hang({"hosts": 1}, MID_STEP, duration=5), "3.0", 5),
        (Hang({"hosts": 1}, MID_STEP), "rank 1 is frozen", 20),
        (Partition({"hosts": 1}, MID_STEP, duration=5), "3.0", 5),
        (Partition({"hosts": 1}, MID_STEP, duration=25, one_way=True), "rank 1 is cut off", 20),
        (HostLoss({"hosts": 1}, MID_STEP), "Timed out after 20 s", 20),
    ],
    ids=repr,
)
def test_a_peer_sees_a_fault_as_it_would_in_life(fault, outcome, seconds):
    def two_collectives():
        os.environ["FIRST"] = str(total())
        return total()

    with Simulation(faults=[fault]) as sim:
        ranks = start("gloo", timeout_s=20, hosts=2, gpus=1)
        ranks.slice(hosts=1).step.broadcast(two_collectives)
        assert outcome in str(ranks.slice(hosts=0).step.call_one(two_collectives).get())
        assert sim.now == pytest.approx(seconds, abs=0.1)
        assert each(ranks.slice(hosts=0), os.getenv, "FIRST") == ["3.0"]


def test_a_frozen_rank_is_not_a_plain_deadlock():
    with Simulation() as sim:
        ranks = start("gloo", gpus=2)
        sim.pause(ranks.slice(gpus=1))
        assert "Timed out after 1800 s" in ranks.slice(gpus=0).step.call_one(total).get()


def test_a_slow_rank_slows_the_collective_for_all():
    with Simulation(faults=[Slow({"gpus": 1}, 0, factor=3)], network=Network(0, 0, 1000)) as sim:
        ranks = start("gloo", gpus=2)
        assert each(ranks, seconds_for, total, 250) == pytest.approx([3, 3])
        assert sim.fired


def test_a_crash_in_the_middle_of_backward_fails_the_peer():
    def backward():
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2).cuda())
        if rank() == 1:
            model.module.bias.register_hook(lambda _: os._exit(1))
        model(torch.ones(2).cuda()).sum().backward()

    with Simulation():
        ranks = start("nccl", gpus=2)
        dying, peer = (ranks.slice(gpus=r).step.call_one(backward) for r in (1, 0))
        assert dying.exception() and "closed by peer in all_reduce" in peer.get()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_group_of_our_own_needs_no_default_group_and_heeds_link_time(device):
    def use():
        from monarch.sim._carriers import here

        here.proc.world.link_time = lambda size_bytes, hops, same_host: size_bytes + hops / 10
        group, started = new_group(here.proc, "pair", rank(), 2), time.monotonic()
        whole, half = torch.empty(4, device=device), torch.full((2,), rank() + 1.0, device=device)
        group._allgather_base(whole, half).wait()
        group._reduce_scatter_base(half, whole).wait()
        dist.all_reduce(half, dist.ReduceOp.AVG, group=group)
        return None if half.is_meta else half.tolist(), time.monotonic() - started

    with Simulation(isolation="none"):  # the ranks reach into the world
        results = each(start(gpus=2), use)
    assert results == [(None if device == "meta" else [3, 3], pytest.approx(24.4, abs=0.01))] * 2


def test_a_group_s_timeout_can_be_changed(isolated_backend):
    def stall():
        group = dist.new_group(timeout=timedelta(seconds=200))
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.2), group)
        if rank() == 1:
            time.sleep(0.6)  # a receive still has the first timeout
            dist.send(torch.ones(1), 0, group)
        else:
            dist.recv(torch.ones(1), 1, group)
            with pytest.raises(RuntimeError, match="Timed out"):
                dist.all_reduce(torch.ones(1), group=group)
        return total(), sorted(device.type for device in group._device_types)

    assert each(start("gloo", gpus=2), stall) == [(3, ["cpu", "cuda"])] * 2


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_a_timeout_can_be_lengthened(backend):
    def stall():
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=100))
        time.sleep(50 * rank())
        return total()

    with Simulation():
        assert each(start(backend, timeout_s=1, gpus=2), stall) == [3, 3]


def test_an_operation_keeps_the_timeout_that_it_started_with():
    def stall():
        time.sleep(5 * rank())
        work = dist.all_reduce(torch.ones(1), async_op=True)
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1))
        return work.wait()

    with Simulation():
        assert each(start("gloo", timeout_s=100, gpus=2), stall) == [True, True]
