import gc
import weakref

import pytest
import torch
from tensors.support import assert_close, failure_of, local, value, values
from torch import nn

import monarch
from monarch import OpaqueRef, inspect, remote
from monarch.opaque_module import OpaqueModule
from monarch.opaque_object import OpaqueObject, opaque_method

from .models import WIDTH, Awkward, Counter, Layer

box = remote(lambda it: OpaqueRef([it.item()]), propagate=lambda _: OpaqueRef())
unbox = remote(lambda ref: torch.tensor(ref.value), propagate=lambda _: torch.empty(1).long())


def like_input(_, x):
    return x.clone()


def scalar(*_, **__):
    return torch.empty(())


def test_a_ref_holds_a_value_for_each_rank_that_only_workers_touch(mesh):
    ref = box(mesh.rank("gpus"))
    assert values(unbox(ref)) == [[0], [1]]
    remote(lambda tree: setattr(tree["in"][0], "value", [7]), propagate="inspect")({"in": [ref]})
    assert values(unbox(ref)) == [[7], [7]]
    for touch in (OpaqueRef, lambda: ref.value, lambda: setattr(ref, "value", 1)):
        with pytest.raises(RuntimeError, match="remote function"):
            touch()


def test_a_ref_follows_the_rules_of_a_tensor(mesh):
    ref = box(mesh.rank("gpus"))
    with monarch.Stream("side").activate(), pytest.raises(TypeError, match="WRONG_STREAM"):
        unbox(ref)
    with mesh.slice(gpus=0).activate(), pytest.raises(TypeError, match="WRONG_MESH"):
        remote(print, propagate="inspect")(torch.ones(1), ref)
    assert "2 elements" in str(failure_of(unbox(box(torch.ones(2)))))
    ref.drop()
    with pytest.raises(TypeError, match="DROPPED"):
        unbox(ref)


def test_an_object_is_built_on_each_rank_and_freed_with_its_last_ref(mesh):
    counter = OpaqueObject(Counter, start=10)
    total = counter.call_method("add", scalar, mesh.rank("gpus"), times=3)
    assert values(total) == [10, 13]
    wrapper = OpaqueObject(counter)
    assert wrapper.call_method_on_shard_and_fetch("read", shard={"gpus": 1}).result() == 13
    assert remote(lambda it: type(it).__name__).call(counter).get().item(gpus=0) == "OpaqueRef"
    watch = OpaqueObject(lambda ref: weakref.ref(ref.value), counter)
    is_gone = remote(lambda it: it.value() is None).call_on_shard_and_fetch
    del counter
    assert not is_gone(watch).result()
    del wrapper
    assert is_gone(watch).result()


def test_a_constructor_may_be_a_dotted_name(mesh):
    for make in (OpaqueObject, OpaqueObject.construct):
        words = make("collections.Counter", "aab")
        assert words.call_method_on_shard_and_fetch("most_common", 1).result() == [("a", 2)]


def test_the_body_of_an_opaque_method_is_its_propagator(mesh):
    class Handle(OpaqueObject):
        @opaque_method
        def add(self, tensor, times=1):
            self.seen = (tensor.shape, times)
            return torch.empty(())

    counter = Handle(Counter)
    assert value(counter.add(torch.ones(3), times=2)) == 6
    assert counter.seen == ((3,), 2)
    assert value(counter.add(torch.ones(1))) == 7


def test_bad_input_to_an_object_is_named(mesh):
    with pytest.raises(TypeError, match="function or its dotted name"):
        OpaqueObject(3)
    counter = OpaqueObject(Counter)
    with pytest.raises(TypeError, match="no other arguments"):
        OpaqueObject(counter, 1)
    assert "no attribute 'nope'" in str(failure_of(counter.call_method("nope", scalar)))
    unbuilt = OpaqueObject(Counter, colour=1)
    assert "colour" in str(failure_of(unbuilt.call_method("add", scalar, torch.ones(1))))
    assert value(counter.call_method("add", scalar, torch.ones(1))) == 1


def train(model, call, x):
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        loss = call(call(x * 2).sin()).square().sum()
        loss.backward()
        optimizer.step()
    return loss.detach(), x.grad, [it.detach() for it in model.parameters()]


def check_training(device):
    with local():
        reference = Layer()
        expected = train(reference, reference, torch.ones(2, WIDTH, requires_grad=True))
    module = OpaqueModule(Layer, device=device)
    x = torch.ones(2, WIDTH, requires_grad=True, device=device)
    assert_close(inspect(train(module, lambda it: module(it, propagator=like_input), x)), expected)
    return module, expected[2]


def test_a_module_trains_as_a_local_one_does(mesh):
    module, trained = check_training("cpu")
    assert not isinstance(module, nn.Module)
    assert module.parameters() is module.parameters()
    assert_close(inspect(module.call_method("get_parameter", None, "linear.bias")), trained[1])


def test_a_module_trains_on_simulated_gpus(simulation, mesh):
    check_training("cuda")


def test_frozen_and_unused_parameters_and_awkward_outputs(mesh):
    def run(call):
        x, shift = (torch.full((WIDTH,), it, requires_grad=True) for it in (2.0, 3.0))
        out = call(x, extras={"shift": shift, "scale": 5})
        assert not out["best"].requires_grad
        (out["y"] + out["again"].square() + out["cut"] + out["x"] * 7).sum().backward()
        return out["best"], x.grad, shift.grad

    with local():
        reference = Awkward()
        expected = run(reference)

    def propagate(_, x, extras):
        return {"x": x, "y": x, "again": x, "best": x.argmax(-1), "cut": x}

    module = OpaqueModule(Awkward)
    assert_close(inspect(run(lambda x, **it: module(x, propagate=propagate, **it))), expected)
    used, frozen, unused = module.parameters()
    assert_close(inspect(used.grad), reference.used.grad)
    assert (frozen.requires_grad, frozen.grad, value(unused.grad)) == (False, None, [0] * WIDTH)

    frozen.requires_grad_()
    run(lambda x, **it: module(x, propagate=propagate, **it))
    with local():
        reference.frozen.requires_grad_()
        run(reference)
    assert_close(inspect(frozen.grad), reference.frozen.grad)


@pytest.mark.parametrize("grad", [True, False])
def test_a_module_leaves_its_input_alone(mesh, grad):
    x = torch.tensor([-1.0, 2.0], requires_grad=grad)
    y = OpaqueModule(nn.ReLU, inplace=True)(x, propagator=like_input)
    assert (value(x), value(y)) == ([-1, 2], [0, 2])
    same = OpaqueModule(nn.Identity)(x, propagator=like_input)
    same.mul_(2)
    assert (value(x), value(same)) == ([-1, 2], [-2, 4])


def test_only_a_call_with_grad_on_is_differentiable(mesh):
    module, x = OpaqueModule(Layer), torch.ones(WIDTH, requires_grad=True)
    with pytest.warns(UserWarning, match="no gradient will flow"):
        assert not module.call_method("forward", like_input, x).requires_grad
    with torch.no_grad():
        assert not module(x, propagator=like_input).requires_grad
    y = module(x, propagator=like_input).sum()
    (expected,) = torch.autograd.grad(y, x, retain_graph=True)
    assert value(next(monarch.grad_generator(y, [x]))) == value(expected)


def test_a_worker_keeps_its_graph_until_the_controllers_dies(mesh):
    class Watched(nn.Module):
        def forward(self, x):
            factor = torch.full_like(x, 3)
            self.saved = weakref.ref(factor)
            return x * factor

        def holds(self):
            return torch.tensor(float(self.saved() is not None))

    module = OpaqueModule(Watched)
    x = torch.ones(2, requires_grad=True)
    gc.disable()
    try:
        y = module(x, propagator=like_input).sum()
        for _ in range(2):
            y.backward(retain_graph=True)
        assert (value(x.grad), value(module.call_method("holds", scalar))) == ([6, 6], 1)
        del y
        assert value(module.call_method("holds", scalar)) == 0
    finally:
        gc.enable()


def test_a_missing_or_wrong_propagator_is_named_and_the_module_survives(mesh):
    module, x = OpaqueModule(Layer, checked=True), torch.ones(WIDTH)
    with pytest.raises(TypeError, match="propagator="):
        module(x)
    message = str(failure_of(module(x, propagator=lambda _, x: x[:3])))
    assert "[3]" in message and "[4]" in message
    module(x * 1000, propagator=like_input).sum().backward()
    assert "planted" in str(failure_of(module.parameters()[0].grad))
    assert len(value(module(x, propagator=like_input))) == WIDTH


def test_parameters_are_on_the_stream_of_their_module(mesh):
    side = monarch.Stream("side")
    with side.activate():
        module = OpaqueModule(Layer)
    assert {it.stream for it in module.parameters()} == {side}
