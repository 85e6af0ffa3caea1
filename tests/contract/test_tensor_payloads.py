"""What becomes of tensors and compiled functions in a message.

A real proc takes seconds to import torch, so each test with a backend checks many things. What
depends on the sender alone is checked in the simulator.
"""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from probes import Probe
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

from monarch import configured
from monarch.actor import proc_mesh
from monarch.runtime.proc.pickling.adopting import adopt
from monarch.sim import Simulation

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(quantize|TypedStorage|nested tensors|Sparse CSR)"
)
simulated = pytest.mark.parametrize("backend", ["sim"], indirect=True)


def probe_on(backend):
    return backend.proc_mesh(gpus=1).spawn("probe", Probe)


def grid():
    return torch.arange(48.0).reshape(6, 8).clone()


def stored_bytes(tensor):
    return tensor.untyped_storage().nbytes()


def assert_writes_show_alike(views, copies):
    for mark, pair in enumerate(zip(views, copies, strict=True), 1):
        assert [view.tolist() for view in views] == [each.tolist() for each in copies]
        for tensor in pair:
            tensor.detach().fill_(mark)
    assert [view.tolist() for view in views] == [each.tolist() for each in copies]


def test_tensors_keep_their_ties_layouts_and_classes(backend):
    probe = probe_on(backend)

    def echo(value):
        return probe.echo.call_one(value).get()

    check_ties(echo)
    check_disjoint_views(echo)
    check_layouts(echo)
    check_subclasses(echo)
    check_classes_that_pickle_their_own_way(echo)


def check_ties(echo):
    model = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 4, bias=False))
    model[1].weight = model[0].weight
    x, z, large = grid(), grid() * 1j, torch.zeros(600, 600)
    for views in (
        list(model.state_dict().values()),
        [x, x[2]],
        [x[2], x],
        [x[:3], x[4:], x[2:5]],
        [x[:, 1], x[3], x.T],
        [nn.Parameter(x[1]), x.view(torch.uint8)[1, 3:9]],
        [z, z.conj(), z.conj().imag],
        [large[5], large],
    ):
        assert_writes_show_alike(views, echo(views))
    first, second = echo([x[:, 1], x[:, 1]])
    assert (first.data_ptr(), stored_bytes(first)) == (second.data_ptr(), 24)
    assert stored_bytes(echo([x[1:3], x[2:4], x[5]])[0]) == x[1:4].nbytes


def check_disjoint_views(echo):
    x = grid()
    for views in (x.unbind(0), x.unbind(1), x.chunk(2, 1), (x[:, ::2], x[:, 1::2]), (x[:0], x.T)):
        for view, arrived in zip(views, echo(views), strict=True):
            assert torch.equal(arrived, view) and arrived.is_contiguous()
            assert stored_bytes(arrived) == view.nbytes


def check_layouts(echo):
    images = torch.rand(4, 3, 2, 5).to(memory_format=torch.channels_last)
    clips = torch.rand(2, 3, 2, 4, 5).to(memory_format=torch.channels_last_3d)
    pointwise = torch.rand(4, 3, 1, 1).to(memory_format=torch.channels_last)
    for tensor in (nn.Parameter(images), images[1:3], (images * 1j).conj(), clips, pointwise):
        arrived = echo(tensor)
        assert torch.equal(arrived, tensor)
        assert (arrived.stride(), stored_bytes(arrived)) == (tensor.stride(), tensor.nbytes)
    assert echo(images.transpose(0, 1)).is_contiguous()


def check_subclasses(echo):
    class Tagged(torch.Tensor):
        pass

    class Weight(nn.Parameter):
        pass

    bits = torch.arange(128, dtype=torch.uint8).reshape(4, 32) % 2
    dtypes = "bfloat16 float8_e5m2 complex128 bool uint16 uint4 bits16"
    for dtype in (getattr(torch, name) for name in dtypes.split()):
        arrived = echo(bits.view(dtype)[:, :1].as_subclass(Tagged))
        assert (type(arrived), arrived.dtype) == (Tagged, dtype)
        assert list(arrived.untyped_storage()) == bits[:, : dtype.itemsize].flatten().tolist()

    x = grid()
    for tensor in (Weight(x[1]), nn.Buffer(x[1]), x[1].as_subclass(Tagged).requires_grad_()):
        tensor.label, tensor.itself = "mine", tensor
        arrived = echo(tensor)
        assert (type(arrived), arrived.requires_grad) == (type(tensor), tensor.requires_grad)
        assert (arrived.tolist(), stored_bytes(arrived)) == (tensor.tolist(), 32)
        assert vars(arrived).keys() == vars(tensor).keys() and arrived.itself is arrived

    per_tensor = torch.quantize_per_tensor(x, 0.5, 3, torch.qint32)
    per_channel = torch.quantize_per_channel(x, x[:, 1], torch.ones(6).long(), 0, torch.qint8)
    for tensor in (per_tensor[:, 2], per_channel[:, 2:4]):
        arrived = echo(tensor)
        assert torch.equal(arrived.dequantize(), tensor.dequantize())
        assert stored_bytes(arrived) == tensor.nbytes


def check_classes_that_pickle_their_own_way(echo):
    class Listed(torch.Tensor):
        def __reduce_ex__(self, protocol):
            return list, (self.tolist(),)

    class Stateful(torch.Tensor):
        def __getstate__(self):
            return None

        def __setstate__(self, state):
            self.restored = True

    x = grid()
    assert echo(x.as_subclass(Listed)) == x.tolist()
    assert echo(x.as_subclass(Stateful)).restored
    for rows in (x, x[2:]):
        pair = echo(TwoTensor(rows, grid()[-len(rows) :]))
        assert type(pair) is TwoTensor and torch.equal(pair.b, rows)


@st.composite
def views_of(draw, base):
    view = base.view(draw(st.sampled_from([torch.uint8, torch.int16, torch.int64])))
    for dim, size in enumerate(view.shape):
        start = draw(st.integers(0, size - 1))
        cut = slice(start, draw(st.integers(start + 1, size)), draw(st.integers(1, 3)))
        view = view[(slice(None),) * dim + (cut,)]
    return view.permute(draw(st.permutations(range(3))))


@simulated
def test_no_tie_between_any_views_is_lost(backend):
    probe = probe_on(backend)

    @given(st.data())
    def check(data):
        base = torch.arange(96, dtype=torch.int16).reshape(3, 4, 8)
        views = data.draw(st.lists(views_of(base), min_size=2, max_size=5))
        assert_writes_show_alike(views, probe.echo.call_one(views).get())

    check()


@pytest.mark.parametrize("backend", ["sim", "in-process"], indirect=True)
def test_tensors_that_keep_the_memory_they_arrived_in_can_be_resized(backend):
    sent = [torch.full((size,), 7.0) for size in (10_000, 10_000, 3_000_000)]
    grown, freed, large = probe_on(backend).echo.call_one(sent).get()
    assert adopt(bytearray(8)) is not None, "this torch makes us copy every tensor"
    freed.untyped_storage().resize_(0)
    assert stored_bytes(freed) == 0
    assert torch.equal(grown.resize_(20_000)[:10_000], sent[0])
    assert torch.equal(large.resize_(4_000_000)[:3_000_000], sent[2])


@simulated
def test_tied_memory_counts_once_towards_the_limit(backend):
    base = torch.zeros(10_000)
    with configured(max_message_bytes="64KiB"):
        assert len(probe_on(backend).echo.call_one([base[1:], base, base[:-1]]).get()) == 3


@simulated
def test_unusual_tensors_arrive_right(backend):
    probe, x = probe_on(backend), grid()
    with torch.inference_mode():
        inferred = x.T + 1
    packed = torch.quantize_per_tensor(x, 4, 0, torch.quint4x2)
    nested = torch.nested.nested_tensor([x, x[:2]])
    for tensor in (torch._efficientzerotensor(2, 3).T, inferred, packed, nested, x.to_sparse_csr()):
        assert repr(probe.echo.call_one(tensor).get()) == repr(tensor)

    def send_from_inside(t):
        assert probe.echo.call_one(transposed).get().shape == (8, 6)
        return t.sum()

    transposed = x.T
    torch.func.grad(send_from_inside)(torch.ones(1))


@simulated
def test_a_tensor_with_no_data_is_refused_at_the_sender(backend):
    class Dispatching(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            with torch._C._DisableTorchDispatch():
                return func(*args, **kwargs or {})

    def refusal(tensor, kind):
        with pytest.raises(kind) as raised:
            probe.echo.call_one(tensor)
        return str(raised.value)

    probe = probe_on(backend)
    for make in (nn.Parameter, torch.t, lambda x: x[1:].as_subclass(Dispatching)):
        for size_bytes in (0, 191):
            tensor = make(base := grid())
            base.untyped_storage().resize_(size_bytes)
            message = refusal(tensor, ValueError)
            assert f"needs 192 bytes of storage and has {size_bytes}." in message
    nested = torch.nested.nested_tensor([grid(), grid()[:2]])
    nested.untyped_storage().resize_(8)
    assert "needs 256 bytes of storage and has 8." in refusal(nested, ValueError)
    with FakeTensorMode():
        fake = torch.ones(3)
    assert "FakeTensor" in refusal(fake, TypeError)
    if torch.backends.mkldnn.is_available():
        assert "mkldnn" in refusal(grid().to_mkldnn(), TypeError)
    for transform in (torch.vmap, torch.func.grad, torch.func.functionalize):
        with pytest.raises(TypeError, match="inside vmap, grad, functionalize"):
            transform(probe.echo.call_one)(grid())


@pytest.mark.parametrize("tensors", ["real", "fake"])
@pytest.mark.parametrize("arrival", ["cpu", "cuda:1"])
def test_cuda_tensors_arrive_on_the_gpu_in_use_or_else_on_the_cpu(tensors, arrival):
    def relay(peer):
        class Opaque(torch.Tensor):
            @classmethod
            def __torch_function__(cls, *args):
                return super().__torch_function__(*args)

        def describe(tensors):
            plain = [tensor.as_subclass(torch.Tensor) for tensor in tensors]
            return {(str(tensor.device), tensor.flatten().tolist()[-1]) for tensor in plain}

        x = torch.ones(4, 2, device="cuda")
        sent = [x, x[1], nn.Parameter(x), *([x.as_subclass(Opaque)] if tensors == "real" else [])]
        return peer.run.call_one(describe, sent).get()

    with Simulation(tensors=tensors):
        probes = proc_mesh(gpus=2).spawn("probes", Probe)
        sender, peer = probes.slice(gpus=0), probes.slice(gpus=1)
        if arrival != "cpu":
            peer.run.call_one(lambda: torch.cuda.set_device(1)).get()
        assert sender.run.call_one(relay, peer).get() == {(arrival, 1)}


def test_a_fake_cuda_tensor_with_no_values_does_not_become_zeros_on_the_cpu():
    with Simulation(tensors="fake"):
        probe = proc_mesh(gpus=1).spawn("probe", Probe)
        huge = probe.run.call_one(lambda: torch.rand(2**40, device="cuda")).get()
        assert huge.is_cuda and huge.shape == (2**40,)


def test_compiled_functions_and_modules_arrive_compiled(backend):
    probe = probe_on(backend)

    def call(function):
        return probe.run.call_one(lambda f: f(torch.zeros(2)).tolist(), function).get()

    def adding(graph, inputs, mode=None, options=None):
        """A backend whose results show that it ran, and with what."""
        amount = (options or {}).get("amount", 100 if mode == "plenty" else 10)
        amount += 1000 * any(isinstance(each, torch.SymInt) for each in inputs)
        return lambda *args: [result + amount for result in graph(*args)]

    for keywords, expected in (
        ({}, 11),
        ({"mode": "plenty"}, 101),
        ({"options": {"amount": 5}}, 6),
        ({"dynamic": True}, 1011),
    ):
        assert call(torch.compile(lambda x: x + 1, backend=adding, **keywords)) == [expected] * 2
    assert call(torch.compile(torch.cos, backend=adding)) == [11, 11]
    assert call(torch.no_grad()(torch.compile(lambda x: x + 1, backend=adding))) == [11, 11]

    @torch.compile(backend="eager")
    def recursive(x, depth=2):
        return recursive(x, depth - 1) if depth else x + torch.compiler.is_compiling()

    recursive.label = "mine"
    assert recursive(torch.zeros(2)).tolist() == call(recursive) == [1, 1]
    assert probe.run.call_one(lambda f: (f.label, f.__name__), recursive).get() == (
        "mine",
        "recursive",
    )

    disabled = torch.compiler.disable(lambda x: x + torch.compiler.is_compiling())
    assert call(torch.compile(lambda x: disabled(x), backend="eager")) == [0, 0]
    with pytest.raises(Exception, match=r"Unsupported.*disable"):
        call(torch.compile(lambda x: disabled(x), backend="eager", fullgraph=True))

    class Net(nn.Module):
        def forward(self, x):
            return x + 1

        @torch.compile(backend=adding)
        def step(self, x):
            return x + 2

    wrapped, in_place = torch.compile(Net(), backend=adding), Net()
    wrapped.register_forward_hook(lambda module, args, result: -result)
    in_place.compile(backend=adding)
    assert [call(f)[0] for f in (Net().step, wrapped, in_place, Net())] == [12, -11, 11, 1]


@simulated
def test_the_default_backend_keeps_its_mode_and_options(backend):
    def settings(function):
        config = function.get_compiler_config()
        return config["max_autotune"], config["epilogue_fusion"]

    probe = probe_on(backend)
    for keywords, expected in (
        ({"mode": "max-autotune-no-cudagraphs"}, (True, True)),
        ({"options": {"epilogue_fusion": False}}, (False, False)),
    ):
        function = torch.compile(lambda x: x, **keywords)
        assert probe.run.call_one(settings, function).get() == expected
