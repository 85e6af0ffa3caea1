"""`device="cuda"` in the simulator, on a machine that may have no GPU."""

import copy
import io
import subprocess
import sys
import time
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from monarch.actor import proc_mesh, sim_proc_mesh
from monarch.sim import Simulation

from .support import Rank, each, in_actor

pytestmark = pytest.mark.filterwarnings("ignore:a cuda tensor was read")
CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")


@pytest.fixture(params=["real", "fake"])
def tensors(request):
    with Simulation(tensors=request.param):
        yield request.param


def with_default_device():
    torch.set_default_device("cuda")
    try:
        return torch.ones(2)
    finally:
        torch.set_default_device(None)


def in_device_block(default, **options):
    with torch.device(default):
        return torch.ones(2, **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(2, device="cuda"),
        lambda: torch.tensor([1.0, 1.0], device=CUDA),
        lambda: torch.ones(2).cuda(),
        lambda: torch.ones(2).to("cuda:0", non_blocking=True),
        lambda: torch.ones(2).to(0),
        lambda: torch.zeros(2).new_ones(2, device="cuda"),
        lambda: torch.ones(2).type_as(torch.zeros(1, device="cuda")),
        lambda: nn.LayerNorm(2).to(0).weight.data,
        lambda: copy.deepcopy(nn.LayerNorm(2).cuda()).weight.data,
        lambda: in_device_block("cuda"),
        lambda: in_device_block("meta", device="cuda"),
        with_default_device,
    ],
)
def test_each_way_onto_the_gpu_works_as_a_procs_first(tensors, make):
    def look():
        tensor = make()
        assert (tensor.is_cuda, tensor.is_cpu, tensor.is_meta) == (True, False, False)
        assert "device='cuda:0'" in repr(tensor)
        assert (torch.ones(1).device, torch.ones(1, device="meta").is_meta) == (CPU, True)
        return (tensor[:1] * 2).device, tensor.cpu().device, tensor.tolist(), tensor

    *facts, sent = in_actor(look)
    assert facts == [CUDA, CPU, [1, 1]]
    assert (sent.device, sent.tolist()) == (CPU, facts[-1])  # the controller has used no GPU


def test_moves_copy_and_mistakes_fail_as_on_a_gpu():
    with Simulation():
        array, host = np.ones(2), torch.ones(2)
        torch.as_tensor(array, device="cuda").add_(1)
        moved = host.cuda().add_(1)
        moved.cpu().add_(1)
        assert (array.tolist(), host.tolist(), moved.tolist()) == ([1, 1], [1, 1], [2, 2])
        assert moved.cuda() is moved and moved.to("cuda:1").get_device() == 1
        assert host.copy_(moved).device == host.view_as(moved).device == CPU
        assert (moved * torch.tensor(2.0)).device == CUDA
        with pytest.raises(TypeError, match=r"Tensor\.cpu\(\)"):
            moved.numpy()
        with pytest.raises(RuntimeError, match="two devices, cuda:0 and cpu"):
            nn.Linear(2, 2).cuda()(host)


def test_mixed_precision_training_with_recomputation(tensors):
    def train():
        model = nn.TransformerEncoderLayer(8, 2, 16)
        weight, before = model.linear1.weight, model.linear1.weight.clone()
        optimizer = torch.optim.AdamW(model.cuda().parameters())
        scaler, inputs = torch.amp.GradScaler("cuda"), torch.randn(4, 2, 8, device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            dtypes = model.linear1(inputs).dtype, (before @ before.T).dtype
            loss = checkpoint(torch.compile(model), inputs, use_reentrant=False).pow(3).sum()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        assert model.linear1.weight is weight and not torch.equal(weight.cpu(), before)
        return dtypes, loss.dtype, weight.grad.device

    assert in_actor(train) == ((torch.bfloat16, torch.float32), torch.float32, CUDA)


def test_gradients_pass_moves_scripts_and_transforms():
    with Simulation(), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        leaf, layer = torch.ones(2, requires_grad=True), nn.Linear(2, 2).cuda()
        moved = leaf.cuda()
        script = getattr(torch.jit, "script", lambda module: module)  # torch 2.16 has none
        (script(nn.ReLU())(moved) * moved).sum().backward()
        assert (leaf.grad.device, leaf.grad.tolist()) == (CPU, [2, 2])
        rows = torch.func.vmap(torch.func.grad(lambda row: layer(row).sum()))(moved[None])
        torch.testing.assert_close(rows[0], layer.weight.sum(0))


@pytest.mark.parametrize(
    ("location", "device"),
    [(None, "cuda:1"), ("cpu", "cpu"), (CUDA, "cuda:0"), ({"cuda:1": "cuda:0"}, "cuda:0")],
)
def test_loading_heeds_map_location(tensors, location, device):
    def save():
        torch.save([torch.ones(2, device="cuda:1"), torch.ones(1)], file := io.BytesIO())
        return file.getvalue()

    def load(data):
        on_gpu, on_cpu = torch.load(io.BytesIO(data), map_location=location)
        return str(on_gpu.device), on_gpu.tolist(), on_cpu.is_cuda

    expected = device, [1, 1], location is CUDA
    assert in_actor(load, in_actor(save)) == expected


def test_the_gpu_has_a_generator_of_its_own():
    with Simulation():
        torch.manual_seed(1)
        cpu_state, state = torch.get_rng_state(), torch.cuda.get_rng_state()
        first, second = (torch.rand(4, device="cuda").tolist() for _ in range(2))
        assert first != second and torch.equal(cpu_state, torch.get_rng_state())
        torch.cuda.set_rng_state(state)
        assert torch.empty(4, device="cuda").uniform_().tolist() == first
        torch.cuda.manual_seed(2)
        assert torch.rand(4, device="cuda").tolist() != first
        own = [torch.Generator("cuda").manual_seed(3) for _ in range(2)]
        assert torch.equal(*(torch.rand(4, device="cuda", generator=g) for g in own))
        ranks = proc_mesh(gpus=2).spawn("ranks", Rank)
        assert len(set(each(ranks, lambda: torch.rand((), device="cuda").item()))) == 2


def test_devices_streams_events_and_memory(tensors):
    def look():
        torch.cuda.set_device(2)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            assert torch.cuda.current_stream() is stream
            start.record()
            time.sleep(2)
            kept = torch.empty(1000, device="cuda") + 1
            stream.record_event(end).synchronize()
        assert torch.cuda.current_stream() is torch.cuda.default_stream() is not stream
        memory = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
        return torch.cuda.device_count(), kept.device.index, start.elapsed_time(end), memory

    ranks = proc_mesh(gpus=4).spawn("ranks", Rank)
    assert each(ranks.slice(gpus=0), look) == [(4, 2, pytest.approx(2000), (4000, 8000))]
    assert each(ranks, lambda: torch.cuda.current_device()) == [2, 0, 0, 0]
    hidden = proc_mesh(gpus=1, env={"CUDA_VISIBLE_DEVICES": "-1"}).spawn("ranks", Rank)
    assert each(hidden, lambda: torch.cuda.is_available()) == [False]


def test_a_procs_other_actors_see_its_gpu_too():
    with Simulation():
        procs = proc_mesh(gpus=1)
        maker, reader = procs.spawn("maker", Rank), procs.spawn("reader", Rank)
        each(reader, int)
        each(maker, lambda: setattr(Rank, "shared", torch.ones(1).cuda()))
        assert each(reader, lambda: Rank.shared.device) == [CUDA]
        each(reader, lambda: delattr(Rank, "shared"))


def test_fake_tensors_of_any_size_travel_and_warn_once():
    with Simulation(tensors="fake"), pytest.warns(UserWarning, match="read as zeros") as caught:
        huge = in_actor(lambda t: t @ t, torch.ones(2**20, 2**20, device="cuda"))
        assert (huge.shape, huge.device) == ((2**20, 2**20), CUDA)
        assert (huge.sum().item(), f"{huge[0, 0]:.1f}", torch.ones(1).item()) == (0, "0.0", 1)
    assert [warning.filename for warning in caught] == [__file__]


def test_deterministic_algorithms_are_each_procs_own_choice():
    with Simulation():
        ranks = proc_mesh(gpus=2).spawn("ranks", Rank)
        each(ranks.slice(gpus=0), torch.use_deterministic_algorithms, True)
        assert each(ranks, torch.are_deterministic_algorithms_enabled) == [True, False]
        assert not torch.are_deterministic_algorithms_enabled()
        torch.use_deterministic_algorithms(True)
    assert not torch.are_deterministic_algorithms_enabled()


def test_nothing_stays_behind():
    before = torch.zeros, torch.Generator, dict(vars(torch.Tensor)), torch.cuda.is_available()
    with Simulation():
        assert torch.cuda.is_available()
        tensor = torch.ones(1, device="cuda")
    assert tensor.device == CPU and torch._C._len_torch_function_stack() == 0
    assert torch.zeros is before[0] and torch.Generator is before[1]
    assert vars(torch.Tensor).keys() - {"__slotnames__"} <= before[2].keys()
    assert torch.cuda.is_available() == before[3]


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would arrive on the real GPU")
def test_outside_an_ambient_simulation_a_cuda_tensor_arrives_on_the_cpu():
    ranks = sim_proc_mesh().spawn("ranks", Rank)
    [tensor] = each(ranks, lambda: torch.ones(2, device="cuda"))
    assert (tensor.device, tensor.tolist()) == (CPU, [1, 1])


def test_a_subclass_with_its_own_torch_function_is_left_alone():
    class Own(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return func.__name__, args[1:], kwargs

    with Simulation():
        torch.ones(1, device="cuda")
        own = torch.ones(1).as_subclass(Own)
        assert own.to("cuda")[:2] == ("to", ("cuda",))
        assert torch.zeros_like(own, device="cuda") == ("zeros_like", (), {"device": "cuda"})


@pytest.mark.parametrize("carrier", ["thread", "greenlet"])
def test_the_controllers_modes_do_not_reach_actors(carrier):
    class Functions(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return 0 if func == torch.ones else func(*args, **kwargs or {})

    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return torch.tensor(each(ranks, look))

    def look():
        time.sleep(1)
        leaf = torch.ones(1, 1, requires_grad=True)
        assert (leaf @ leaf).dtype == torch.float32
        return torch.autograd.grad((3 * leaf).sum(), leaf)[0].item()

    with Simulation(carrier=carrier):
        ranks = proc_mesh(gpus=2).spawn("ranks", Rank)
        with Functions(), Ops(), torch.autocast("cpu"), torch.inference_mode():
            assert each(ranks, look) == [3, 3]
            assert torch.ones(1) == 0 and torch.is_autocast_enabled("cpu")
        with Ops():
            asked_from_inside_an_op = torch.zeros(2)
        assert asked_from_inside_an_op.tolist() == [3, 3]


def test_tensors_must_be_real_or_fake():
    with pytest.raises(ValueError, match='"real" or "fake"'):
        Simulation(tensors="meta")


@pytest.mark.long
def test_torch_can_be_imported_midway_and_is_whole_afterwards():
    program = """if True:
        import sys
        from monarch.actor import Actor, endpoint, proc_mesh
        from monarch.sim import Simulation

        class Trainer(Actor):
            @endpoint
            def step(self):
                import torch
                model = torch.nn.Linear(2, 2).cuda()
                torch.optim.SGD(model.parameters())  # imports dynamo, which makes folders
                return str(model.weight.device)

        with Simulation():
            trainers = proc_mesh(gpus=2).spawn("trainers", Trainer)
            trainers.initialized.get()
            assert "torch" not in sys.modules
            print(*trainers.step.call().get().values())
        import torch
        print(torch.compile(lambda: torch.ones(2).to("cpu"), backend="eager", fullgraph=True)())
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "cuda:0 cuda:0\ntensor([1., 1.])\n", done.stderr


def test_a_model_built_on_meta_gets_new_parameters_on_the_gpu(tensors):
    with torch.device("meta"):
        model = nn.Linear(2, 2)
    before = model.weight
    with pytest.raises(NotImplementedError, match="to_empty"):
        model.to("cuda")
    model.to_empty(device="cuda").reset_parameters()
    assert (model.weight.device, before.is_meta) == (CUDA, True)
    assert model(torch.ones(2, device="cuda")).is_cuda
    assert model.to("meta").weight.is_meta


def test_foreach_groups_tensors_by_their_gpu(tensors):
    weights = [torch.ones(1, device=device) for device in ("cuda:0", "cpu", "cuda:1", "cuda:0")]
    groups = torch.utils._foreach_utils._group_tensors_by_device_and_dtype([weights, []], True)
    places = {str(device): indices for (device, _), (_, indices) in groups.items()}
    assert places == {"cuda:0": [0, 3], "cpu": [1], "cuda:1": [2]}


def test_the_cuda_runtime_pins_memory_and_profiles():
    with Simulation(), torch.cuda.profiler.profile():
        runtime, host = torch.cuda.cudart(), torch.ones(2)
        torch.cuda.check_error(runtime.cudaHostRegister(host.data_ptr(), host.nbytes, 1))
        assert int(runtime.cudaHostUnregister(host.data_ptr())) == 0
        with pytest.raises(AttributeError, match="cudaStreamCreate is not simulated"):
            runtime.cudaStreamCreate(0)


def test_the_generator_is_saved_through_torch_cuda_random_too():
    def draw_twice():
        state = torch.cuda.random.get_rng_state_all()
        first = torch.rand(3, device="cuda")
        torch.cuda.random.set_rng_state_all(state)
        return first.tolist(), torch.rand(3, device="cuda").tolist()

    with Simulation():
        first, second = in_actor(draw_twice)
    assert first == second
