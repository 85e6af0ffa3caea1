"""Stock torch.distributed gives the same values in the simulator as over gloo or NCCL."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from monarch.actor import ActorError
from monarch.sim import Simulation

from .support import each, rank, start

RANKS = 3


def values_of(rank, device, count=6):
    return torch.arange(count, device=device) + 10.0 * (rank + 1)


def same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def reductions(device):
    me, n = rank(), dist.get_world_size()
    every = torch.stack([values_of(r, device) for r in range(n)])
    ops = {"SUM": every.sum(0), "PRODUCT": every.prod(0), "MIN": every[0], "MAX": every[-1]}
    for name, expected in ops.items():
        dist.all_reduce(total := every[me].clone(), getattr(dist.ReduceOp, name))
        same(total, expected)
    dist.reduce(total := every[me].clone(), dst=1)
    if me == 1:
        same(total, every.sum(0))
    pieces = list(every[me].clone().chunk(n))
    piece = torch.empty_like(pieces[0])
    if torch.__version__ < "2.7" and type(dist.group.WORLD) is dist.ProcessGroup:
        dist.reduce_scatter_tensor(piece, every[me].clone())  # real gloo takes no list there
    else:
        dist.reduce_scatter(piece, pieces)
    same(piece, every.sum(0).chunk(n)[me])
    totals = [every[me] * scale for scale in (1, 2)]
    for work in [dist.all_reduce(total, async_op=True) for total in totals]:
        work.wait()
    same(totals, [every.sum(0), 2 * every.sum(0)])


def movements(device):
    me, n = rank(), dist.get_world_size()
    every = [values_of(r, device) for r in range(n)]
    dist.broadcast(got := every[me].clone(), src=n - 1)
    same(got, every[-1])
    dist.all_gather(gathered := [torch.empty_like(got) for _ in every], every[me])
    same(gathered, every)
    gathered = [torch.zeros_like(got) for _ in every] if me == 1 else None
    dist.gather(every[me], gathered, dst=1)
    same(gathered, every if me == 1 else None)
    dist.scatter(got, every if me == 0 else None, src=0)
    same(got, every[me])
    sizes = list(range(n))  # rank r gets r elements from everyone
    got = torch.empty(me * n, device=device)
    dist.all_to_all_single(got, every[me][: sum(sizes)], [me] * n, sizes)
    same(got, torch.cat([theirs[: sum(sizes)].split(sizes)[me] for theirs in every]))
    dist.barrier()


def transfers(device):
    me, n = rank(), dist.get_world_size()
    got = torch.empty(6, device=device)
    ring = [
        dist.P2POp(dist.isend, values_of(me, device), (me + 1) % n),
        dist.P2POp(dist.irecv, got, (me - 1) % n),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    same(got, values_of((me - 1) % n, device))
    for order in range(2):
        if me == 0:
            dist.send(values_of(order, device), dst=1)
        elif me == 1:
            dist.recv(got, src=0)
            same(got, values_of(order, device))
    if device == "cpu" and me == 0:  # NCCL cannot receive from just anyone
        assert sorted(dist.recv(got, tag=7) for _ in range(n - 1)) == list(range(1, n))
    elif device == "cpu":
        dist.send(got, dst=0, tag=7)


def objects(device):
    me, n = rank(), dist.get_world_size()
    dist.all_gather_object(gathered := [None] * n, "x" * me)
    assert gathered == ["x" * r for r in range(n)]
    dist.broadcast_object_list(shared := [{"from": me}], src=1)
    assert shared == [{"from": 1}]
    dist.scatter_object_list(share := [None], list(range(n)) if me == 0 else None)
    assert share == [me]


def subgroups(device):
    ends = [0, dist.get_world_size() - 1]
    group = dist.new_group(ends)
    if rank() in ends:
        dist.all_reduce(total := values_of(rank(), device), group=group)
        same(total, values_of(ends[0], device) + values_of(ends[1], device))
        assert dist.get_rank(group) == ends.index(rank())
    else:
        assert group == dist.GroupMember.NON_GROUP_MEMBER


def trains_like_one_process(wrap, whole, device):
    torch.manual_seed(0)
    alone = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)).to(device)
    batches = torch.randn(3, dist.get_world_size(), 2, 4).to(device)
    together = wrap(copy.deepcopy(alone))
    for model, inputs in (alone, batches), (together, batches[:, rank()]):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for batch in inputs:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(list(map(whole, together.parameters())), list(alone.parameters()))


def ddp(device):
    ids = None if device == "cpu" else [torch.cuda.current_device()]
    trains_like_one_process(lambda m: DistributedDataParallel(m, ids), lambda p: p, device)


def fsdp2(device):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device, (dist.get_world_size(),))

    def shard(model):
        fully_shard(model[0], mesh=mesh)
        return fully_shard(model, mesh=mesh)

    trains_like_one_process(shard, lambda parameter: parameter.full_tensor(), device)


COLLECTIVES = [reductions, movements, transfers, objects, subgroups]


def check_all(ranks, device, checks=(*COLLECTIVES, ddp, fsdp2)):
    if device == "cuda":
        each(
            ranks,
            lambda: torch.cuda.set_device(
                int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
            ),
        )
    for check in checks:
        each(ranks, check, device)


def test_gloo_works_until_a_rank_dies(isolated_backend):
    ranks = start("gloo", gpus=2)
    check_all(ranks, "cpu", COLLECTIVES)

    ranks.slice(gpus=1).run.call_one(os._exit, 1).exception()
    outcome = ranks.slice(gpus=0).step.call_one(lambda: dist.recv(torch.ones(1), src=1)).get()
    assert "by peer" in outcome


def test_simulated_gloo_works_and_trains():
    has_cpu_fsdp2 = hasattr(torch.cpu.Stream, "record_event")  # torch 2.6 has not, in life either
    with Simulation():
        check_all(start("gloo", gpus=RANKS), "cpu", [*COLLECTIVES, ddp, *[fsdp2] * has_cpu_fsdp2])


def test_simulated_nccl_works_and_replays():
    digests = []
    for seed in (0, 0, 1):
        with Simulation(seed) as sim:
            check_all(start("nccl", gpus=RANKS), "cuda")
        digests.append(sim.trace.digest())
    assert digests[0] == digests[1] != digests[2]


def test_ranks_on_greenlets_keep_their_groups_apart():
    with Simulation(carrier="greenlet"):
        ranks = start("nccl", gpus=RANKS)
        for check in (reductions, transfers, subgroups):
            each(ranks, check, "cuda")
        with pytest.raises(ActorError, match='carrier="thread"'):
            each(ranks, ddp, "cuda")


def test_sync_batch_norm_matches_one_large_batch():
    def compare():
        torch.manual_seed(0)
        batch = torch.randn(5, 3, 2, device="cuda") * 2 + 1
        mine, found = [slice(2), slice(2, 5)][rank()], []
        for norm, rows in (nn.BatchNorm1d(3), slice(5)), (nn.SyncBatchNorm(3), mine):
            inputs = batch.clone().requires_grad_()
            norm.cuda()(inputs[rows]).exp().sum().backward()
            found.append([inputs.grad[mine], norm.running_var, norm.weight.grad, norm.bias.grad])
        for gradient in found[1][2:]:
            dist.all_reduce(gradient)
        torch.testing.assert_close(*found)

    with Simulation():
        each(start("nccl", gpus=2), compare)


def test_a_functional_collective_can_be_waited_for_long_after_it_ended():
    def reduce():
        from torch.distributed._functional_collectives import all_reduce

        total = all_reduce(torch.ones(1), "sum", dist.group.WORLD)
        dist.barrier()
        return total.wait().item()

    with Simulation():
        assert each(start("gloo", gpus=2), reduce) == [2, 2]


def test_a_mesh_of_two_dimensions_shards_and_replicates():
    def train():
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("replicate", "shard"))
        trains_like_one_process(
            lambda model: fully_shard(model, mesh=mesh), lambda p: p.full_tensor(), "cuda"
        )
        return mesh.get_coordinate(), torch.cuda.current_device()

    with Simulation():
        places = each(start(hosts=2, gpus=2), train)
    assert [(*at, gpu) for at, gpu in places] == [(0, 0, 0), (0, 1, 1), (1, 0, 0), (1, 1, 1)]


@pytest.mark.filterwarnings("error:a cuda tensor was read")
@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_with_fake_tensors_a_model_of_any_size_trains(wrapper):
    def train():
        from torch.distributed.fsdp import fully_shard

        with torch.device("cuda"):
            model = nn.Linear(2**17, 2**17)  # 64 GiB
        model = DistributedDataParallel(model) if wrapper == "ddp" else fully_shard(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(2):
            model(torch.ones(2**17, device="cuda")).sum().backward()
            optimizer.step()
        gradient = next(model.parameters()).grad
        return gradient.shape, gradient.is_cuda

    with Simulation(tensors="fake") as sim:
        assert each(start("nccl", gpus=2), train) == [((2**17, 2**17), True)] * 2
    assert sim.now > 2 * 2**36 / 10e9, "the bytes take time all the same"
