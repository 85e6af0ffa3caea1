import functools

import pytest
import torch

import monarch
from monarch.actor import proc_mesh

from .models import MODELS, OPTIMIZERS, check_training
from .support import value


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("model", MODELS)
def test_losses_match_eager(mesh, model, optimizer):
    with mesh.slice(hosts=0, gpus=1).activate():
        check_training(MODELS[model], OPTIMIZERS[optimizer], "cpu")


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("model", MODELS)
def test_losses_match_eager_on_simulated_cuda(simulation, model, optimizer):
    with proc_mesh(gpus=1).activate():
        check_training(MODELS[model], OPTIMIZERS[optimizer], "cuda")


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adam", {"foreach": True, "amsgrad": True}),
        ("AdamW", {"fused": True}),
        ("RMSprop", {}),
        ("Adagrad", {}),
        ("NAdam", {}),
    ],
)
def test_other_optimizers(simulation, name, options, device):
    optimizer = functools.partial(getattr(torch.optim, name), lr=0.01, eps=1e-4, **options)
    with proc_mesh(gpus=1).activate():
        check_training(MODELS["mlp"], optimizer, device)


def test_a_state_dict_goes_out_and_back(mesh):
    model, twin = MODELS["conv"](), MODELS["conv"]()
    x = torch.randn(3, 2, 4, 4)
    model(x)
    state = monarch.inspect(model.state_dict())
    twin.load_state_dict({name: torch.tensor(it.numpy()) for name, it in state.items()})
    assert value(twin.eval()(x)) == value(model.eval()(x))
    assert value(twin[1].num_batches_tracked) == 1


def test_adam_in_a_compiled_function_is_refused_rather_than_wrong(mesh):
    weight = torch.ones(9, requires_grad=True)
    weight.grad = torch.ones(9)
    optimizer = torch.optim.Adam([weight])
    optimizer.step()
    with pytest.raises(RuntimeError, match="compile"):
        monarch.compile(optimizer.step)()
