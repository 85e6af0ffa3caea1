"""`scaled_dot_product_attention` on cuda Tensors, which reaches the ranks whole."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import monarch
from monarch.actor import proc_mesh

from .support import assert_close, local, refused

attend = F.scaled_dot_product_attention
CASES = {
    "plain": lambda q, k, v, m: attend(q, k, v),
    "causal and scaled": lambda q, k, v, m: attend(q, k, v, is_causal=True, scale=0.3),
    "one tensor": lambda q, k, v, m: attend(q, q, q),
    "boolean mask": lambda q, k, v, m: attend(q, k, v, m > -1),
    "learnt mask": lambda q, k, v, m: attend(q, k, v, m),
    "frozen query": lambda q, k, v, m: attend(q.detach(), k, v),
    "grouped": lambda q, k, v, m: attend(q, k[:, :2], v[:, :2], enable_gqa=True),
    "broadcast": lambda q, k, v, m: attend(q, k[:1], v[:1].expand_as(v)),
    "narrow values": lambda q, k, v, m: attend(q, k, v[..., :3]),
    "heads inside": lambda q, k, v, m: attend(*(it.transpose(1, 2) for it in (q, k, v))),
    "strided": lambda q, k, v, m: attend(q[..., ::2], k[..., ::2], v),
    "doubles": lambda q, k, v, m: attend(q.double(), k.double(), v.double()),
    "three dimensions": lambda q, k, v, m: attend(q[0], k[0], v[0]),
    "no queries": lambda q, k, v, m: attend(q[:, :, :0], k, v),
}


@pytest.fixture
def one(simulation):
    with proc_mesh(gpus=1).activate() as mesh:
        yield mesh
    mesh.exit()


def on_both(mesh, function):
    with local():
        inputs = [*torch.randn(3, 2, 4, 5, 8).clone(), torch.randn(5, 5)]
        inputs = [it.clone().requires_grad_() for it in inputs]
        expected = function(*inputs)
    return monarch.inspect(function(*mesh.replicate(inputs, "cuda"))), expected


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_match_eager(one, case):
    def run(*inputs):
        result = CASES[case](*inputs)
        return result, torch.autograd.grad(result.sin().sum(), inputs, materialize_grads=True)

    assert_close(*on_both(one, run))


def test_it_has_a_second_derivative_and_runs_with_no_gradient(one):
    def run(q, k, v, m):
        (slope,) = torch.autograd.grad(attend(q, q, v, m).square().sum(), q, create_graph=True)
        with torch.no_grad():
            plain = attend(q, k, v)
        with torch.inference_mode():
            inferred = attend(q, k, v)
        return torch.autograd.grad(slope.square().sum(), [q, v, m]), plain, inferred

    assert_close(*on_both(one, run), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_the_gradient_has_the_forwards_dropout(one, reentrant):
    def run(v):
        return attend(q, q, F.dropout(v), dropout_p=0.5)

    q = torch.randn(1, 2, 8, 4, device="cuda")
    v = torch.randn_like(q, requires_grad=True)
    y = run(v) if reentrant is None else checkpoint(run, v, use_reentrant=reentrant)
    with torch.random.fork_rng():
        next_draw = torch.rand_like(q)
    y.sum().backward()
    assert_close(*monarch.inspect([(v * v.grad).sum(), y.sum()]))  # y is linear in v
    assert_close(*monarch.inspect([torch.rand_like(q), next_draw]))


def test_bad_arguments_raise_at_the_call(one):
    q = torch.ones(1, 2, 4, 8, device="cuda", requires_grad=True)
    narrow, half, mask = q[..., :3], q.half(), torch.ones(4, 4)
    for arguments in ((q, narrow, q), (q, half, q), (q, q, q, mask)):
        with refused(RuntimeError):
            attend(*arguments)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(attend(q, q, q, dropout_p=0.5).sum(), q, create_graph=True)
    with sdpa_kernel(SDPBackend.MATH):
        torch.autograd.grad(attend(q, q, q, dropout_p=0.5).sum(), q, create_graph=True)


def test_its_operations_are_counted(one):
    q = torch.ones(1, 2, 16, 8, device="cuda", requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        attend(q, q, q).sum().backward()
    products = 2 + 2 + 5  # the forward, the forward again, and the backward
    assert counter.get_total_flops() == products * 2 * (2 * 16 * 16 * 8)


def by_function(x):
    return attend(*[x.view(1, -1, 8, 16).transpose(1, 2)] * 3, is_causal=True)


def by_module(x):
    with torch.autocast("cuda", torch.bfloat16):
        return torch.nn.MultiheadAttention(128, 8, 0.1, device="cuda")(x, x, x, None, False)[0]


@pytest.mark.parametrize("run", [by_function, by_module])
def test_memory_is_not_quadratic(run):
    def peak(length):
        estimator = monarch.Simulator(1, 1, simulate_mode="simulate_with_report_only")
        with estimator, estimator.mesh.activate():
            run(torch.empty(length, 128, device="cuda", requires_grad=True)).sum().backward()
            return estimator.step()[1]

    assert peak(16000) < 2.1 * peak(8000)
