"""`device="cuda"` with no GPU: with real values, with fake ones, and on a mock mesh."""

import random

import pytest
import torch
from monarch._testing import mock_mesh
from torch import nn

import monarch
from monarch.actor import proc_mesh
from monarch.sim import Simulation

from .models import MODELS, OPTIMIZERS, train
from .op_samples import FACTORIES, OPS, check_against_eager
from .support import ALL, assert_close, like_first, local, refused, value, values

CUDA = torch.device("cuda", 0)


@pytest.fixture
def pair(simulation):
    with proc_mesh(gpus=2).activate() as mesh:
        yield mesh
    mesh.exit()


@pytest.fixture
def fake():
    with Simulation(tensors="fake", max_time=3600), proc_mesh(gpus=2).activate() as mesh:
        yield mesh
        mesh.exit()


def test_ops_and_their_gradients_match_eager(pair):
    with pair.slice(gpus=1).activate():
        check_against_eager(OPS, "cuda")


def test_factories_match_eager(pair):
    for make in FACTORIES:
        made = make("cuda")
        assert made.device == CUDA
        with local():
            assert_close(monarch.inspect(made), make("cpu"))


def test_every_way_to_and_from_the_device(pair):
    x = torch.ones(2)
    with torch.device("cuda"):
        made = [torch.ones(2), torch.tensor([1.0, 1.0]), nn.LayerNorm(2).weight]
    on = made[0]
    made += [x.cuda(), x.cuda(0), x.to("cuda:0"), x.to(CUDA, torch.half), x.to(device=on.device)]
    made += [x.to(on), x.type_as(on), torch.ones_like(on), torch.ones_like(x, device="cuda")]
    made += [x.to(torch.cuda.current_device()), x.pin_memory().cuda(non_blocking=True)]
    for it in made:
        assert (it.device, it.is_cuda, it.is_cpu, value(it)) == (CUDA, True, False, [1, 1])
    for it in (on.cpu(), on.to("cpu"), on.to(x), torch.ones_like(on, device="cpu")):
        assert (it.device.type, it.is_cuda, value(it)) == ("cpu", False, [1, 1])
    assert on.cuda() is on.to(CUDA) is on
    assert (on.type(), monarch.inspect(on).device.type) == ("torch.cuda.FloatTensor", "cpu")


def test_devices_do_not_mix_except_for_scalars(pair):
    on, off = torch.ones(2, device="cuda"), torch.ones(2)
    with refused(RuntimeError, "same device"):
        on + off
    assert values(on * pair.rank("gpus")) == [[0, 0], [1, 1]]


def test_a_move_is_a_copy_and_gradients_move_back(pair):
    x = torch.ones(9, requires_grad=True)
    moved = x.cuda()
    (moved * 3).sum().backward()
    moved.detach().zero_()
    assert (x.grad.device.type, value(x.grad[0]), value(x[0])) == ("cpu", 3, 1)


def test_module_cuda_keeps_its_parameters(pair):
    model = MODELS["transformer"]()
    before, weights = list(model.parameters()), value(model.embed.weight)
    model.cuda()
    assert all(a is b and a.is_cuda for a, b in zip(before, model.parameters(), strict=True))
    assert value(model.head.weight) == weights


def test_autocast(pair):
    layer = nn.Linear(2, 2, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        hidden = layer(torch.ones(2, device="cuda"))
        loss = hidden.softmax(0)[0]
    loss.backward()
    dtypes = [it.dtype for it in monarch.inspect([hidden, loss, layer.weight.grad])]
    assert dtypes == [torch.bfloat16, torch.float32, torch.float32]


def test_communication_keeps_the_device(pair):
    x = pair.rank("gpus").cuda() + 1
    for result, expected in ((x.reduce("gpus"), 3), (x.slice_mesh(gpus=1).to_mesh(pair), 2)):
        assert (result.is_cuda, values(result)) == (True, [expected] * 2)


@pytest.mark.parametrize("mesh_name", ["pair", "fake"])
def test_a_function_sees_and_makes_cuda_tensors(request, mesh_name):
    request.getfixturevalue(mesh_name)

    def function(x):
        return x + torch.ones(2, device="cuda"), torch.ones(2), x.device.type

    for propagate in (None, function):
        on, off, seen = monarch.remote(function, propagate=propagate)(torch.ones(2).cuda())
        assert (on.is_cuda, off.is_cuda, seen, value(off)) == (True, False, "cuda", [1, 1])
        assert monarch.remote(lambda x: x.is_cuda).call(on + 1).get().values() == [True] * 2


def test_fake_tensors_have_any_size_and_read_as_zeros(fake):
    huge = torch.ones(1 << 20, 1 << 20, device="cuda")
    result = (huge @ huge).reduce("gpus").slice_mesh(gpus=0).to_mesh(fake)
    result = monarch.remote(lambda x: x.relu())(result)
    with pytest.warns(UserWarning, match="zeros") as caught:
        assert values(result[0, :2]) == [[0, 0]] * 2
        assert value(result[0, :2].cpu() + 1) == [1, 1]
    assert len(caught) == 1
    assert values(fake.rank("gpus").reduce("gpus")) == [1, 1]


@pytest.mark.filterwarnings("ignore:.*zeros")
@pytest.mark.parametrize("model", MODELS)
def test_fake_tensors_train(fake, model):
    assert value(train(MODELS[model], OPTIMIZERS["adamw"], "cuda")) == [0] * 4


def test_collectives_take_longer_for_more_bytes():
    def seconds(elements):
        with Simulation(tensors="fake") as sim, proc_mesh(hosts=2, gpus=1).activate():
            x = torch.empty(elements, device="cuda")
            monarch.inspect(None)
            start = sim.now
            x.reduce("hosts")
            monarch.inspect(None)
            return sim.now - start

    assert seconds(1 << 32) > 10 * seconds(1) > 0


def test_one_seed_gives_one_run():
    def run(seed):
        side = monarch.Stream("side")
        with Simulation(seed) as sim, proc_mesh(hosts=2, gpus=2).activate() as mesh:
            x = torch.randn(9, device="cuda")
            for _ in range(4):
                garbage = [x + 1]
                garbage.append(garbage)
                lent, borrow = side.borrow(x, mutable=True)
                with borrow, side.activate():
                    lent.reduce_(ALL)
                x = monarch.remote(lambda x: x + random.random(), propagate=like_first)(x)
            chosen = monarch.remote(lambda x: x.tolist()).choose(x).get()
            mesh.exit()
        return chosen, sim.trace.digest()

    assert run(1) == run(1)
    assert all(a != b for a, b in zip(run(1), run(2), strict=True))


def test_a_mock_mesh_gives_zeros_and_none():
    mesh = mock_mesh(2, 4)
    assert dict(mesh.sizes) == {"host": 2, "gpu": 4}
    with mesh.activate():
        x = torch.rand(2, device="cuda").reduce("gpu", "stack").slice_mesh(host=0).to_mesh(mesh)
        x = monarch.compile(monarch.remote(lambda x: x.t()))(x)
        assert value(x, host=1, gpu=3) == [[0] * 4] * 2
        assert monarch.call_on_shard_and_fetch(len, x).result() is None
        assert monarch.remote(len).call(x).get().values() == [None] * 8
        assert value(train(MODELS["mlp"], OPTIMIZERS["adamw"], "cuda")) == [0] * 4
    mesh.exit()


def test_a_mock_mesh_still_checks():
    with mock_mesh(1, 2).activate():
        x = torch.ones(2)
        with monarch.Stream("side").borrow(x)[1], refused(TypeError, "MUTATING_BORROW"):
            x.zero_()
        with refused(IndexError):
            monarch.inspect(x, host=0, gpu=2)
