"""The simulator refuses what CUDA and NCCL refuse, or would silently get wrong."""

import os
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn

from monarch.actor import ActorError, current_rank, proc_mesh
from monarch.sim import Simulation
from monarch.spmd import setup_torch_elastic_env

from .support import Rank, each, rank, start, use_own_gpu

pytestmark = pytest.mark.filterwarnings("ignore:a cuda tensor was read")


@pytest.fixture(params=["real", "fake"])
def tensors(request):
    with Simulation(tensors=request.param):
        yield request.param


def ones(*shape, **options):
    return torch.ones(*shape, device="cuda", **options)


def outcomes(ranks, function, *args):
    return list(ranks.step.call(function, *args).get().values())


def send_or_recv(sent, received):
    (dist.recv if rank() else dist.send)(received if rank() else sent, 1 - rank())
    return received.tolist()


def reduce_functionally():
    from torch.distributed._functional_collectives import all_reduce

    all_reduce(ones(2), "sum", dist.group.WORLD).wait()


@pytest.mark.parametrize(
    ("backend", "use"),
    [
        ("nccl", lambda: dist.all_reduce(ones(2))),
        ("nccl", lambda: dist.all_gather_object([None] * 2, "x")),
        ("nccl", lambda: send_or_recv(ones(2), ones(2))),
        ("nccl", reduce_functionally),
        (None, lambda: nn.parallel.DistributedDataParallel(nn.Linear(2, 2).cuda())),
    ],
)
def test_ranks_that_forget_set_device_share_a_gpu(tensors, backend, use):
    ranks = start(gpus=2)
    each(ranks, dist.init_process_group, backend)
    for outcome in outcomes(ranks, use):
        assert "Duplicate GPU detected: ranks 0 and 1" in outcome and "set_device" in outcome


def test_a_gpu_is_known_by_its_host_and_its_visible_name(tensors):
    def total(procs):
        setup_torch_elastic_env(procs)
        ranks = procs.spawn("ranks", Rank)
        each(ranks, dist.init_process_group, "nccl")
        return outcomes(ranks, lambda: dist.all_reduce(sum := ones(1)) or sum.item())

    def narrow():
        os.environ["CUDA_VISIBLE_DEVICES"] = str(4 + current_rank()["gpus"])

    assert total(proc_mesh(hosts=2, gpus=1)) == [2, 2]
    assert total(proc_mesh(gpus=2, setup=lambda _: narrow())) == [2, 2]
    assert "both on GPU 5" in total(proc_mesh(gpus=2, env={"CUDA_VISIBLE_DEVICES": "5"}))[0]


def test_gloo_and_a_barrier_do_not_mind_a_shared_gpu(tensors):
    assert outcomes(start("gloo", gpus=2), lambda: dist.all_reduce(ones(2))) == [None] * 2
    ranks = start(gpus=2)
    each(ranks, dist.init_process_group, "nccl")
    assert outcomes(ranks, dist.barrier) == [None] * 2


@pytest.mark.parametrize(
    "use",
    [
        lambda: torch.cuda.set_device(12),
        lambda: torch.cuda.device(2).__enter__(),
        lambda: torch.cuda.Stream(2),
        lambda: torch.ones(1, device="cuda:2"),
        lambda: nn.Linear(1, 1).to(2),
    ],
)
def test_a_gpu_that_is_not_there_is_refused(tensors, use):
    for outcome in outcomes(start(gpus=2), use):
        assert "invalid device ordinal" in outcome and "sees 2 GPUs" in outcome


def test_the_global_rank_is_no_device(tensors):
    first, second = outcomes(start(hosts=2, gpus=1), lambda: torch.ones(1).to(rank()).is_cuda)
    assert first is True and "There is no cuda:1" in second


def test_tensors_on_two_gpus_can_only_be_copied(tensors):
    def mix():
        here, there = ones(2, requires_grad=True), torch.ones(2, device="cuda:1").requires_grad_()
        for op in (torch.add, torch.maximum, torch.dot, lambda *pair: torch.cat(pair)):
            with pytest.raises(RuntimeError, match="two devices, cuda:0 and cuda:1"):
                op(here, there)
        gradients = torch.autograd.grad((here.to(there) * there).sum(), [here, there])
        return [it.device.index for it in (*gradients, ones(2).copy_(there))]

    assert each(start(gpus=2), mix) == [[0, 1, 0]] * 2


def test_a_new_thread_starts_on_the_first_gpu_and_the_default_stream(tensors):
    def ask():
        def look():
            stream = torch.cuda.current_stream()
            seen.append((ones(1).device.index, stream is torch.cuda.default_stream()))

        seen = []
        use_own_gpu()
        with torch.cuda.stream(torch.cuda.Stream()):
            (thread := threading.Thread(target=look)).start()
            thread.join()
            look()
        return seen

    assert each(start(gpus=2), ask)[1] == [(0, True), (1, False)]


def test_actors_start_on_the_gpu_that_setup_chose_but_not_on_each_others():
    with Simulation():
        procs = proc_mesh(gpus=3, setup=lambda _: torch.cuda.set_device(1))
        each(procs.spawn("first", Rank), lambda: torch.cuda.set_device(2))
        assert each(procs.spawn("second", Rank), lambda: torch.cuda.current_device()) == [1] * 3


REFUSED_AT_ONCE = {
    "device type cpu: NCCL takes only cuda": lambda: dist.all_reduce(torch.ones(2)),
    "refuses all_gather": lambda: dist.all_gather([torch.ones(2)] * 2, ones(2)),
    r"must be contiguous.*strides \(2,\)": lambda: dist.all_reduce(ones(4)[::2]),
    r"must be contiguous.*strides \(1, 3\)": lambda: dist.broadcast(ones(2, 3).T, 0),
    "must be contiguous, but one in send": lambda: dist.send(ones(4)[::2], 1 - rank()),
    "no 16-bit integers": lambda: dist.all_reduce(ones(2, dtype=torch.int16)),
    "ReduceOp.BOR with NCCL": lambda: dist.all_reduce(ones(2).int(), dist.ReduceOp.BOR),
    "does not support recvAnysource": lambda: dist.recv(ones(2)),
}


def check_refusals():
    for message, call in REFUSED_AT_ONCE.items():
        with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
            call()
    images = ones(2, 3, 2, 2).contiguous(memory_format=torch.channels_last)
    dist.all_reduce(images)
    dist.all_gather(list(ones(3, 2).T), ones(3))
    return images.sum().item()


def test_nccl_refuses_some_arguments_and_the_group_goes_on(tensors):
    assert each(start("nccl", gpus=2), check_refusals) == [48, 48]


@pytest.mark.long
def test_gloo_refuses_to_send_a_transposed_tensor(isolated_backend):
    ranks = start("gloo", gpus=2)
    for outcome in outcomes(ranks, lambda: send_or_recv(*[torch.ones(2, 3).T] * 2)):
        assert "contiguous" in outcome


def send_by_tags():
    for tag in (2, 1) if rank() else (1, 2):
        (dist.irecv if rank() else dist.isend)(ones(1), 1 - rank(), tag=tag).wait()


def exchange(first, second, count=1):
    for work in [begin(ones(count), 1 - rank()) for begin in (first, second)]:
        work.wait()


REFUSED_IN_PAIRS = {
    "would arrive scrambled": lambda: send_or_recv(ones(2, 3).T, ones(3, 2)),
    "NCCL ignores tags": send_by_tags,
    "each started a recv": lambda: exchange(dist.irecv, dist.isend),
    "each started a send": lambda: exchange(dist.isend, dist.irecv),
}


@pytest.mark.parametrize("message", REFUSED_IN_PAIRS)
def test_transfers_that_nccl_would_get_wrong_fail_on_both_ranks(tensors, message):
    for outcome in outcomes(start("nccl", gpus=2), REFUSED_IN_PAIRS[message]):
        assert message in outcome and "test_gpu_mistakes.py:" in outcome


def test_transfers_that_nccl_gets_right_pass():
    def transfer():
        assert send_or_recv(2 * ones(2, 3).T, 2 * ones(2, 3).T) == [[2, 2]] * 3
        exchange(*[dist.isend, dist.irecv][:: -1 if rank() else 1])
        exchange(dist.isend, dist.irecv)  # once they are connected, a small send is buffered
        batch = [dist.P2POp(op, ones(1), 1 - rank()) for op in (dist.irecv, dist.isend)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()

    with Simulation():
        ranks = start("nccl", gpus=2)
        each(ranks, transfer)
        with pytest.raises(ActorError, match="would deadlock"):
            each(ranks, exchange, dist.isend, dist.irecv, 2**21)


@pytest.mark.long
def test_procs_in_processes_of_their_own_are_refused_alike():
    with Simulation(isolation="process"):
        ranks = start("nccl", gpus=2)
        assert each(ranks, check_refusals) == [48, 48]
        shared = {"Duplicate GPU": lambda: dist.all_reduce(torch.ones(1, device="cuda:0"))}
        for message, mistake in (REFUSED_IN_PAIRS | shared).items():
            assert [message in it for it in outcomes(ranks, mistake)] == [True] * 2
            each(ranks, dist.destroy_process_group)
            each(ranks, dist.init_process_group, "nccl")
