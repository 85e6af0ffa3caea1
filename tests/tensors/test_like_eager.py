"""Corners where a Tensor must do as eager torch does, or say what to do instead."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pack_padded_sequence

import monarch

from .support import assert_close, failure_of, local, ranks, value, values


def like_eager(function):
    actual = monarch.inspect(function())
    with local():
        assert_close(actual, function())


@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}])
def test_an_optimizers_write_to_a_saved_tensor_is_caught(mesh, options):
    weight = torch.nn.Parameter(torch.ones(16))
    loss, weight.grad = (weight * weight).sum(), torch.ones(16)
    torch.optim.SGD([weight], lr=0.5, **options).step()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_out_is_written_by_composite_ops(mesh):
    def run():
        x, rank, product = torch.arange(18.0).view(2, 3, 3), torch.tensor(9), torch.empty(0)
        assert torch.linalg.matrix_rank(torch.eye(5), out=rank) is rank
        assert torch.matmul(x, x[0], out=product) is product
        with pytest.raises(RuntimeError):
            torch.matmul(x, x[0], out=rank.new_empty(0))
        return rank, product

    like_eager(run)


def test_a_resized_out_has_the_strides_that_the_script_sees(mesh):
    out = torch.empty(0)
    torch.cholesky_inverse(torch.arange(1.0, 10).view(3, 3).tril(), out=out)
    assert monarch.call_on_shard_and_fetch(torch.Tensor.stride, out).result() == out.stride()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_norms_statistics_have_the_form_that_is_fetched(mesh, dtype):
    x, ones = torch.ones(4, 4, dtype=dtype), torch.ones(4, dtype=dtype)
    results = [
        *torch.native_batch_norm(x, None, None, ones, ones, False, 0.1, 1e-5),
        *torch.native_layer_norm(x, (4,), None, None, 1e-5),
    ]
    for seen, fetched in zip(results, monarch.inspect(results), strict=True):
        assert (seen.shape, seen.dtype) == (fetched.shape, fetched.dtype)


def test_a_value_of_another_form_than_predicted_is_not_fetched(simulation, mesh):
    x = torch.ones(4, 4, device="cuda")  # but the kernel is the CPU's
    output, mean, _ = torch.native_batch_norm(x, None, None, x[0], x[1], False, 0.1, 1e-5)
    assert value(output) == [[0] * 4] * 4
    assert "float32[4] on cuda, but this device's kernel made float32[0]" in str(failure_of(mean))


def test_a_gradient_that_is_known_to_be_zero_is_an_ordinary_tensor(mesh):
    x = torch.randn(16, requires_grad=True)
    (gradient,) = torch.autograd.grad(x.sgn().sum(), x)
    assert (value(gradient), value(gradient.add_(1))) == ([0] * 16, [1] * 16)


def test_a_failed_factorization_fails_its_results(mesh):
    matrix = torch.eye(4) * (3 - ranks(mesh))  # singular on the last rank
    linalg, out = torch.linalg, torch.empty(4, 4)
    results = [linalg.cholesky(matrix), linalg.solve(matrix, torch.ones(4)) + 1]
    results += [linalg.inv(matrix, out=out), linalg.lu_factor(matrix).LU]
    for result in results:
        failure = failure_of(result)
        assert (failure.rank, isinstance(failure.exception, RuntimeError)) == (3, True)
    assert values(linalg.cholesky_ex(matrix).info) == [0, 0, 0, 1]
    assert linalg.inv(torch.eye(2)).tolist() == [[1, 0], [0, 1]]
    constant = linalg.inv(torch.zeros(2, 2))
    with pytest.raises(RuntimeError, match="inspect"):
        constant.tolist()
    assert "singular" in str(failure_of(constant))


def test_a_deep_copy_keeps_views_together(mesh):
    def run():
        x, z = torch.arange(24.0).view(4, 6), torch.arange(9.0) * 1j
        views = [x[1], x.t(), x.detach(), x.view(torch.int16)[2], x[:0], z.conj(), z, z.real]
        views[0].partner = views[1]
        copies = copy.deepcopy(views)
        assert copies[0].partner is copies[1]
        assert [it.stride() for it in copies[:4]] == [it.stride() for it in views[:4]]
        copies[1].add_(1)
        copies[6].add_(2 + 1j)
        return [it.resolve_conj() for it in (*views, *copies)]

    like_eager(run)


def test_a_deep_copy_has_the_gradients_that_eager_keeps(mesh):
    def run():
        layer, x = torch.nn.LayerNorm(3), torch.arange(3.0, requires_grad=True)
        layer(x)[0].backward()
        layer, x = copy.deepcopy((layer, x))
        assert (layer.weight.grad, x.requires_grad, x.is_leaf) == (None, True, True)
        return x.grad

    like_eager(run)
    assert copy.deepcopy(torch.tensor(3.0)).item() == 3


def test_addresses_tell_which_tensors_share_memory(mesh):
    x, y = torch.ones(4, 4), torch.ones(4, 4)
    assert y.data_ptr() != x.data_ptr() == x.t().data_ptr() == x[1].data_ptr() - 16
    assert [x.is_set_to(it) for it in (x.detach(), x.t(), y)] == [True, False, False]


def test_functions_that_read_an_argument(mesh):
    like_eager(lambda: torch.arange(12).tensor_split(torch.tensor([1, 5])))
    like_eager(lambda: torch.unravel_index(torch.arange(12), (3, 4)))
    with monarch.waiting_for_values():
        like_eager(lambda: torch.tensor([*torch.arange(12.0).double()[:2], 7]))
        with pytest.raises(RuntimeError, match="disagree"):
            torch.tensor([1 + ranks(mesh) / 1e6])


@pytest.mark.filterwarnings("ignore:.*(Sparse|nested|quantized)")
def test_each_refusal_names_what_to_do_instead(mesh):
    x, words = torch.ones(3, 2, 4), torch.ones(3, 2, dtype=torch.long)
    for attempt in [
        lambda: x.apply_(abs),
        lambda: x.map_(x, max),
        x.share_memory_,
        x.to_sparse,
        lambda: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8),
        lambda: torch.nested.nested_tensor([x[0], x[1, :1]]),
        lambda: F.embedding(words, x[0].requires_grad_(), sparse=True).sum().backward(),
        lambda: pack_padded_sequence(x, [3, 2]),
        lambda: F.ctc_loss(x, words[:2], (3, 3), (2, 2)),
        lambda: torch.nn.LazyLinear(2),
        lambda: torch.rand(3, generator=torch.Generator()),
    ]:
        with pytest.raises(RuntimeError, match=r"monarch\.remote|remote function"):
            attempt()


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
@pytest.mark.parametrize("is_active", [True, False])
def test_torch_compile_points_to_monarchs(simulation, idle_mesh, is_active):
    with idle_mesh.activate():
        x, layer = torch.ones(16), torch.nn.Linear(16, 2)
    for function in (lambda x: x.sin() + 1, lambda x: x * 2, layer):
        function(x)  # so that its predictions are known
        with (idle_mesh if is_active else monarch.no_mesh).activate():
            with pytest.raises(RuntimeError, match=r"Use monarch\.compile"):
                torch.compile(function, backend="eager")(x)
            assert value(x.sum()) == 16
        assert torch._C._len_torch_dispatch_stack() == torch._C._len_torch_function_stack() == 0


def test_moves_between_devices_in_inference_mode(simulation, mesh):
    weight = torch.ones(12, requires_grad=True)
    with torch.inference_mode():
        assert (weight.cuda().is_cuda, weight.cuda().requires_grad) == (True, False)
        x = torch.arange(12.0)
        there = [x.cuda(), x.to("cuda"), x.to("cuda", torch.float64), x.to(device="cuda")]
        there += [x.to(there[0]), x.type_as(there[0]), x.to(there[0].device).to("cuda")]
        back = [there[0].cpu(), there[0].to("cpu"), there[0].to(x), there[0].type_as(x)]
        x.zero_()
        assert [it.device.type for it in there + back] == ["cuda"] * 7 + ["cpu"] * 4
        assert [value(it + 1) for it in there + back] == [list(range(1, 13))] * 11
        assert (there[0].cuda() is there[0], x.cpu() is x) == (True, True)


def test_norms_write_their_statistics_in_inference_mode(mesh):
    mean, variance = torch.zeros(2), torch.ones(2)
    with torch.inference_mode():
        F.batch_norm(torch.ones(9, 2), mean, variance, training=True, momentum=0.5)
    with monarch.waiting_for_values():
        assert mean.tolist() == [0.5, 0.5]


def test_the_loss_of_one_row_is_a_scalar(mesh):
    target = torch.tensor([0, -1, 1])
    assert F.multilabel_margin_loss(torch.ones(3), target, reduction="none").shape == ()
