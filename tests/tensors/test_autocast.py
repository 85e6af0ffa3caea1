"""`autocast("cuda")`, against torch's own on fake cuda tensors."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from monarch._testing import mock_mesh
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import monarch

from .support import assert_close, local, value

# Each takes a square matrix of the dtype under test, one of float32, and some indices.
CASES = {
    "matmul": lambda x, w, i: x @ w,
    "linear": lambda x, w, i: F.linear(x, w, w.sum(0)),
    "einsum": lambda x, w, i: torch.einsum("ab,bc", x, w),
    "multi_dot": lambda x, w, i: torch.linalg.multi_dot([x, w, x]),
    "conv": lambda x, w, i: F.conv1d(x, w.unsqueeze(2)),
    "softmax": lambda x, w, i: F.softmax(x, -1),
    "softmax to a dtype": lambda x, w, i: x.softmax(-1, dtype=torch.float64),
    "log_softmax": lambda x, w, i: F.log_softmax(x, -1),
    "sum": lambda x, w, i: x.sum(),
    "sum of integers": lambda x, w, i: i.sum(),
    "mean": lambda x, w, i: x.mean(),
    "norm": lambda x, w, i: x.norm(),
    "norm's old overload": lambda x, w, i: torch.ops.aten.norm.Scalar(x),
    "normalize": lambda x, w, i: F.normalize(x),
    "square": lambda x, w, i: x.square(),
    "inverse": lambda x, w, i: 1 / x,
    "power": lambda x, w, i: 2**x,
    "acos": lambda x, w, i: x.acos(),
    "in place": lambda x, w, i: x.exp_(),
    "out": lambda x, w, i: torch.mm(w, w, out=torch.empty_like(w)),
    "layer_norm": lambda x, w, i: F.layer_norm(x, [4]),
    "cross_entropy": lambda x, w, i: F.cross_entropy(x, i),
    "interpolate": lambda x, w, i: F.interpolate(x.unsqueeze(0), 8),
    "promoted": lambda x, w, i: torch.addcmul(x, w, x),
    "not promoted": lambda x, w, i: torch.atan2(x, x),
    "index_put": lambda x, w, i: x.index_put((i,), w),
    "attention": lambda x, w, i: F.scaled_dot_product_attention(*[x.view(1, 1, 4, 4)] * 3),
    "banned": lambda x, w, i: F.binary_cross_entropy(x, x),
}


def outcome(case, dtype, device):
    x, w = torch.empty(4, 4, dtype=dtype, device=device), torch.empty(4, 4, device=device)
    try:
        return case(x, w, torch.empty(4, dtype=torch.long, device=device)).dtype
    except RuntimeError as error:
        return str(error)[:40] if "autocast" in str(error) else "refused"


@pytest.mark.parametrize("low", [torch.bfloat16, torch.float16])
def test_dtypes_are_those_of_torchs_own_autocast(low):
    def outcomes():
        with torch.autocast("cuda", low):
            return {
                (name, dtype): outcome(case, dtype, "cuda")
                for name, case in CASES.items()
                for dtype in (low, torch.float32)
            }

    with FakeTensorMode():
        expected = outcomes()
    with mock_mesh(1, 1).activate():
        assert outcomes() == expected
    assert (expected["matmul", torch.float32], expected["square", low]) == (low, torch.float32)
    assert [key for key, it in expected.items() if it == "refused"] == []


def test_cpu_tensors_and_doubles_are_left_alone():
    with mock_mesh(1, 1).activate():
        x, double = torch.ones(2, 2), torch.ones(2, 2, dtype=torch.float64, device="cuda")
        with torch.autocast("cuda", torch.float16):
            with torch.autocast("cpu"):
                assert (x @ x).dtype == torch.bfloat16
            assert ((x @ x).dtype, (double @ double).dtype) == (torch.float32, torch.float64)
            with torch.autocast("cuda", enabled=False):
                assert (x.cuda() @ x.cuda()).dtype == torch.float32


def test_it_needs_no_gpu_in_the_script_and_no_active_mesh():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        square = torch.autocast("cuda", torch.bfloat16)(lambda x: x @ x)
    estimator = monarch.Simulator(1, 1, device="H100", simulate_mode="simulate_with_report_only")
    with estimator:
        with estimator.mesh.activate():
            x = torch.empty(4, 4, device="cuda")
        assert square(x).dtype == torch.bfloat16


def test_it_reaches_transforms_and_other_libraries_ops():
    @torch.library.custom_op("monarch_tests::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    double.register_fake(torch.empty_like)
    rules = torch.library.Library("monarch_tests", "IMPL")

    def as_half(x):
        with torch.autocast("cuda", enabled=False):
            return double(x.to(torch.float16) if x.is_cuda else x)

    rules.impl("double", as_half, "AutocastCUDA")
    with mock_mesh(1, 1).activate(), torch.autocast("cuda", torch.bfloat16):
        x = torch.ones(2, 2, 2, device="cuda")
        assert torch.vmap(torch.mm)(x, x).dtype == torch.bfloat16
        assert double(x).dtype == torch.float16


@pytest.mark.parametrize("reentrant", [False, True])
def test_values_and_gradients_are_those_of_casting_by_hand(simulation, mesh, reentrant):
    x, w = (torch.randn(4, 4, device="cuda", requires_grad=True) for _ in range(2))
    with torch.autocast("cuda", torch.bfloat16):
        y = checkpoint(lambda x: F.linear(x, w).square(), x, use_reentrant=reentrant)
    y.sum().backward()
    actual = monarch.inspect([y, x.grad, w.grad])
    x, w = monarch.inspect([x, w])
    with local():
        x, w = x.requires_grad_(), w.requires_grad_()
        y = F.linear(x.bfloat16(), w.bfloat16()).float().square()
        assert_close(actual, [y, *torch.autograd.grad(y.sum(), [x, w])], rtol=0, atol=0)


def test_a_compiled_function_is_recorded_anew_under_autocast(simulation, mesh):
    square, x = monarch.compile(lambda x: x @ x, verify=False), torch.eye(2, device="cuda")
    assert value(square(x)) == [[1, 0], [0, 1]]
    with torch.autocast("cuda", torch.bfloat16):
        assert square(x).dtype == torch.bfloat16


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
def test_torchs_sampled_ops_have_its_own_dtypes():
    from torch.testing._internal.common_methods_invocations import op_db

    def dtypes(info, sample):
        def on_cuda(it):
            if not isinstance(it, torch.Tensor):
                return it
            with local():
                shape, dtype = it.shape, it.dtype
            return torch.empty(shape, dtype=dtype, device="cuda")

        first, args, kwargs = torch.utils._pytree.tree_map(on_cuda, sample)
        try:
            with torch.autocast("cuda", torch.float16):  # so a cast either way shows
                result = info.op(first, *args, **kwargs)
        except Exception:
            return None
        return [it.dtype for it in tree_leaves(result) if isinstance(it, torch.Tensor)]

    mesh, compared, differing = mock_mesh(1, 1), 0, {}
    for info in op_db:
        if torch.bfloat16 not in info.dtypesIfCUDA:
            continue
        try:
            sample = next(iter(info.sample_inputs_func(info, "cpu", torch.bfloat16, False)))
        except Exception:
            continue  # making it needs a kernel that the CPU lacks
        sample = (sample.input, sample.args, sample.kwargs)
        with mesh.activate():
            ours = dtypes(info, sample)
        with FakeTensorMode(allow_fallback_kernels=False):
            theirs = ours and dtypes(info, sample)
        compared += bool(theirs)
        if theirs and ours != theirs:
            differing[info.name] = (ours, theirs)
    assert differing == {}
    assert compared > 400
