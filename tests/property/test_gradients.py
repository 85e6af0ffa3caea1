"""On random graphs, a gradient generator agrees with torch, and does no work early or twice."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd.graph import get_gradient_edge
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from monarch.gradient import grad_function, grad_generator, gradient_execution_order


class SumAndProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scale, a, constant, b):
        ctx.scale = scale
        ctx.save_for_backward(a, b)
        return a + b + constant, scale * a * b

    @staticmethod
    def backward(ctx, of_sum, of_product):
        a, b = ctx.saved_tensors
        return None, of_sum + ctx.scale * of_product * b, None, of_sum + ctx.scale * of_product * a


@grad_function
def sine_times(a, b):
    sine = a.sin()
    return sine * b, lambda grad: (grad * a.cos() * b, grad * sine)


def square(tensor):
    return tensor.expand(2, 2).double()


def write_to_a_view(a, b):
    result = square(a).clone()
    result[0].mul_(square(b)[1])
    return [result]


OPS = {
    "add": lambda a, b: [a + b],
    "mul": lambda a, b: [a * b],
    "matmul": lambda a, b: [square(a) @ square(b)],
    "tanh": lambda a, b: [a.tanh()],
    "sum": lambda a, b: [a.sum()],
    "detach": lambda a, b: [a.detach() * b],
    "unbind": lambda a, b: square(a).unbind(),
    "stack": lambda a, b: [torch.stack([square(a)[0], square(b)[1]])],
    "complex": lambda a, b: [(a * (b + 1j)).exp().imag],
    "layer_norm": lambda a, b: [torch.layer_norm(square(a), [2], *square(b), eps=0.5)],
    "view": write_to_a_view,
    "custom": lambda a, b: SumAndProduct.apply(0.5, a, torch.ones(()), b),
    "grad_function": lambda a, b: [sine_times(a, b)],
    "checkpoint": lambda a, b: [checkpoint(lambda: (a * b).sin() * a, use_reentrant=False)],
}
LEAVES = [((2, 2), torch.float64), ((2,), torch.float32), ((2, 1), torch.float64), ((), None)]

picks = st.integers(0, 40)


def run(program):
    source = torch.Generator().manual_seed(0)
    values = [
        torch.rand(shape, dtype=dtype, generator=source, requires_grad=True)
        for shape, dtype in LEAVES
    ]
    for op, a, b in program:
        values += OPS[op](values[-1 - a % len(values)], values[b % len(values)])
    return values


@given(
    program=st.lists(st.tuples(st.sampled_from(list(OPS)), picks, picks), min_size=3, max_size=10),
    roots=st.lists(st.tuples(picks, st.booleans(), st.booleans()), max_size=2),
    targets=st.lists(st.tuples(picks, st.booleans()), min_size=2, max_size=6),
)
def test_gradients_equal_torchs(program, roots, targets):
    values = run(program)

    def pick(index, as_edge):
        value = values[index % len(values)]
        return get_gradient_edge(value) if as_edge else value

    roots = [(-1, False, False), *roots]
    outputs = [pick(index, as_edge) for index, as_edge, _ in roots]
    inputs = [pick(*target) for target in targets]
    seeds = [torch.full_like(pick(at, False), 0.5 if own else 1) for at, _, own in roots]
    expected = torch.autograd.grad(outputs, inputs, seeds, retain_graph=True, allow_unused=True)

    given_seeds = [seed if own else None for seed, (*_, own) in zip(seeds, roots, strict=True)]
    actual = list(grad_generator(outputs, inputs, given_seeds))

    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    assert not any(grad.requires_grad for grad in actual if grad is not None)
    assert all(leaf.grad is None for leaf in values[: len(LEAVES)])
    assert sorted(gradient_execution_order(outputs, inputs)) == list(range(len(inputs)))


class Matmuls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.ops.aten.mm.default
        return func(*args, **(kwargs or {}))


@given(
    pairs=st.lists(st.tuples(picks, picks), min_size=1, max_size=8),
    targets=st.lists(picks, min_size=1, max_size=6),
)
def test_after_each_step_the_work_is_what_torch_needs_for_the_targets_so_far(pairs, targets):
    values = [torch.eye(2, requires_grad=True) for _ in range(3)]
    for a, b in pairs:
        values.append(values[-1 - a % len(values)] @ values[b % len(values)])
    inputs = [values[index % len(values)] for index in targets]
    expected = []
    for count in range(1, len(inputs) + 1):
        with Matmuls() as needed:
            torch.autograd.grad(
                values[-1], inputs[:count], torch.ones(2, 2), retain_graph=True, allow_unused=True
            )
        expected.append(needed.count)

    with Matmuls() as issued:
        gradients = grad_generator(values[-1], inputs)
        assert issued.count == 0
        assert [issued.count for _ in gradients] == expected
