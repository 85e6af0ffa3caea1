"""With fake tensors, a value is either true or comes with a warning."""

import copy
import io
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from monarch.sim import Simulation

from .support import each, in_actor, rank, start
from .test_collectives import COLLECTIVES

pytestmark = pytest.mark.filterwarnings("error:a cuda tensor was read")


def given(*values):
    return torch.tensor(values, device="cuda")


def drawn(*shape):
    return torch.rand(shape, device="cuda")


def changed(change):
    tensor = given(1.0, 2.0)
    change(tensor)
    return tensor


def written_through_views():
    whole = torch.zeros(2, 3, device="cuda")
    whole[0, 1] = 5
    whole.t()[2].add_(given(1.0, 2.0))
    whole.data.mul_(2)
    whole[1:].unsqueeze_(0).sub_(1)
    return whole


def beside_an_unknown():
    stats = torch.empty(3, device="cuda")
    stats[0], stats[1], stats[2] = drawn(), 7, given(8.0)[0]
    return stats[1:]


def after_backward():
    leaf, count = given(1.0, 2.0).requires_grad_(), given(0)
    leaf.register_hook(lambda _: (count.add_(1), None)[1])
    (leaf * leaf).sum().backward()
    return torch.cat([leaf.grad, count])


def stepped(**how):
    weights = [given(1.0, 2.0).requires_grad_(), given(3.0).double().requires_grad_()]
    optimizer = torch.optim.AdamW(weights, lr=0.5, **how)
    for _ in range(2):
        sum(weight.pow(2).sum() for weight in weights).backward()
        nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        optimizer.step()
    return torch.cat(weights)


def saved_and_loaded(tensor, **how):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **how)


def outside_inference_mode():
    count = torch.empty(1, device="cuda")
    with torch.inference_mode():
        count.fill_(1)
    return count.add_(1)


def normalized(batch):
    norm = nn.BatchNorm1d(2).cuda()
    norm(batch)
    return norm.running_mean


TRUE = [
    lambda: given(700) + 1,
    lambda: given(True, False).any(),
    lambda: given(1 + 2j) * 2,
    lambda: given(1.5).bfloat16() * 3,
    lambda: torch.as_tensor(np.arange(3), device="cuda"),
    lambda: torch.tensor([given(3)[0], 4], device="cuda"),
    lambda: drawn(2).new_tensor([3, 4]),
    lambda: torch.arange(6).view(2, 3).t().cuda().cumsum(0).reshape(-1),
    lambda: torch.full((2,), 3, device="cuda").to("cuda:1"),
    lambda: drawn(2**20).new_ones(2),
    lambda: drawn(2).copy_(torch.tensor([1.0, 2.0])),
    lambda: torch.add(given(1.0), 2, out=drawn(1)),
    lambda: given(3, 0, 5).nonzero(),
    lambda: given(3, 0, 5)[given(3, 0, 5) > 0],
    lambda: given(3, 0, 5).sort().indices,
    lambda: given(1.0).view(torch.int32),
    lambda: copy.deepcopy(given(3, 4)),
    lambda: saved_and_loaded(given(3, 4)),
    lambda: saved_and_loaded(torch.tensor([3, 4]), map_location="cuda"),
    lambda: normalized(given([1.0, 2.0], [3.0, 5.0])),
    lambda: stepped(foreach=True),
    lambda: stepped(fused=True),
    lambda: changed(lambda t: t.expand(2, 2).fill_(3)),
    lambda: changed(lambda t: torch._foreach_mul_([t, t.detach()], 2)),
    written_through_views,
    beside_an_unknown,
    after_backward,
    outside_inference_mode,
]


@pytest.mark.parametrize("make", TRUE)
def test_small_tensors_of_given_values_are_true(make):
    found = []
    for tensors in ("real", "fake"):
        with Simulation(tensors=tensors):
            tensor = make().detach()
            found.append((tensor.tolist(), repr(tensor), in_actor(lambda t: t.tolist(), tensor)))
    assert found[0] == found[1]


class Opaque(torch.Tensor):
    @classmethod
    def __torch_function__(cls, *args, **kwargs):
        return super().__torch_function__(*args, **kwargs)


@pytest.mark.parametrize(
    "make",
    [
        lambda: drawn(2) + 1,
        lambda: given(3, 0, 5)[[2, 0]],
        lambda: torch.empty(2, device="cuda") + 1,
        lambda: torch.ones(2**20, device="cuda").sum(),
        lambda: torch.tensor([drawn(), 4], device="cuda"),
        lambda: saved_and_loaded(drawn(2)) + 1,
        lambda: normalized(drawn(2, 2)) + 1,
        lambda: changed(lambda t: t.uniform_()),
        lambda: changed(lambda t: t[1:].add_(drawn(1))).sum(),
        lambda: changed(lambda t: t.data.copy_(drawn(2))),
        lambda: changed(lambda t: torch._foreach_add_([t], [drawn(2)])),
        lambda: changed(lambda t: torch.neg(drawn(2), out=t)),
        lambda: changed(lambda t: t.untyped_storage().copy_(drawn(2).untyped_storage())),
        lambda: changed(lambda t: t.as_subclass(Opaque).add_(drawn(2))),
    ],
)
def test_what_depends_on_an_unknown_is_zero_with_a_warning(make):
    with Simulation(tensors="fake"):
        tensor = make()
        with pytest.warns(UserWarning, match="read as zeros"):
            assert not tensor.cpu().any()


def test_collectives_carry_small_values():
    with Simulation(tensors="fake"):
        ranks = start("nccl", gpus=3)
        for check in COLLECTIVES:
            each(ranks, check, "cuda")


def test_a_sum_is_unknown_where_any_rank_s_term_is():
    def reduce():
        terms = given(1.0, 2.0)
        if rank() == 1:
            terms[0] = drawn()
        dist.all_reduce(terms)
        return terms

    with Simulation(tensors="fake"):
        ranks = start("nccl", gpus=2)
        assert each(ranks, lambda: reduce()[1].item()) == [4, 4]
        with pytest.warns(UserWarning, match="read as zeros"):
            assert each(ranks, lambda: reduce().tolist()) == [[0, 4]] * 2


def test_objects_travel_by_way_of_the_gpu():
    def share():
        objects = [bytes([rank() + 1]) * 200_000]
        dist.broadcast_object_list(objects, 1, device=torch.device("cuda"))
        return set(objects[0])

    with Simulation(tensors="fake"):
        assert each(start("nccl", gpus=2), share) == [{2}, {2}]


def test_ddp_gives_every_rank_the_first_one_s_buffers():
    def wrap():
        model = nn.Linear(2, 2, device="cuda")
        model.register_buffer("step", given(rank() + 5))
        return DistributedDataParallel(model).module.step.item()

    with Simulation(tensors="fake"):
        assert each(start("nccl", gpus=2), wrap) == [5, 5]


def test_functional_collectives_meet_the_other_ranks():
    def reduce():
        from torch.distributed._functional_collectives import all_reduce
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import DTensor, Shard

        tokens = all_reduce(given(rank() + 1), "sum", dist.group.WORLD).item()
        mesh = init_device_mesh("cuda", (2,))
        whole = DTensor.from_local(given(rank() + 1), mesh, [Shard(0)]).full_tensor().tolist()
        started = time.monotonic()
        time.sleep(9 * rank())
        DTensor.from_local(drawn(2**20), mesh, [Shard(0)]).full_tensor()
        return tokens, whole, round(time.monotonic() - started)

    with Simulation(tensors="fake"):
        assert each(start("nccl", gpus=2), reduce) == [(3, [1, 2], 9)] * 2


@pytest.mark.parametrize("how", ["foreach", "fused"])
def test_optimizers_step_large_tensors(how):
    with Simulation(tensors="fake"):
        weight = torch.empty(2**20, 2**20, device="cuda", requires_grad=True)
        weight.sum().backward()
        norm = nn.utils.clip_grad_norm_([weight], 1.0, foreach=True)
        (optimizer := torch.optim.AdamW([weight], **{how: True})).step()
        assert norm.is_cuda and optimizer.state[weight]["exp_avg"].is_cuda


def test_a_backward_pass_from_an_edge_adds_to_a_known_gradient():
    with Simulation(tensors="fake"):
        weight = torch.ones(2, device="cuda", requires_grad=True)
        (2 * weight).sum().backward()
        edge = torch.autograd.graph.get_gradient_edge(loss := (3 * weight).sum())
        torch.autograd.backward([edge], [torch.ones_like(loss)])
        assert weight.grad.tolist() == [5, 5]


@pytest.mark.parametrize("schedule", ["ScheduleGPipe", "Schedule1F1B"])
def test_a_pipeline_trains(schedule):
    def train(width):
        from torch.distributed import pipelining

        layer = nn.Linear(width, width, device="cuda")
        for parameter in layer.parameters():
            nn.init.constant_(parameter, 0.5)
        stage = pipelining.PipelineStage(layer, rank(), 2, torch.device("cuda"))
        steps = getattr(pipelining, schedule)(stage, 2, loss_fn=nn.MSELoss())
        batch = torch.ones(4, width, device="cuda")
        steps.step(batch) if rank() == 0 else steps.step(target=batch)
        return layer.bias.grad.tolist() if width == 2 else layer.weight.grad.shape

    with Simulation():
        expected = each(start("nccl", gpus=2), train, 2)
    with Simulation(tensors="fake"):
        ranks = start("nccl", gpus=2)
        assert each(ranks, train, 2) == expected
        assert each(ranks, train, 2**17) == [(2**17, 2**17)] * 2


@pytest.mark.parametrize("wrapper", ["ddp", "tensor parallel"])
def test_a_small_model_of_given_values_trains_truly(wrapper):
    def train():
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import parallel

        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).cuda()
        if wrapper == "tensor parallel":
            plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
            parallel.parallelize_module(model, init_device_mesh("cuda", (2,)), plan)
        else:
            model = DistributedDataParallel(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
        for _ in range(3):
            batch = torch.rand(2, 4).cuda() + rank() * (wrapper != "tensor parallel")
            model(batch).pow(2).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        return get_model_state_dict(model, options=options)

    found = []
    for tensors in ("real", "fake"):
        with Simulation(tensors=tensors):
            found.append(each(start("nccl", gpus=2), train)[0])
    torch.testing.assert_close(*found)
