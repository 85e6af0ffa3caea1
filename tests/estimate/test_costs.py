"""`Simulation(device=...)`: the time and memory of stock torch code, against what is known."""

import os
import time

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from monarch import RemoteException, inspect
from monarch.actor import Actor, endpoint, proc_mesh
from monarch.sim import Simulation
from monarch.spmd import setup_torch_elastic_env

from .support import MIB, device

pytestmark = pytest.mark.filterwarnings("ignore:a cuda tensor was read")
both_kinds = pytest.mark.parametrize("tensors", ["fake", "real"])


class Runner(Actor):
    @endpoint
    def run(self, function):
        return function()

    @endpoint
    def join(self):
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")


def on_a_gpu(function, tensors="fake", **figures):
    with Simulation(tensors=tensors, device=device(**figures)):
        return proc_mesh(gpus=1).spawn("runner", Runner).run.call_one(function).get()


def on_ranks(function, hosts, gpus, tensors="fake", carrier="auto", **figures):
    with Simulation(tensors=tensors, carrier=carrier, device=device(**figures)):
        setup_torch_elastic_env(procs := proc_mesh(hosts=hosts, gpus=gpus))
        runners = procs.spawn("runners", Runner)
        runners.join.call().get()
        return list(runners.run.call(function).get().values())


def empty(*shape, **options):
    return torch.empty(shape, device="cuda", **options)


def timed(work):
    torch.cuda.synchronize()
    start_s = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start_s


@both_kinds
def test_the_host_runs_ahead_until_it_needs_a_result(tensors):
    def program():
        x, start_s = torch.ones(100, 100, device="cuda"), time.perf_counter()
        y = x @ x
        ahead_s = time.perf_counter() - start_s
        y[0, 0].item()
        return ahead_s, time.perf_counter() - start_s

    assert on_a_gpu(program, tensors, flops_32=1e6) == pytest.approx((0, 2))


@pytest.mark.parametrize("carrier", ["thread", "greenlet"])
def test_a_call_lasts_until_its_work_has_ended(carrier):
    with Simulation(tensors="fake", device=device(flops_32=1e6), carrier=carrier) as sim:
        runner = proc_mesh(gpus=1).spawn("runner", Runner)
        runner.run.call_one(lambda: (empty(100, 100) @ empty(100, 100)).shape).get()
        assert sim.now == pytest.approx(2, abs=0.1)


def test_small_ops_go_at_the_pace_of_the_host_which_cannot_get_far_ahead():
    def program():
        x = empty(1)
        for _ in range(1100):
            x.zero_()
        return time.perf_counter(), timed(lambda: [x.zero_() for _ in range(10)])

    assert on_a_gpu(program, op_latency=1)[0] > 1100 - 1024
    assert on_a_gpu(program, host_latency=1, op_latency=0.1)[1] == pytest.approx(10.1)


@both_kinds
def test_a_backward_pass_takes_time_and_memory(tensors):
    def program():
        x, weight = (empty(512, 512, requires_grad=True) for _ in range(2))
        loss = (x @ weight).sum()
        return timed(loss.backward), torch.cuda.memory_allocated() / MIB

    assert on_a_gpu(program, tensors, flops_32=512**3) == pytest.approx((4, 4), rel=1e-3)


@both_kinds
def test_an_op_costs_only_the_bytes_that_it_touches(tensors):
    def program():
        table, rows = empty(1000, 250), torch.zeros(10, dtype=torch.int64, device="cuda")
        works = [
            lambda: table + table,
            lambda: table[:10].mul_(2),
            lambda: table.zero_(),
            lambda: torch.zeros_like(table),
            lambda: table + table[0].expand_as(table),
            lambda: F.embedding(rows, table),
            lambda: table.index_add_(0, rows, table[:10].detach().clone()),
            lambda: table.t().reshape(250, 1000)[3],
            lambda: table.cpu(),
            lambda: torch.empty(1000, 250).cuda(),
            lambda: torch.ones(1000, 250) * 2,
        ]
        return [timed(work) for work in works]

    kilobytes = [3000, 20, 1000, 1000, 2001, 20, 50, 0, 10_000, 10_000, 0]
    found = on_a_gpu(program, tensors, memory_bandwidth=1e3, host_bandwidth=1e2)
    assert found == pytest.approx(kilobytes, abs=0.3)


def test_attention_is_fused_and_a_causal_one_skips_half():
    length, width = 2**14, 64

    def program():
        q = empty(1, 1, length, width, dtype=torch.bfloat16, requires_grad=True)
        full = timed(lambda: F.scaled_dot_product_attention(q, q, q))
        loss = F.scaled_dot_product_attention(q, q, q, is_causal=True).sum()
        backward = timed(loss.backward)
        layer = nn.MultiheadAttention(width, 1, device="cuda")
        layer(*[empty(length, 1, width)] * 3, need_weights=False)[0].sum().backward()
        return full, backward, torch.cuda.max_memory_allocated() / length**2

    rate = 4 * length**2 * width
    full, backward, bytes_a_score = on_a_gpu(program, flops=100 * rate, attention_flops=rate)
    assert (full, backward) == pytest.approx((1, 2.5 / 2), rel=1e-3)
    assert bytes_a_score < 0.5


@both_kinds
def test_a_full_gpu_raises_and_then_goes_on(tensors):
    def program():
        held = empty(30 * MIB, dtype=torch.uint8)
        with pytest.raises(torch.OutOfMemoryError, match=r"30\.00 MiB on cuda:0\. Of its 50"):
            held + 1
        del held
        return empty(50 * MIB, dtype=torch.uint8).numel(), torch.cuda.mem_get_info()

    assert on_a_gpu(program, tensors, memory=50 * MIB) == (50 * MIB, (0, 50 * MIB))


@pytest.mark.parametrize(
    ("setting", "reserved"), [("", [100, 100, 220, 280, 0]), ("True", [100, 100, 120, 180, 0])]
)
def test_the_allocator_keeps_what_is_freed_for_the_same_stream(setting, reserved):
    def program():
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"expandable_segments:{setting}"

        def after(*sizes):
            held = [empty(size * MIB, dtype=torch.uint8) for size in sizes]
            assert torch.cuda.memory_allocated() == sum(map(len, held))
            return torch.cuda.memory_reserved() / MIB

        found = [after(100), after(40, 60), after(120)]
        with torch.cuda.stream(torch.cuda.Stream()):
            found.append(after(60))
        torch.cuda.empty_cache()
        return [*found, after()]

    assert on_a_gpu(program) == reserved


def test_streams_overlap_unless_one_waits_and_events_time_them():
    def program():
        x, side = empty(100, 100), torch.cuda.Stream()

        def both(waits):
            x @ x
            if waits:
                side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                x @ x

        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        x @ x
        end.record()
        return timed(lambda: both(False)), timed(lambda: both(True)), start.elapsed_time(end)

    assert on_a_gpu(program, flops_32=2e6) == pytest.approx((1, 2, 1000))


@pytest.mark.parametrize(
    ("hosts", "gpus", "bandwidth", "exchange_s"), [(1, 4, 10, 0.3), (2, 2, 2, 2), (4, 1, 1, 3)]
)
def test_a_hosts_ranks_pool_their_network_cards(hosts, gpus, bandwidth, exchange_s):
    def program():
        whole, share = empty(10**6), empty(10**6 // 4)
        return [
            timed(lambda: dist.all_reduce(whole)),
            timed(lambda: dist.all_gather(list(whole.chunk(4)), share)),
            timed(lambda: dist.all_to_all_single(torch.empty_like(whole), whole)),
        ]

    for found in on_ranks(program, hosts, gpus, link_bandwidth=1e7, network_bandwidth=1e6):
        assert found == pytest.approx([6 / bandwidth, 3 / bandwidth, exchange_s], rel=1e-2)


@pytest.mark.parametrize("how", [("fake", "thread"), ("real", "greenlet")], ids="-".join)
def test_a_collective_starts_with_the_slowest_stream_and_overlaps_later_work(how):
    def program():
        x, data = empty(100, 100), empty(10**6)

        def step(async_op):
            if dist.get_rank():
                x @ x
            work = dist.all_reduce(data, async_op=async_op)
            x @ x
            if async_op:
                work.wait()

        dist.barrier()
        return timed(lambda: step(False)), timed(lambda: step(True))

    for found in on_ranks(program, 1, 2, *how, flops_32=2e6, link_bandwidth=2e6):
        assert found == pytest.approx((1 + 2 + 1, 1 + 2), rel=1e-2)


def test_ddp_reduces_its_buckets_during_the_backward_pass():
    def program():
        layers = [nn.Linear(1024, 1024, bias=False, device="cuda") for _ in range(4)]
        model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers), bucket_cap_mb=4)
        x = empty(1024, 1024, requires_grad=True)
        return [timed(model(x).sum().backward) for _ in range(2)]

    # A layer's backward takes 2 s, and the reduction of its gradient 1 s.
    for found in on_ranks(program, 1, 2, flops_32=2 * 1024**3, link_bandwidth=4 * MIB):
        assert found == pytest.approx([8 + 4, 8 + 1], rel=1e-2)


def test_the_tensor_engine_has_the_same_costs_and_limit():
    with Simulation(tensors="fake", device=device(flops_32=1e6, memory=MIB)) as sim:
        with proc_mesh(gpus=1).activate() as mesh:
            inspect(empty(100, 100) @ empty(100, 100))
            assert sim.now == pytest.approx(2, abs=0.1)
            with pytest.raises(RemoteException, match="out of memory"):
                inspect(empty(MIB))
        mesh.exit()
