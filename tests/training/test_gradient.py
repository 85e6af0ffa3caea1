"""Gradient generators and `grad_function`."""

import contextlib
import gc
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import pytest
import torch
from torch.autograd.graph import GradientEdge
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import monarch
from monarch.actor import proc_mesh
from monarch.gradient import (
    GradGenerator,
    GradientGenerator,
    grad_function,
    grad_generator,
    gradient_execution_order,
)
from monarch.sim import Simulation


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


def ops_of_each_step(gradients):
    steps = []
    with Ops() as ops:
        for _ in gradients:
            steps.append(ops.names)
            ops.names = []
    return steps


def leaves(count, shape=(3, 3)):
    source = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=source, requires_grad=True) for _ in range(count)]


def memory_of(tensor):
    return StorageWeakRef(tensor.untyped_storage())


def torchs(root, targets):
    return torch.autograd.grad(root, targets, torch.ones_like(root), retain_graph=True)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@grad_function
def product(a, b):
    return a * b, lambda grad: (grad * b, grad * a)


def returning(*results):
    class Returning(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: results)

    return Returning.apply


def test_construction_only_makes_the_root_gradient():
    x, w = leaves(2)
    root = x @ w
    with Ops() as ops:
        grad_generator(root, [x, w])
    assert ops.names == ["ones_like"]


@pytest.mark.parametrize(
    ("order", "matmuls"), [([0, 3, 2, 1], [3, 1, 1, 1]), ([3, 2, 1, 0], [1, 2, 2, 1])]
)
def test_each_step_issues_only_its_own_matmuls(order, matmuls):
    x, w1, w2, w3 = tensors = leaves(4)
    gradients = grad_generator(x @ w1 @ w2 @ w3, [tensors[index] for index in order])
    assert [step.count("mm") for step in ops_of_each_step(gradients)] == matmuls


def test_the_latest_node_runs_first():
    (x,) = leaves(1)
    first, second, third = x.tanh(), x.sigmoid(), x.relu()
    (step,) = ops_of_each_step(grad_generator([second, third, first], x))
    backwards = [name for name in step if name.endswith("_backward")]
    assert backwards == ["threshold_backward", "sigmoid_backward", "tanh_backward"]


def test_a_graph_may_be_built_on_several_threads():
    (x,) = leaves(1)
    hidden = x.sin().sin().sin()
    with ThreadPoolExecutor(1) as pool:
        root = pool.submit(torch.cos, hidden).result() + hidden
    expected = torchs(root, [x])
    assert_close(list(grad_generator(root, x)), expected)


def test_a_graph_may_be_deeper_than_the_stack():
    root = x = torch.ones((), requires_grad=True)
    for _ in range(3000):
        root = root + x
    assert next(grad_generator(root, x)) == 3001


def test_a_transformer_layer_matches_torch():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    root, parameters = layer(torch.randn(2, 3, 8)).sin(), list(layer.parameters())
    ordered = [parameters[index] for index in gradient_execution_order(root, parameters)]
    expected = torchs(root, ordered)
    assert_close(list(grad_generator(root, ordered)), expected)


def test_sparse_and_dense_gradients_add_up():
    (table,) = leaves(1)
    root = table.sum() + torch.embedding(table, torch.tensor([1]), sparse=True).sum()
    assert next(grad_generator(root, table))[:, 0].tolist() == [1, 2, 1]


def test_repeated_unreachable_and_root_targets():
    x, unused = leaves(2, ())
    root = x * 3
    assert list(grad_generator(root, [x, root, unused, x, root])) == [3, 1, None, 3, 1]
    assert list(grad_generator(x, x, torch.tensor(5.0))) == [5]
    assert list(grad_generator()) == []


@pytest.mark.parametrize("multiply", [torch.mul, product])
def test_saved_tensors_are_freed_as_soon_as_they_have_been_used(multiply, no_collector):
    x, w1, w2 = leaves(3)
    hidden = multiply(x, w1)
    saved, root = memory_of(hidden), multiply(hidden, w2)
    del hidden
    freed = [saved.expired() for _ in grad_generator(root, [x, w2, w1])]
    assert freed == [multiply is product, True, True]
    with pytest.raises(RuntimeError, match="second time"):
        root.sum().backward()


def test_gradients_are_freed_after_their_last_reader(no_collector):
    x, w1, w2 = leaves(3)
    hidden = x @ w1
    gradients = grad_generator(hidden @ w2, [hidden, x, w1, w2])
    of_hidden = memory_of(next(gradients))
    assert [of_hidden.expired() for _ in gradients] == [False, True, True]


def test_an_abandoned_generator_lets_go_of_the_graph(no_collector):
    x, w = leaves(2)
    hidden = x.exp()
    saved, gradients = memory_of(hidden), grad_generator(hidden @ w, [w, x])
    next(gradients)
    del hidden
    assert not saved.expired()
    del gradients
    assert saved.expired()


def test_no_hook_fires_and_grad_is_untouched():
    x, w = leaves(2)
    fired = []
    root = product(x @ w, w)
    for register in (x.register_hook, root.register_hook, root.grad_fn.register_prehook):
        register(fired.append)
    list(grad_generator(root, [x, w]))
    assert (fired, x.grad, w.grad) == ([], None, None)


@pytest.mark.parametrize("takes_the_node", [False, True])
def test_each_node_runs_in_its_own_context_with_grad_off(takes_the_node):
    active, seen = [], []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append((func.overloadpacket.__name__, *active, torch.is_grad_enabled()))
            return func(*args, **(kwargs or {}))

    @contextlib.contextmanager
    def by_number(sequence_nr):
        active.append(names[sequence_nr])
        with Spy():
            yield
        active.pop()

    def by_node(node):
        with by_number(node._sequence_nr()):
            yield

    x, w = leaves(2)
    hidden = x @ w
    root = hidden.tanh()
    names = {hidden.grad_fn._sequence_nr(): "first", root.grad_fn._sequence_nr(): "second"}
    for _ in GradientGenerator([root], [x, w], [], by_node if takes_the_node else by_number):
        assert not active and torch.is_grad_enabled()
    assert [entry for entry in seen if entry[0] not in ("t", "detach")] == [
        ("ones_like", "second", False),
        ("tanh_backward", "second", False),
        ("mm", "first", False),
        ("mm", "first", False),
    ]


def test_a_custom_backward_runs_under_the_function_modes_of_its_context():
    seen = []

    class Spy(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return func(*args, **(kwargs or {}))

    x, w = leaves(2)
    list(GradientGenerator([product(x, w)], [x], [], lambda _: Spy()))
    assert seen.count("mul") == 2


def test_a_custom_function_runs_once_and_gets_zeros_for_unused_outputs():
    received = []

    @grad_function
    def both(a, b):
        def backward(*grads):
            received.append(grads)
            return grads[0] * b, grads[0] * a

        return (a * b, (a + b)[0].double()), backward

    x, w = leaves(2)
    assert_close(list(grad_generator(both(x, w)[0], [x, w])), [w, x])
    assert_close(received, [(torch.ones(3, 3), torch.zeros(3, dtype=torch.float64))])


def test_outputs_that_are_not_differentiable():
    @grad_function
    def top(x):
        value, index = x.max(0, keepdim=True)
        return (value, index, "label"), lambda grad, *_: torch.zeros(2).scatter(0, index, grad)

    x = torch.tensor([1.0, 2.0], requires_grad=True)
    assert next(grad_generator(top(x)[0], x)).tolist() == [0, 1]


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_is_recomputed_once(use_reentrant):
    runs = []

    def block(x, w1, w2):
        runs.append(None)
        hidden = product((x @ w1).tanh(), w1).clone()
        hidden[0].mul_(w2[0])
        return hidden @ w2

    tensors = leaves(3)
    expected = torchs(block(*tensors), tensors)
    root = checkpoint(block, *tensors, use_reentrant=use_reentrant)
    runs.clear()
    assert_close(list(grad_generator(root, tensors[::-1])), expected[::-1])
    can_group = hasattr(torch.utils.checkpoint, "GraphExecGroup")
    assert len(runs) == (1 if use_reentrant or can_group else 6)


def test_a_reentrant_checkpoint_hides_the_parameters_that_it_closes_over():
    x, w = leaves(2)
    expected = torchs(x @ w, [x, w])
    of_x, of_w = grad_generator(checkpoint(lambda x: x @ w, x, use_reentrant=True), [x, w])
    assert of_w is None
    assert_close([of_x, w.grad], expected)


def test_trees_come_last_registered_first_and_their_leaves_last_to_first():
    x, w1, w2, w3 = tensors = leaves(4)
    root = x @ w1 @ w2 @ w3
    of_x, of_w1, of_w2, of_w3 = torchs(root * 2, tensors)
    generator = GradGenerator()
    generator.grad(x)
    generator.grad({"w": w1, "bias": None})
    generator.grad([w2, w3])
    generator.root(root, torch.full((3, 3), 2.0))
    assert_close(list(generator), [[of_w2, of_w3], {"w": of_w1, "bias": None}, of_x])

    generator = GradGenerator()
    generator.root(x.tanh())
    generator.root(w1.sigmoid())
    generator.grad([x, w1])
    (step,) = ops_of_each_step(iter(generator))
    order = [name for name in step if name.endswith("_backward")]
    assert order == ["sigmoid_backward", "tanh_backward"]


def test_execution_order():
    x, w1, w2, w3, unused = leaves(5)
    root = x @ w1 @ w2 @ w3
    assert gradient_execution_order([root], [w2, w3, w1, root]) == [3, 1, 0, 2]
    assert gradient_execution_order([root @ w1], [w1, x, w3, unused]) == [3, 2, 0, 1]


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda x: grad_generator(x, x, [x, x]), TypeError, "2 grad_roots were given for 1 roots"),
        (lambda x: grad_generator(3, x), TypeError, "roots must be a tensor or a sequence"),
        (lambda x: grad_generator(x, [x, "w"]), TypeError, r"with_respect_to\[1\] must be a ten"),
        (lambda x: grad_generator(x.detach(), x), RuntimeError, r"roots\[0\] does not require"),
        (lambda x: grad_generator(x, x.detach()), RuntimeError, r"to\[0\] does not require"),
        (lambda x: grad_generator(x, x, [1.0]), TypeError, "tensor or None, not float"),
        (lambda x: grad_generator(x, x, x[0]), RuntimeError, r"shape \[3\], but its root"),
        (lambda x: grad_generator(x, x, x * 1j), RuntimeError, "complex64, but its root"),
        (lambda x: grad_generator(GradientEdge((-x).grad_fn, 1), x), ValueError, "no output 1"),
        (lambda x: GradientGenerator((x,), [x]), TypeError, "roots must be a list"),
        (lambda x: GradientGenerator([x], [x], [], 3), TypeError, "must be callable"),
        (lambda x: next(grad_generator(returning()(x), x)), RuntimeError, "0 gradients for 1"),
        (lambda x: next(grad_generator(returning(1)(x), x)), TypeError, "int as a gradient"),
        (lambda x: next(grad_generator(returning(x[0])(x), x)), RuntimeError, r"of shape \[3\]"),
        (lambda x: grad_function(3), TypeError, "needs a function"),
        (lambda x: grad_function(torch.sin)(x), TypeError, r"return \(result, backward\)"),
        (lambda x: product(x, b=x), TypeError, "pass 'b' by position"),
        (
            lambda x: grad_function(lambda a, b: (a + b, lambda g: g))(x, x).sum().backward(),
            RuntimeError,
            "returned 1 gradients for 2 positional arguments",
        ),
    ],
)
def test_bad_input_is_named(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse(*leaves(1))


def test_a_pass_that_failed_yields_nothing_more():
    x, w = leaves(2)
    gradients = grad_generator(grad_function(lambda a: (-a, lambda g: 1 / 0))(x @ w), [x, w])
    with pytest.raises(ZeroDivisionError):
        next(gradients)
    with pytest.raises(RuntimeError, match="cannot go on after ZeroDivisionError"):
        next(gradients)


def test_grad_function_passes_gradcheck():
    assert torch.autograd.gradcheck(product, [leaf.double() for leaf in leaves(2)])


def test_closed_over_tensors_are_saved_as_autograd_saves_them():
    @grad_function
    def cube(x):
        powers = {"square": x * x}
        return powers["square"] * x, lambda grad, same=x: grad * (2 * powers["square"] + same**2)

    x = torch.tensor(2.0, requires_grad=True)
    packed = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(t.item()), lambda _: x):
        cube(x)
    assert packed == [4, 2]
    assert torch.autograd.grad(cube(x), x) == (12,)

    hidden = x + 1
    root = cube(hidden)
    hidden.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        root.backward()


def test_a_closed_over_output_makes_no_cycle(no_collector):
    @grad_function
    def exp(x):
        result = x.exp()
        return result, lambda grad: grad * result

    memory = memory_of(exp(*leaves(1)))
    assert memory.expired()


def test_a_grad_function_can_be_sent_to_a_worker():
    double = grad_function(lambda x: (2 * x, lambda grad: 2 * grad))
    (x,) = leaves(1, ())
    assert torch.autograd.grad(cloudpickle.loads(cloudpickle.dumps(double))(x), x) == (2,)


def test_backward_keeps_its_variables_and_defaults():
    scale, total, log = torch.tensor(3.0), torch.zeros(()), [torch.zeros(())]

    @grad_function
    def scaled(x, *, verbose=False):
        if verbose:
            label = "never assigned"

        def backward(grad, *, sign=-1):
            nonlocal total
            total = total + grad
            log.append(label if verbose else grad)
            return sign * grad * scale

        return -x * scale, backward

    (x,) = leaves(1, ())
    (scaled(x) + scaled(x, verbose=False)).backward()
    assert (x.grad, scale, total, log) == (-6, 3, 2, [0, 1, 1])


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_on_a_mesh_nodes_run_where_their_forward_ran(device):
    @grad_function
    def both(a, b):
        return (a * b, a + b), lambda first, second: (first * b + second, first * a + second)

    def model(device):
        x = torch.full((2, 2), 0.5, device=device, requires_grad=True)
        bias = torch.ones(2, device=device, requires_grad=True)
        hidden = checkpoint(lambda: (x @ x + bias).tanh(), use_reentrant=False)
        return both(hidden, x)[0][0].sum(), [x, bias]

    expected = torch.autograd.grad(*model("cpu"))
    with Simulation():
        mesh, side = monarch.spawn_tensor_engine(proc_mesh(gpus=2)), monarch.Stream("side")
        with mesh.activate(), side.activate():
            loss, targets = model(device)
        for gradient, value in zip(grad_generator(loss, targets), expected, strict=True):
            assert (gradient.mesh, gradient.stream, gradient.device.type) == (mesh, side, device)
            with side.activate():
                fetched = monarch.inspect(gradient)
            assert_close(fetched, value)
        mesh.exit()
