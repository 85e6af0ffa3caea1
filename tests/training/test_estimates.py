"""`Simulator`, against what is known."""

import json
import pickle
import time

import pytest
import torch
from torch import nn
from torch.profiler import profile

import monarch
from monarch import RemoteException, Simulator, Stream, set_meta
from monarch.opaque_module import OpaqueModule
from monarch.parallel import PipelineParallelism
from monarch.simulator import DEVICES, Device

from .test_utilities import live_sizes, open_in_viewer, traced_sizes

pytestmark = pytest.mark.usefixtures("folder")
FREE = 1e18
NO_LATENCY = {"op_latency": 0, "link_latency": 0, "network_latency": 0}
MB = 250_000  # in float32 elements


def device(**rates):
    """All that is not named costs next to nothing."""
    names = (
        "flops",
        "flops_32",
        "memory_bandwidth",
        "memory",
        "link_bandwidth",
        "network_bandwidth",
    )
    return Device("test", **dict.fromkeys(names, FREE) | NO_LATENCY | rates)


def empty(*shape, **options):
    return torch.empty(shape, device="cuda", **options)


def events(path, phase):
    return [it for it in json.loads(path.read_text())["traceEvents"] if it["ph"] == phase]


def titles(path, kind):
    named = [it for it in events(path, "M") if it["name"] == f"{kind}_name"]
    return [it["args"]["name"] for it in named]


def test_by_default_an_op_takes_10_us_and_a_collective_100():
    with Simulator(2, 2) as simulator, simulator.mesh.activate():
        assert simulator.mesh.sizes == {"host": 2, "gpu": 2}
        x = torch.ones(MB, device="cuda").sin().cos()
        assert simulator.step() == pytest.approx((30e-6, 2))
        x.reduce("gpu").reduce("host")
        assert simulator.step().seconds == pytest.approx(200e-6)
        assert simulator.step() == pytest.approx((0, 1))


def test_an_op_takes_the_longer_of_its_arithmetic_and_its_memory_traffic():
    h100, n = DEVICES["H100"], 8192
    with Simulator(1, 1, device="H100") as simulator, simulator.mesh.activate():
        half, full = empty(n, n, dtype=torch.bfloat16), empty(n, n)
        for work, seconds in [
            (lambda: half @ half, 2 * n**3 / h100.flops),
            (lambda: full @ full, 2 * n**3 / h100.flops_32),
            (lambda: full + full, 3 * 4 * n**2 / h100.memory_bandwidth),
            (lambda: full.t().mul_(2), 2 * 4 * n**2 / h100.memory_bandwidth),
            (lambda: monarch.remote(torch.mm, propagate=torch.mm)(full, full), 0),
        ]:
            work()
            assert simulator.step().seconds == pytest.approx(h100.op_latency + seconds, rel=1e-4)


@pytest.mark.parametrize("n", [2, 5])
def test_a_ring_all_reduce_moves_twice_n_minus_1_over_n(n):
    rates = device(link_bandwidth=1e11, network_bandwidth=1e10, link_latency=1e-6)
    with Simulator(2, n, device=rates) as simulator, simulator.mesh.activate():
        x, size = empty(n, 8 * MB), n * 8e6
        for work, seconds in [
            (lambda: x.reduce("gpu"), 2 * (n - 1) * (size / n / 1e11 + 1e-6)),
            (lambda: x.reduce("gpu", scatter=True), (n - 1) * (size / n / 1e11 + 1e-6)),
            (lambda: x.reduce("gpu", "stack"), (n - 1) * (size / 1e11 + 1e-6)),
            (
                lambda: x.reduce(("host", "gpu")),  # with a ring through each rank's network card
                2 * ((2 * n - 1) / (2 * n) * size / (n * 1e10) + (2 * n - 2) * 1e-6),
            ),
            (lambda: x.slice_mesh(host=0).to_mesh(simulator.mesh.slice(host=1)), size / 1e10),
        ]:
            work()
            assert simulator.step().seconds == pytest.approx(seconds, rel=1e-4)


def run_pipeline(schedule, p, m, depth=1):
    """Returns the step, and the time that each mesh's products take."""
    n = 1000
    with Simulator(1, p, device=device(flops_32=1e12)) as simulator:
        meshes, stages = [simulator.mesh.slice(gpu=rank) for rank in range(p)], []
        for mesh in meshes * depth:
            with mesh.activate():
                stages.append([nn.Linear(n, n, bias=False, device="cuda")])
        with meshes[0].activate():  # so that the first stage, too, has two products in its backward
            scale = nn.PReLU(device="cuda")
            stages[0] = [nn.Sequential(scale, *stages[0])]
            x = empty(m * n, n)
        with meshes[-1].activate():
            y = empty(m * n, n)
        streams = monarch.get_active_stream(), Stream("p2p")
        pipeline = PipelineParallelism(meshes, stages, *streams, schedule, m * n, n)
        simulator.step()
        pipeline.run(x, y)
        return simulator.step(), 3 * m * depth * 2 * n**3 / 1e12


@pytest.mark.parametrize(
    ("schedule", "p", "m", "depth"),
    [
        ("gpipe", 4, 3, 1),
        ("1f1b", 4, 6, 1),
        ("1f1b", 3, 1, 1),
        ("dora-dfs", 3, 4, 1),
        ("dora-dfs", 2, 4, 2),
    ],
)
def test_a_pipeline_is_idle_for_p_minus_1_over_m_plus_p_minus_1(schedule, p, m, depth):
    step, busy_s = run_pipeline(schedule, p, m, depth)
    assert 1 - busy_s / step.seconds == pytest.approx((p - 1) / (m * depth + p - 1), rel=1e-3)


def test_gpipe_holds_every_microbatch_and_1f1b_does_not():
    def growth_mb(schedule):
        few, many = (run_pipeline(schedule, 2, m)[0].peak_mb for m in (2, 4))
        return many - few - 2 * 4  # less the batch itself

    assert growth_mb("1f1b") == pytest.approx(0, abs=0.01)
    assert growth_mb("gpipe") >= 2 * 4


def train(device):
    with torch.device(device):
        model = nn.Sequential(
            nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 512), nn.LayerNorm(512)
        )
        x = torch.randn(384, 256)
    optimizer = torch.optim.Adam(model.parameters(), foreach=False)
    for _ in range(2):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()


def test_peak_memory_is_what_the_allocator_sees_in_a_real_run(folder):
    with profile(profile_memory=True) as profiled:
        train("cpu")
    profiled.export_chrome_trace("cpu.json")
    allocations = [
        it["args"] for it in events(folder / "cpu.json", "i") if it["name"] == "[memory]"
    ]
    before = allocations[0]["Total Allocated"] - allocations[0]["Bytes"]
    real_mb = (max(it["Total Allocated"] for it in allocations) - before) / 1e6
    with Simulator(1, 1) as simulator, simulator.mesh.activate():
        train("cuda")
        assert simulator.step().peak_mb == pytest.approx(real_mb, rel=0.01)


def test_memory_runs_out_past_the_capacity_and_not_before():
    with Simulator(1, 2, device="H100") as simulator:
        with simulator.mesh.activate():
            held = [empty(79_000 * MB), torch.empty(9_000 * MB)]
        with simulator.mesh.slice(gpu=1).activate():
            held.append(empty(1_000 * MB))
            simulator.step()
            assert simulator.peak_mb_by_rank == [79_000, 80_000]
            torch.ones(MB, device="cuda")
            with pytest.raises(
                RemoteException, match=r"1\.0 MB, with 80,000\.0 of 80,000"
            ) as caught:
                simulator.step()
            assert (type(caught.value.exception), caught.value.rank) == (torch.OutOfMemoryError, 1)
            held.clear()
            empty(80_000 * MB)
            assert simulator.step().peak_mb == 80_000


def test_an_opaque_module_counts_its_parameters_and_runs_on_shapes_alone():
    with Simulator(1, 1) as simulator, simulator.mesh.activate():
        module = OpaqueModule(nn.Linear, 100_000, 100_000, bias=False, device="cuda")
        module(empty(1, 100_000), propagator=lambda _, x: x).sum().backward()
        assert simulator.step().peak_mb == pytest.approx(80_000, rel=1e-3)


def test_a_fetch_gives_zeros_and_the_controllers_checks_apply():
    with Simulator(1, 2) as simulator, simulator.mesh.activate():
        x = torch.ones(2, device="cuda")
        with pytest.warns(UserWarning, match="zeros"):
            assert monarch.inspect(x).tolist() == [0, 0]
        with Stream("side").activate(), pytest.raises(TypeError, match="WRONG_STREAM"):
            x.sin()


def two_streams(simulator):
    with simulator.mesh.activate():
        with set_meta("outer"):
            x = torch.ones(MB, device="cuda")
            with set_meta("inner"), Stream("side").activate():
                y = torch.zeros(2 * MB, device="cuda")
        with simulator.mesh.slice(gpu=0).activate():
            torch.ones(1, device="cuda").sin()
    return x, y


def test_the_trace_has_a_process_for_each_device_and_a_thread_for_each_stream(folder, capsys):
    with Simulator(1, 3, trace_path="out/run.json") as simulator:
        x, _ = two_streams(simulator)
        simulator.display()
        x.cos()
    assert "0.030 ms" in capsys.readouterr().out
    names = ["memory_view_0.pt", "memory_view_1.pt", "run_0.json", "run_1.json"]
    assert sorted(it.name for it in (folder / "out").iterdir()) == names
    trace = folder / "out" / "run_0.json"
    assert titles(trace, "process") == ["controller", "device 0", "device 1", "device 2"]
    assert sorted(titles(trace, "thread")) == ["stream main"] * 3 + ["stream side"] * 3
    ops = sorted(
        (it["name"], it["ts"], it["args"]["meta"]) for it in events(trace, "X") if it["pid"] == 1
    )
    assert [it[2] for it in ops] == [["outer"], [], [], ["outer", "inner"]]
    assert [it[1] for it in ops] == pytest.approx([0, 10, 20, 0], abs=0.01)
    assert max(it["args"]["held"] for it in events(trace, "C") if it["pid"] == 2) == 3e6
    view = open_in_viewer(folder / "out" / "memory_view_1.pt")
    assert (live_sizes(view), traced_sizes(view, "alloc")) == ([1e6, 2e6], [1e6])


@pytest.mark.parametrize(
    ("options", "processes"),
    [
        ({"group_workers": True}, ["controller", "device 0", "device 1 and 1 like it"]),
        ({"trace_mode": "controller_trace_only"}, ["controller"]),
        ({"trace_mode": "everything"}, ["controller", "device 0", "device 1", "device 2"]),
    ],
)
def test_what_a_trace_shows(folder, options, processes):
    with Simulator(1, 3, **options) as simulator:
        two_streams(simulator)
    assert titles(folder / "trace_0.json", "process") == processes


@pytest.mark.parametrize(
    ("mode", "files"),
    [
        ("simulate", ["memory_view_0.pt", "trace_0.json"]),
        ("simulate_with_report_only", []),
        ("command_history", ["command_history.pkl"]),
        ("everything", ["command_history.pkl", "memory_view_0.pt", "trace_0.json"]),
    ],
)
def test_what_each_mode_writes(folder, mode, files):
    with Simulator(1, 1, simulate_mode=mode) as simulator, simulator.mesh.activate():
        empty(1)
        assert simulator.step().seconds == pytest.approx(10e-6)
    assert sorted(it.name for it in folder.iterdir()) == files


def test_the_history_and_the_exported_ops_keep_their_format(folder, request):
    with Simulator(
        1, 2, simulate_mode="command_history", command_history_path="a/b.pkl"
    ) as simulator:
        x, _ = two_streams(simulator)
        simulator.step()
        x.reduce("gpu")
        simulator.export_ir("ir.json")
    history = json.dumps(pickle.loads((folder / "a" / "b.pkl").read_bytes()))
    assert history == (folder / "ir.json").read_text()

    def load(text):
        found = json.loads(text, parse_float=lambda it: round(float(it), 8))
        return found["version"], sorted(sorted(op.items()) for op in found["ops"])

    fixture = request.config.rootpath / "tests" / "fixtures" / "simulator-ops-v1.json"
    assert load(history) == load(fixture.read_text())


def test_two_simulators_keep_apart_and_leave_the_process_as_it_was():
    sleep, has_gpu = time.sleep, torch.cuda.is_available()
    first, second = Simulator(1, 1, trace_path="first.json"), Simulator(1, 2)
    with first.mesh.activate():
        x = empty(1)
    two_streams(second)
    assert second.step().seconds == pytest.approx(30e-6)
    x.sin()
    assert first.step().seconds == pytest.approx(20e-6)
    for simulator in (first, second, second):
        simulator.mesh.exit()
    assert (time.sleep, torch.cuda.is_available()) == (sleep, has_gpu)
    with pytest.raises(RuntimeError, match="exited"):
        second.step()


def test_a_simulator_works_inside_a_simulation(simulation):
    with Simulator(1, 2) as simulator:
        two_streams(simulator)
        assert simulator.step().seconds == pytest.approx(30e-6)
    assert simulation.now == 0


def test_bad_input_is_named():
    for options, cause in [
        ({"hosts": 0}, "hosts must be an int above 0"),
        ({"device": "TPU"}, "A100, H100, H100-96GB, H200; got 'TPU'"),
        ({"simulate_mode": "fast"}, "simulate_mode must be one of"),
        ({"trace_mode": "fast"}, "trace_mode must be one of"),
        ({"upload_trace": True}, "upload_trace"),
    ]:
        with pytest.raises(ValueError, match=cause):
            Simulator(**{"hosts": 1, "gpus": 1} | options)
    with pytest.raises(ValueError, match="flops must be a number above 0"):
        device(flops=0)
    with Simulator(1, 1) as simulator, pytest.raises(RuntimeError, match="build_ir=True"):
        simulator.export_ir("ir.json")
