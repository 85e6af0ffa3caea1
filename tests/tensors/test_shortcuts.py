"""Each way around torch must do what the way through it does."""

import contextlib
import operator
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import monarch
from monarch.actor import proc_mesh
from monarch.tensor_engine._sending.client import RankClient

from .support import fail_on, failure_of, local, ranks, refused, value

WRITES = {
    "+=": operator.iadd,
    "-=": operator.isub,
    "*=": operator.imul,
    "/=": operator.itruediv,
    "add_": lambda x, y: x.add_(y),
    "sub_": lambda x, y: x.sub_(y),
    "mul_": lambda x, y: x.mul_(y),
    "div_": lambda x, y: x.div_(y),
    "add_ alpha": lambda x, y: x.add_(y, alpha=-0.5),
    "sub_ alpha": lambda x, y: x.sub_(y, alpha=3),
    "add_ by name": lambda x, y: x.add_(other=y),
    "div_ floor": lambda x, y: x.div_(y, rounding_mode="floor"),
}
each_write = pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)


class Functions(TorchFunctionMode):
    def __init__(self):
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append(function)
        return function(*args, **kwargs or {})


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append(op)
        return op(*args, **kwargs or {})


@each_write
def test_a_write_gives_what_torch_gives(mesh, write):
    def run():
        base = torch.arange(12.0)
        view = base[2:]
        for other in (2, 0.25, torch.full((10,), 4.0), torch.tensor(2)):
            assert write(view, other) is view
        return base

    remote = run()
    with local():
        expected = run()
        assert value(remote) == expected.tolist()
    assert remote._version == expected._version


@each_write
def test_autograd_notices_a_write_to_what_it_saved(mesh, write):
    weight = torch.ones(9, requires_grad=True)
    loss = (weight * weight).sum()
    with torch.no_grad():
        write(weight, 2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_write_that_needs_a_gradient_gets_one(mesh):
    weight, total = torch.ones(9, requires_grad=True), torch.zeros(9)
    total.add_(weight, alpha=2).mul_(3).sum().backward()
    assert value(weight.grad) == [6] * 9
    with refused(RuntimeError, "leaf Variable"):
        weight.add_(1)
    with torch.no_grad():
        assert not (weight + 1).requires_grad


def test_forward_mode_sees_a_write(mesh):
    with forward_ad.dual_level():
        dual, other = (forward_ad.make_dual(torch.ones(9), torch.ones(9)) for _ in range(2))
        dual.add_(other, alpha=2)
        assert value(forward_ad.unpack_dual(dual).tangent) == [3] * 9


def test_an_inference_tensor_is_written_only_in_inference_mode(mesh):
    ordinary = torch.ones(9)
    with torch.inference_mode():
        x = torch.ones(9).add_(1)
        ordinary.add_(x)
    assert (value(ordinary), ordinary._version) == ([3] * 9, 1)
    with pytest.raises(RuntimeError, match="inference tensor"):
        x.add_(1)


def test_bad_arguments_raise_at_the_call(mesh):
    x = torch.ones(9)
    x.add_(1, alpha=1) + 1  # so that plans for other numbers are known
    for call, error in [
        (lambda: x + 2**70, (OverflowError, RuntimeError)),
        (lambda: x.add_(2**70), (OverflowError, RuntimeError)),
        (lambda: x.add_(1, alpha=2**70), (OverflowError, RuntimeError)),
        (lambda: x.add_(1, beta=1), TypeError),
        (lambda: x.mul_(1, alpha=1), TypeError),
        (lambda: x.add_("1"), TypeError),
        (lambda: x.add_(), TypeError),
    ]:
        with refused(error):
            call()
    assert x._version == 1


@each_write
def test_a_write_is_checked(mesh, write):
    x = torch.ones(9)
    with local():
        ordinary = torch.ones(9)
    with refused(TypeError, "LOCAL_TENSOR"):
        write(x, ordinary)
    with monarch.Stream("side").borrow(x)[1], refused(TypeError, "MUTATING_BORROW"):
        write(x, 2)
    assert x._version == 0


def test_a_failure_spreads_through_a_write(mesh):
    x = torch.ones(9)
    view = x[1:]
    x += fail_on(ranks(mesh), 2)
    assert failure_of(view).rank == 2


def test_attributes_are_read_set_and_deleted(mesh):
    x = torch.ones(2, 9, requires_grad=True)
    assert (x.shape, x.dtype, x.ndim, x.is_sparse, x.grad) == ((2, 9), torch.float, 2, False, None)
    x.grad = gradient = torch.ones(2, 9)
    assert x.grad is gradient
    del x.grad
    assert x.grad is None
    with pytest.raises(RuntimeError, match="size"):
        x.grad = torch.ones(3)
    with pytest.raises(AttributeError):
        x.ndim = 3


@pytest.mark.parametrize("place", [contextlib.nullcontext, local])
def test_another_function_mode_sees_everything(mesh, place):
    x = torch.ones(9)
    with place(), Functions() as functions:
        assert x.add_(1).shape == (9,)
    assert functions.seen == [torch.Tensor.add_, torch.Tensor.shape.__get__]


def test_another_dispatch_mode_sees_everything(mesh):
    x = torch.ones(9)
    with Ops() as ops, torch.profiler.record_function("mark"):
        x.add_(1)
    assert [str(op).split(".")[1] for op in ops.seen] == [
        "_record_function_enter_new",
        "add_",
        "_record_function_exit",
    ]


def test_a_busy_script_sends_fewer_batches_and_an_idle_one_waits_no_longer(simulation):
    def batches(gap_s, ops):
        with mock.patch.object(
            RankClient, "_send", autospec=True, side_effect=RankClient._send
        ) as send:
            for _ in range(ops):
                x.add_(1)
                simulation.sleep(gap_s)
        return send.call_count

    with proc_mesh(gpus=1).activate():
        x = torch.zeros(9)
        monarch.inspect(x)
        simulation.sleep(1)
        assert 4 <= batches(0.0003, 70) <= 6
        simulation.sleep(1)
        assert batches(0.0011, 1) == 1
        simulation.sleep(1)
        assert batches(0.006, 5) == 5
