import copy
import io
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import monarch

from .op_samples import FACTORIES, OPS, check_against_eager
from .support import assert_close, local, ranks, refused, value, values


def test_ops_and_their_gradients_match_eager(mesh):
    check_against_eager(OPS, "cpu")


def test_factories_match_eager(mesh):
    for make in FACTORIES:
        made = make("cpu")
        assert isinstance(made, monarch.Tensor)
        with local():
            assert_close(monarch.inspect(made), make("cpu"))


def test_metadata_and_repr_are_local(mesh):
    x = torch.ones(2, 3, dtype=torch.float16).t()[1:]
    assert isinstance(x, torch.Tensor)
    assert (x.mesh, x.stream.name, x.dropped) == (mesh, "main", False)
    assert (x.shape, x.stride(), x.storage_offset()) == ((2, 2), (1, 3), 1)
    assert (x.dtype, x.device, len(x)) == (torch.float16, torch.device("cpu"), 2)
    with monarch.coalescing():  # where a fetch would raise
        assert "[2, 2]" in repr(x)
        assert str(x) == f"{x}" == repr(x)


def test_shape_errors_raise_at_the_call(mesh):
    a, b = torch.ones(2, 3), torch.ones(4, 5)
    for bad in (lambda: a @ b, lambda: a + b, lambda: a.view(7), lambda: torch.cat([a, b])):
        with refused(RuntimeError):
            bad()
    with refused(IndexError):
        a[2]


def test_an_in_place_op_that_cannot_fit_raises_at_the_call(mesh):
    small, large, whole = torch.ones(3), torch.ones(2, 3), torch.ones(3, dtype=torch.int64)
    with refused(RuntimeError):
        small.add_(large)
    with refused(RuntimeError):
        small.copy_(large)
    with refused(RuntimeError):
        whole.add_(small)
    assert small.shape == (3,)


def test_a_view_past_the_end_of_its_storage_fails(mesh):
    with pytest.raises((RuntimeError, monarch.RemoteException), match="out of bounds"):
        monarch.inspect(torch.ones(3).as_strided((9,), (1,)))


def test_reading_data_points_to_inspect(mesh):
    x = torch.rand(20)
    one, mask = x[0], x > 0.5
    reads = [one.item, x.tolist, x.numpy, x.nonzero, x.unique, lambda: bool(one)]
    reads += [lambda: float(one), lambda: x[mask], lambda: torch.equal(x, x)]
    reads += [lambda: x.masked_select(mask), lambda: np.asarray(x), lambda: torch.from_dlpack(x)]
    for read in reads:
        with refused(RuntimeError, "inspect"):
            read()


def test_tiny_constants_can_be_read(mesh):
    step = torch.tensor(0.0)
    step += 1
    torch._foreach_add_([step], 1)
    assert (step.item(), (step * 3).item(), bool(step > 1), value(step)) == (2, 6, True, 2)
    pair = torch.zeros(2)
    pair[1] = 5
    assert pair.tolist() == value(pair) == [0, 5]


def test_a_constant_is_forgotten_once_ranks_may_differ(mesh):
    def by_remote(x):
        monarch.remote(lambda t: t.add_(1), propagate=lambda t: t.add_(1))(x)

    def by_borrow(x):
        stream = monarch.Stream("other")
        lent, borrow = stream.borrow(x, mutable=True)
        with borrow, stream.activate():
            lent.add_(1)

    writes = [lambda x: x.add_(ranks(mesh)), lambda x: x.view(-1).normal_(), by_remote, by_borrow]
    writes += [lambda x: x.reduce_("gpus"), monarch.remote(lambda t: t.add_(1)).broadcast]
    for write in writes:
        x = torch.ones(())
        alias = x.view(1)
        write(x)
        for it in (x, alias):
            with pytest.raises(RuntimeError, match="inspect"):
                it.item()


def test_a_local_tensor_may_be_read(mesh):
    fetched = monarch.inspect(torch.ones(()) + 1)
    assert (fetched.item(), float(fetched), f"{fetched:.1f}") == (2, 2, "2.0")
    assert repr(fetched) == "tensor(2.)"


def test_writes_reach_every_alias(mesh):
    x = torch.zeros(2, 3) + ranks(mesh)
    row, column, same = x[0], x.t()[2], x.detach()
    row.add_(10)
    column.mul_(2)
    assert value(same, hosts=0, gpus=1) == [[11, 11, 22], [1, 1, 2]]


def test_reshaping_in_place_leaves_aliases_alone(mesh):
    x = torch.arange(6.0).view(2, 3).clone()
    alias = x.detach()
    x.t_().unsqueeze_(0)
    assert (x.shape, alias.shape) == ((1, 3, 2), (2, 3))
    assert value(x) == [[[0, 3], [1, 4], [2, 5]]]
    assert value(alias) == [[0, 1, 2], [3, 4, 5]]


def test_out_may_be_resized(mesh):
    out = torch.empty(0)
    assert torch.add(torch.ones(10), 2, out=out) is out
    assert (out.shape, value(out)) == ((10,), [3] * 10)


def test_data_is_taken_as_of_the_call(mesh):
    array = np.arange(12.0)
    x = torch.tensor(array)
    array[:] = -1
    assert value(x) == list(range(12))


@pytest.mark.filterwarnings("error")
def test_an_ordinary_tensor_can_be_copied_to_the_mesh(mesh):
    with local():
        ordinary = torch.arange(12).view(3, 4).t()
    assert values(torch.tensor(ordinary)) == [ordinary.tolist()] * 4
    scalar = ranks(mesh)
    with refused(RuntimeError, "torch.stack"):
        torch.tensor([scalar, scalar])


def test_the_controllers_default_dtype_applies(mesh):
    torch.set_default_dtype(torch.float64)
    try:
        third = torch.ones(9, dtype=torch.int64) / 3
        tenth = torch.full((9,), 0.1)
    finally:
        torch.set_default_dtype(torch.float32)
    assert (third.dtype, tenth.dtype) == (torch.float64, torch.float64)
    assert (value(tenth), value(third)) == ([0.1] * 9, [1 / 3] * 9)


def test_random_ops_draw_afresh(mesh):
    assert value(torch.rand(4)) != value(torch.rand(4))


def test_a_deep_copy_of_a_module_is_independent(mesh):
    model = torch.nn.Linear(2, 2)
    twin, before = copy.deepcopy(model), value(model.weight)
    with torch.no_grad():
        twin.weight.zero_()
    assert isinstance(twin.weight, torch.nn.Parameter)
    assert (value(model.weight), value(twin.weight)) == (before, [[0, 0], [0, 0]])


def test_saving_a_tensor_points_to_fetching(mesh):
    for save in (pickle.dumps, lambda x: torch.save(x, io.BytesIO())):
        with pytest.raises(Exception, match="fetch_shard"):
            save(torch.ones(2))


def test_workers_hold_no_graph(mesh):
    y = torch.ones(2, requires_grad=True) * 2
    graph = monarch.call_on_shard_and_fetch(lambda t: (t.grad_fn, t.requires_grad), y)
    assert y.grad_fn is not None
    assert graph.result() == (None, False)


def test_hooks_custom_functions_and_second_derivatives(mesh):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, grad):
            return grad * 3 * ctx.saved_tensors[0] ** 2

    x = ranks(mesh).requires_grad_()
    (slope,) = torch.autograd.grad(Cube.apply(x), x, create_graph=True)
    x.register_hook(lambda grad: grad.reduce("gpus"))
    slope.backward()
    assert (values(slope), values(x.grad)) == ([0, 3, 12, 27], [6, 6, 30, 30])


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(mesh, reentrant):
    x = ranks(mesh).requires_grad_()
    checkpoint(lambda x: x * x, x, use_reentrant=reentrant).backward()
    assert values(x.grad) == [0, 2, 4, 6]


def test_backward_needs_no_active_mesh(idle_mesh):
    with idle_mesh.activate():
        x = torch.ones(3, requires_grad=True)
    x[1:].sum().backward()
    assert value(x.grad) == [0, 1, 1]


def test_a_write_to_a_saved_tensor_is_caught(mesh):
    y = torch.ones(3, requires_grad=True).exp()
    with torch.no_grad():
        y.reduce_("gpus")
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


def test_inference_mode(mesh):
    layer = torch.nn.Linear(3, 2)
    expected = value(F.softmax(layer(torch.ones(4, 3)), -1).view(-1)[:2].contiguous())
    with torch.inference_mode():
        y = F.softmax(layer(torch.ones(4, 3)), -1).view(-1)[:2].contiguous()
        assert value(y) == expected
        assert y.reduce_("gpus", "max").shape == (2,)
        assert value(layer.weight.t().to(torch.float64).reshape(-1).sum() * 0) == 0


def test_cpu_autocast(mesh):
    with torch.autocast("cpu"):
        y = torch.ones(2, 2) @ torch.ones(2, 2)
    assert y.dtype == monarch.inspect(y).dtype == torch.bfloat16


def test_a_module_made_on_the_meta_device_moves_to_the_mesh(mesh):
    with torch.device("meta"):
        layer = torch.nn.LayerNorm(2)
    assert layer.weight.is_meta
    layer.to_empty(device="cpu").reset_parameters()
    assert value(layer.weight) == [1, 1]


def test_backward_crosses_meshes(mesh):
    first, second = mesh.slice(hosts=0), mesh.slice(hosts=1)

    class Send(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.to_mesh(second)

        @staticmethod
        def backward(ctx, grad):
            return grad.to_mesh(first)

    with first.activate():
        x = torch.ones(2, 1, requires_grad=True)
        row = x.unbind(0)[1]  # its backward makes zeros
    Send.apply(row).sum().backward()
    assert (x.grad.mesh, value(x.grad)) == (first, [[0], [1]])


def test_a_users_own_mode_sees_an_operator_that_has_a_short_way(mesh):
    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    seen, x = [], torch.arange(9)
    with Spy():
        slowly = (2 * x + x - 1) / 2
    assert len(seen) == 4
    quickly = (2 * x + x - 1) / 2
    assert (quickly.dtype, value(quickly)) == (slowly.dtype, value(slowly))
