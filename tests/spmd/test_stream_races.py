"""The simulator reports work on two streams that nothing orders, and only that."""

import contextlib
import copy
import os
import pickle
import time

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from monarch.actor import ActorError
from monarch.sim import Simulation
from monarch.sim._torch.cuda_streams import CudaStream
from monarch.sim._torch.regions import Region

from .support import each, in_actor, rank, start
from .test_collectives import trains_like_one_process

pytestmark = pytest.mark.filterwarnings("ignore:a cuda tensor was read")


@pytest.fixture(params=["real", "fake"])
def tensors(request):
    with Simulation(tensors=request.param):
        yield request.param


def ones(*shape):
    return torch.ones(*shape, device="cuda")


def races(match="races with another stream's"):
    return pytest.raises(RuntimeError, match=match)


def side_stream():
    """One that has waited for all so far."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    return stream


def written_aside(write=lambda tensor: tensor.add_(1)):
    tensor = ones(4, 4)
    with torch.cuda.stream(stream := side_stream()):
        write(tensor)
    tensor.record_stream(stream)
    return tensor, stream


def test_a_report_has_both_lines(tensors):
    def race():
        made = torch.zeros(4, device="cuda")
        with torch.cuda.stream(torch.cuda.Stream()), races() as raised:
            made.sum()
        return str(raised.value).splitlines()

    title, write, read, advice = in_actor(race)
    assert title == "a read races with another stream's write:"
    assert write.startswith(f"  the write: zeros on the default stream of cuda:0, at {__file__}:")
    assert write.endswith('made = torch.zeros(4, device="cuda")')
    assert read.startswith("  the read: sum on stream 1 of cuda:0") and read.endswith("made.sum()")
    assert "On a GPU there would be no error" in advice and "wait_stream()" in advice


def through_a_third(stream):
    (third := torch.cuda.Stream()).wait_stream(stream)
    torch.cuda.current_stream().wait_stream(third)


def on(stream, function):
    with stream:
        function()


def test_each_way_to_wait_orders_the_streams(tensors):
    for wait in [
        lambda stream: torch.cuda.current_stream().wait_stream(stream),
        lambda stream: torch.cuda.current_stream().wait_event(stream.record_event()),
        lambda stream: stream.record_event().wait(),
        lambda stream: stream.record_event().synchronize(),
        lambda stream: stream.record_event().query(),
        lambda stream: stream.synchronize(),
        lambda stream: torch.cuda.synchronize(),
        lambda stream: on(stream, lambda: ones(1).item()),
        lambda stream: on(stream, lambda: ones(1).cpu()),
        lambda stream: on(stream, lambda: torch.ones(1).cuda()),
        through_a_third,
    ]:
        tensor, stream = written_aside()
        wait(stream)
        assert tensor.sum().item() == 32


def test_what_only_looks_like_a_wait_does_not(tensors):
    for wait in [
        lambda stream: stream.wait_stream(torch.cuda.current_stream()),
        lambda stream: torch.cuda.Event().wait(),
        lambda stream: torch.cuda.current_stream().synchronize(),
        lambda stream: time.sleep(60),
        lambda stream: on(stream, lambda: torch.ones(1).cuda(non_blocking=True)),
    ]:
        tensor, stream = written_aside()
        wait(stream)
        with races():
            tensor.sum()


def test_an_event_covers_only_what_came_before_it(tensors):
    tensor, stream = written_aside()
    event = stream.record_event()
    on(stream, lambda: tensor[0].zero_())
    event.wait()
    tensor[1:].sum()
    with races("zero_ on stream"):
        tensor.sum()


def test_each_kind_of_read_and_write_is_seen(tensors):
    for write in [
        lambda it: it.__setitem__(0, 2.0),
        lambda it: it.__imul__(2),
        lambda it: torch.neg(ones(4, 4), out=it),
        lambda it: torch._foreach_mul_([it], 2),
        lambda it: nn.functional.relu(it, inplace=True),
        lambda it: nn.init.normal_(it),
        lambda it: torch.ops.aten.add_.Scalar(it.data, 1),
        lambda it: it.index_fill_(0, torch.arange(1, device="cuda"), 2),
    ]:
        with races("a read races with another stream's write"):
            written_aside(write)[0].sum()
    for read in [repr, pickle.dumps, copy.deepcopy, torch.Tensor.cpu, lambda it: bool(it[0, 0])]:
        with races("a read races with another stream's write"):
            read(written_aside()[0])
    with races("a write races with another stream's read"):
        written_aside(torch.sum)[0].zero_()
    with races("a write races with another stream's write"):
        written_aside()[0].zero_()


def test_views_shapes_other_parts_and_two_reads_are_no_races(tensors):
    tensor, _ = written_aside()
    assert torch.zeros_like(tensor.T[1:].detach().float()).shape == tensor.new_ones(3, 4).shape
    written_aside(torch.sum)[0].sum()
    written_aside(lambda it: it[:2].add_(1))[0][2:].add_(1)
    written_aside(lambda it: it[:, :2].add_(1))[0][:, 2:] = 0
    first, second = torch.arange(2, device="cuda").split(1)
    written_aside(lambda it: it.index_fill_(0, first, 2))[0][second]


@pytest.mark.long
@settings(max_examples=100, deadline=None)
@given(st.data())
def test_regions_overlap_when_their_elements_do(data):
    def view(of):
        cuts = [
            data.draw(st.slices(size).filter(lambda it: (it.step or 1) > 0)) for size in of.shape
        ]
        return of[tuple(cuts)].permute(data.draw(st.permutations(range(of.dim()))))

    numbers = torch.arange(60)
    views = view(numbers.view(3, 4, 5)), view(numbers.view(6, 10))
    one, other = map(Region.of, views)
    ours, theirs = (set(it.flatten().tolist()) for it in views)
    assert bool(one and other and one.overlaps(other)) == bool(ours & theirs)
    assert not (one and other and one.covers(other)) or ours >= theirs


@pytest.mark.parametrize("guard", ["none", "record_stream", "wait"])
def test_freed_memory_is_reused_while_another_stream_needs_it(tensors, guard):
    tensor = ones(4, 4)
    on(stream := side_stream(), tensor.sum)
    if guard == "record_stream":
        tensor.record_stream(stream)
    del tensor
    if guard == "wait":
        torch.cuda.current_stream().wait_stream(stream)
    with races("has been freed.*record_stream") if guard == "none" else contextlib.nullcontext():
        assert ones(4, 4).sum().item() == 16


def test_the_host_must_wait_for_a_copy_that_does_not_block(tensors):
    copied = ones(2).to("cpu", non_blocking=True)
    with races("tolist on the host"):
        copied.tolist()
    torch.cuda.current_stream().synchronize()
    assert copied.tolist() == [1, 1]


@pytest.mark.parametrize("made_first", [False, True])
def test_backward_writes_the_gradients(tensors, made_first):
    layer = nn.Linear(2, 2).cuda()
    stream = side_stream() if made_first else None
    layer(ones(2)).sum().backward()
    with torch.cuda.stream(stream := stream or torch.cuda.Stream()):
        with races("the write: backward on the default stream"):
            layer.weight.grad.norm()
        stream.wait_stream(torch.cuda.default_stream())
        layer.weight.grad.norm()


def test_backward_waits_for_the_streams_of_the_forward_pass(tensors):
    layer = nn.Linear(2, 2).cuda()
    with torch.cuda.stream(side_stream()):
        loss = layer(ones(2)).sum()
    loss.backward()
    (layer.weight.grad * loss).sum()


def test_reports_can_be_turned_off():
    def race():
        os.environ["MONARCH_SIM_STREAM_RACES"] = "ignore"
        return written_aside()[0].sum().item()

    with Simulation():
        assert in_actor(race) == 32


def check_collectives():
    work = dist.all_reduce(total := ones(2), async_op=True)
    with races(r"(?s)all_reduce on NCCL's stream for the default group.*Call wait\(\)"):
        total.sum()
    on(stream := side_stream(), work.wait)
    with races():
        total.sum()
    on(stream, total.sum)
    stream.synchronize()

    work = dist.all_gather([ones(2), ones(2)], source := ones(2), async_op=True)
    source.sum()
    with races("a write races with another stream's read"):
        source.zero_()
    dist.all_reduce(ones(1))  # it comes later on the same stream of NCCL's
    source.zero_()

    work = dist.all_reduce(total := ones(2), async_op=True)
    while not work.is_completed():
        pass
    on(torch.cuda.Stream(), total.tolist)

    with races("the read: all_reduce"):
        dist.all_reduce(written_aside()[0])
    return total.tolist()


def test_a_collective_runs_on_a_stream_of_its_own(tensors):
    assert each(start("nccl", gpus=2), check_collectives) == [[2, 2]] * 2


@pytest.mark.long
def test_a_proc_in_a_process_of_its_own_is_watched_alike():
    with Simulation(isolation="process"):
        assert each(start("nccl", gpus=2), check_collectives) == [[2, 2]] * 2


@pytest.mark.parametrize("waits", [False, True])
def test_a_hook_that_reduces_on_another_stream_must_wait_for_backward(waits):
    def train():
        def reduce(parameter):
            if waits:
                stream.wait_stream(torch.cuda.current_stream())
            on(stream, lambda: dist.all_reduce(parameter.grad))

        layer, stream = nn.Linear(2, 2).cuda(), side_stream()
        layer.bias.register_post_accumulate_grad_hook(reduce)
        layer(ones(2)).sum().backward()
        torch.cuda.current_stream().wait_stream(stream)
        return layer.bias.grad.tolist()

    with Simulation():
        for outcome in start("nccl", gpus=2).step.call(train).get().values():
            assert outcome == [2, 2] if waits else "the write: backward" in outcome


def ddp_with_a_hook(model):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    model = nn.parallel.DistributedDataParallel(model, [rank()], gradient_as_bucket_view=True)
    model.register_comm_hook(None, allreduce_hook)
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].cpu())  # for its stream of copies
    return model


def fsdp2_with_prefetching(model):
    from torch.distributed.fsdp import fully_shard

    fully_shard(model[0]).set_modules_to_forward_prefetch([fully_shard(model[2])])
    return fully_shard(model)


def whole(parameter):
    return parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter


@pytest.mark.parametrize("wrap", [ddp_with_a_hook, fsdp2_with_prefetching])
def test_torchs_own_streams_raise_no_alarm(wrap):
    with Simulation():
        each(start("nccl", gpus=2), trains_like_one_process, wrap, whole, "cuda")


def test_the_accelerators_stream_is_a_cuda_stream(tensors):
    ones(1)
    side = torch.Stream()
    with side:
        assert torch.cuda.current_stream() == side != torch.cuda.default_stream()
    assert torch.Stream("cpu").device == torch.device("cpu")


def test_a_reply_is_a_read(tensors):
    with pytest.raises(ActorError, match="the read: pickle on the default stream"):
        in_actor(lambda: written_aside()[0])


def test_an_update_from_before_the_second_stream_was_made_counts(tensors):
    whole, halved = ones(4), ones(4)
    torch.cuda.synchronize()
    whole.mul_(2)
    halved[:2].mul_(2)
    with torch.cuda.stream(torch.cuda.Stream()):
        halved[2:].sum()
        for tensor in (whole, halved):
            with races("the write: mul_ on the default stream"):
                tensor.sum()


def test_fsdp2_without_its_events_would_be_reported(monkeypatch):
    """So it passes above because its waits are understood, and not because it goes unseen."""
    monkeypatch.setattr(CudaStream, "wait_event", lambda stream, event: None)
    with Simulation(isolation="none"), pytest.raises(ActorError, match="races with"):
        each(start("nccl", gpus=2), trains_like_one_process, fsdp2_with_prefetching, whole, "cuda")


def test_the_first_fsdp_frees_and_gathers_its_parameters_with_no_alarm(tensors):
    def train():
        from torch.distributed.fsdp import FullyShardedDataParallel

        layers = [FullyShardedDataParallel(nn.Linear(4, 4).cuda()) for _ in range(2)]
        model = FullyShardedDataParallel(nn.Sequential(*layers))
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(2):
            model(ones(2, 4)).sum().backward()
            optimizer.step()
        return [parameter.grad.numel() for parameter in model.parameters()]

    assert each(start("nccl", gpus=2), train) == [[10, 10]] * 2
