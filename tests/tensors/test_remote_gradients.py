import pytest
import torch
from monarch._testing import mock_mesh
from monarch.common.remote import remote_identity
from torch.distributed.nn import functional as collectives
from torch.utils.checkpoint import checkpoint

import monarch
from monarch import remote
from monarch.actor import Actor, endpoint

from .support import assert_close, like_first, local, ranks, value, values


@remote(propagate=like_first)
def tripled(x):
    return x * 3


@remote(propagate=like_first, differentiable=True)
def cubed(x):
    return x**3


def several(x, weights, *, power):
    return {"a": (x @ weights[0]).sin() ** power, "same": x, "top": x.argmax(), "word": "text"}


class Scaler(Actor):
    @endpoint(propagate=like_first)
    def scale(self, x):
        return x * 2


def test_a_call_that_cuts_a_graph_warns_at_the_users_line(mesh, spawn):
    x, layer = torch.ones(2, requires_grad=True), torch.nn.Linear(2, 2)
    into = remote(lambda out, x: out.copy_(x).long(), propagate=lambda out, x: out.zero_().long())
    calls = [tripled, remote_identity, remote(torch.neg), spawn(Scaler).scale.rref]
    calls += [lambda x: remote(lambda x: layer(x))(x.detach()), lambda x: into(torch.ones(2), x)]
    for call in calls:
        with pytest.warns(UserWarning, match="no gradient will flow.*detach") as said:
            assert not call(x).requires_grad
        assert [it.filename for it in said] == [__file__]


@pytest.mark.filterwarnings("error")
def test_a_call_that_loses_no_gradient_is_quiet(mesh):
    x = torch.ones(2, requires_grad=True)
    tripled(x.detach())
    with torch.no_grad():
        tripled(x)
    remote(torch.argmax)(x)
    remote(len, propagate="inspect")(x)
    tripled.call(x).get()
    assert not cubed(x.detach()).requires_grad


def test_gradients_flow_through_a_differentiable_function(mesh):
    x = ranks(mesh).requires_grad_()
    (x + cubed(cubed(x) / 2)).backward()
    assert values(x.grad) == [1 + 9 / 8 * rank**8 for rank in range(4)]


@pytest.mark.parametrize("propagate", [None, several], ids=["cached", "callable"])
def test_trees_of_arguments_and_results_match_eager(mesh, propagate):
    def run(function):
        x = torch.linspace(-1, 1, 6).view(2, 3).requires_grad_()
        weight = torch.linspace(0, 2, 9).view(3, 3).requires_grad_()
        result = function(x, [weight], power=2)
        assert (result["word"], result["top"].requires_grad) == ("text", False)
        (result["a"].sum() + result["same"].square().sum()).backward()
        return result["a"].detach(), x.grad, weight.grad

    actual = monarch.inspect(run(remote(several, propagate=propagate, differentiable=True)))
    with local():
        assert_close(actual, run(several))


def test_parameters_in_a_module_or_a_closure_get_gradients(mesh):
    layer, scale = torch.nn.Linear(2, 1), torch.tensor(3.0, requires_grad=True)
    run = remote(lambda module, x: module(x) * scale, differentiable=True)
    run(layer, torch.ones(2)).backward()
    assert (value(layer.weight.grad), value(layer.bias.grad)) == ([[3, 3]], [3])
    assert value(scale.grad) == pytest.approx(value(layer(torch.ones(2)))[0])


def test_cuda_tensors_and_dotted_names(simulation, mesh):
    x = torch.full((2,), 3.0, device="cuda", requires_grad=True)
    remote("torch.square", differentiable=True)(x).sum().backward()
    assert (x.grad.device.type, value(x.grad)) == ("cuda", [6, 6])
    with mock_mesh(1, 1).activate():
        x = torch.ones(2, requires_grad=True)
        remote("torch.square", differentiable=True)(x).sum().backward()
        assert x.grad.shape == (2,)


@pytest.mark.filterwarnings("ignore::FutureWarning")  # the older name works on every torch
def test_gradients_flow_back_through_a_collective(mesh):
    @remote(propagate=like_first, differentiable=True)
    def total(x, group):
        return collectives.all_reduce(x, group=group)

    x = torch.ones((), requires_grad=True)
    (total(x, mesh.process_group("gpus")) * ranks(mesh)).backward()
    assert values(x.grad) == [1, 1, 5, 5]


def test_it_works_under_checkpoint_and_grad_generator(mesh):
    x = ranks(mesh).requires_grad_()
    checkpoint(lambda x: cubed(x) * x, x, use_reentrant=False).backward()
    assert values(x.grad) == [0, 4, 32, 108]
    assert values(next(monarch.grad_generator(cubed(x), [x]))) == [0, 3, 12, 27]


def test_what_eager_refuses_is_refused(mesh):
    def gradient(y, x, **options):
        return value(torch.autograd.grad(y, x, **options)[0])

    x = torch.tensor(2.0, requires_grad=True)
    y = cubed(x)
    assert gradient(y, x, retain_graph=True) == gradient(y, x) == 12
    with pytest.raises(monarch.RemoteException, match="a second time"):
        gradient(y, x)
    y = cubed(x)
    with torch.no_grad():
        x += 1
    with pytest.raises(monarch.RemoteException, match="modified by an inplace"):
        gradient(y, x)
    with pytest.raises(NotImplementedError, match="second derivative"):
        gradient(cubed(x), x, create_graph=True)


def test_bad_options():
    with pytest.raises(TypeError, match="differentiable"):
        remote(differentiable="yes")
    with pytest.raises(ValueError, match="no result"):
        remote(len, propagate="inspect", differentiable=True)
